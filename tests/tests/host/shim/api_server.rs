//! A stand-in for the Kubernetes API server on loopback: objects by path, paged lists, JSON patch.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use serde_json::{Value, json};

const TOKEN: &str = "test-token";

#[derive(Default)]
pub struct State {
    pub objects: BTreeMap<String, Value>,
    /// Each request so far, as `GET /path`.
    pub requests: Vec<String>,
    /// The status of every answer, in place of the real one.
    pub failing: Option<u16>,
    /// Someone else's change to the object, made just before the next patch.
    pub before_patch: Option<fn(&mut Value)>,
}

pub struct ApiServer(Arc<Mutex<State>>);

impl ApiServer {
    /// Writes the `kubeconfig` that leads to it.
    pub fn start(kubeconfig: &Path) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
        });
        fs::write(kubeconfig, config.to_string()).unwrap();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        // A request can break off, since tests kill the shim.
        thread::spawn(move || {
            listener.incoming().flatten().filter_map(|it| serve(&it, &shared)).count()
        });
        Self(state)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn put(&self, path: &str, object: Value) {
        self.state().objects.insert(path.to_owned(), object);
    }

    pub fn count(&self, request: &str) -> usize {
        self.state().requests.iter().filter(|made| made.starts_with(request)).count()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(&format!("{name}: ")));
    let mut body = vec![0; header("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).ok()?;
    let request = head.first()?.strip_suffix(" HTTP/1.1")?;

    let mut state = state.lock().unwrap();
    state.requests.push(request.to_owned());
    let answer = match (state.failing, request.split_once(' ')?) {
        (Some(code), _) => Err(code),
        _ if header("authorization") != Some(&format!("Bearer {TOKEN}")) => Err(401),
        (_, ("GET", target)) => state.get(target),
        (_, ("PATCH", path)) if header("content-type") == Some("application/json-patch+json") => {
            state.patch(path, &serde_json::from_slice::<Vec<Value>>(&body).unwrap())
        }
        _ => Err(405),
    };
    let code = *answer.as_ref().err().unwrap_or(&200);
    let failure = json!({"kind": "Status", "status": "Failure", "message": "no", "code": code});
    let body = answer.unwrap_or(failure).to_string();
    let length = body.len();
    write!(
        stream,
        "HTTP/1.1 {code} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
    )
    .ok()
}

impl State {
    fn get(&self, target: &str) -> Result<Value, u16> {
        let Some((path, query)) = target.split_once('?') else {
            return self.objects.get(target).cloned().ok_or(404);
        };
        let number = |key| query.split('&').find_map(|it| it.strip_prefix(key)?.parse().ok());
        let (from, limit) = (number("continue=").unwrap_or(0), number("limit=").ok_or(400u16)?);
        let mut rest = self.objects.iter().filter(|(key, _)| key.starts_with(path)).skip(from);
        let items: Vec<&Value> = (&mut rest).take(limit).map(|(_, item)| item).collect();
        let next = rest.next().map(|_| json!({"continue": (from + limit).to_string()}));
        Ok(json!({"metadata": next.unwrap_or(json!({})), "items": items}))
    }

    fn patch(&mut self, path: &str, steps: &[Value]) -> Result<Value, u16> {
        let stored = self.objects.get_mut(path).ok_or(404u16)?;
        if let Some(change) = self.before_patch.take() {
            change(stored);
        }
        let mut object = stored.clone();
        for step in steps {
            let place = object.pointer_mut(step["path"].as_str().unwrap()).ok_or(422u16)?;
            match step["op"].as_str() {
                Some("test") if *place == step["value"] => {}
                Some("replace") => *place = step["value"].clone(),
                _ => return Err(422),
            }
        }
        stored.clone_from(&object);
        Ok(object)
    }
}
