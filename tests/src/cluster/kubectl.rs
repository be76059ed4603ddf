//! Calls to the API server. A command is a line of words, with no shell.

use std::io::{BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Deserializer, Value, json};

use super::{WAIT_TIMEOUT, program};
use crate::Output;
use crate::process::command;

#[derive(Clone)]
pub struct Kubectl {
    config: PathBuf,
    options: String,
}

impl Kubectl {
    pub(super) fn new(config: PathBuf) -> Self {
        Self { config, options: String::new() }
    }

    /// The same, in the shims' namespace.
    pub fn system(&self) -> Self {
        Self { options: "--namespace=kube-system".into(), ..self.clone() }
    }

    /// The same, with only the rights of one of the shipped service accounts.
    pub fn acting_as(&self, account: &str) -> Self {
        let options = format!("--as=system:serviceaccount:kube-system:{account}");
        Self { options, ..self.clone() }
    }

    pub fn command(&self, line: &str) -> Command {
        let mut kubectl = command(program("kubectl"));
        kubectl.env("HOME", self.config.parent().unwrap()).env("KUBECONFIG", &self.config);
        kubectl.args(self.options.split_whitespace()).args(line.split_whitespace());
        kubectl
    }

    pub fn try_run(&self, line: &str) -> Output {
        Output::of(&mut self.command(line))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).success()
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        self.try_run(&format!("get -o json {what}")).json()
    }

    /// Runs a command that takes `-f`.
    pub fn run_with_input(&self, line: &str, objects: &[Value]) -> Output {
        let mut input = tempfile::tempfile().unwrap();
        write!(input, "{}", json!({"apiVersion": "v1", "kind": "List", "items": objects})).unwrap();
        input.rewind().unwrap();
        Output::of(self.command(line).args(["-f", "-"]).stdin(input))
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        self.create_all(std::slice::from_ref(object));
    }

    /// In order.
    #[track_caller]
    pub fn create_all(&self, objects: &[Value]) {
        if !objects.is_empty() {
            self.run_with_input("create --validate=false", objects).success();
        }
    }

    /// A merge patch.
    #[track_caller]
    pub fn patch(&self, what: &str, patch: Value) {
        let mut kubectl = self.command(&format!("patch --type=merge {what}"));
        Output::of(kubectl.arg(format!("--patch={patch}"))).success();
    }

    /// Returns once the objects are gone.
    #[track_caller]
    pub fn delete(&self, what: &str) {
        self.run(&format!("delete --timeout={}s {what}", WAIT_TIMEOUT.as_secs()));
    }

    /// The objects in a file, or those that a folder's kustomization makes.
    #[track_caller]
    pub fn read(&self, path: &Path) -> Vec<Value> {
        let mut kubectl = self.command("create --dry-run=client --validate=false -o json");
        let text = Output::of(kubectl.arg(if path.is_dir() { "-k" } else { "-f" }).arg(path));
        Deserializer::from_str(&text.success()).into_iter().map(Result::unwrap).collect()
    }

    /// Waits until the object exists and is as `wanted`, and returns it.
    #[track_caller]
    pub fn watch(&self, kind: &str, name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        self.watch_any(&format!("{kind} --field-selector=metadata.name={name}"), wanted)
    }

    /// The same, for any of the objects that `what` selects.
    #[track_caller]
    pub fn watch_any(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let line =
            format!("get --watch -o json --request-timeout={}s {what}", WAIT_TIMEOUT.as_secs());
        let (start, mut last) = (Instant::now(), Value::Null);
        loop {
            let mut watch = self.command(&line).stdout(Stdio::piped()).spawn().unwrap();
            let versions = Deserializer::from_reader(BufReader::new(watch.stdout.take().unwrap()));
            let found = versions.into_iter::<Value>().map_while(Result::ok).any(|version| {
                last = version;
                wanted(&last)
            });
            watch.kill().unwrap();
            watch.wait().unwrap();
            if found {
                return last;
            }
            // The API server may end a watch at any time.
            assert!(
                start.elapsed() < WAIT_TIMEOUT,
                "gave up waiting for {what}, which was last: {last}"
            );
            thread::sleep(Duration::from_secs(1));
        }
    }
}

/// One of the conditions in an object's status, or null.
pub fn condition<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == name).unwrap_or(&Value::Null)
}
