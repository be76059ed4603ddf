//! Watching a running program's system calls, and stopping it at one, with strace.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::process::{Daemon, command};
use crate::{Scratch, wait_until};

/// Dropping it lets the program run on.
#[derive(Debug)]
pub struct Trace {
    strace: Daemon,
    output: PathBuf,
}

impl Trace {
    /// Follows every thread and child of `pid`. `options` are strace's, such as `-e trace=execve`.
    #[track_caller]
    pub fn start(scratch: &Scratch, pid: u32, options: &str) -> Self {
        let dir = tempfile::tempdir_in(scratch.dir("traces")).unwrap().keep();
        let (output, log) = (dir.join("calls"), dir.join("log"));
        let mut strace = command("strace");
        strace.args(["-f", "-e", "signal=none", "-p", &pid.to_string(), "-o"]).arg(&output);
        let mut strace = Daemon::start(strace.args(options.split_whitespace()), &log);
        let attached = || fs::read_to_string(&log).unwrap().contains(" attached");
        strace.wait_until("strace to attach", attached);
        Self { strace, output }
    }

    /// Waits until a call that mentions `text` has at least begun.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        wait_until(&format!("a system call with {text}"), || self.calls().contains(text));
    }

    pub fn calls(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    /// Lets the program run on, and returns the calls seen.
    pub fn finish(mut self) -> String {
        self.strace.signal(Signal::TERM);
        self.strace.wait();
        self.calls()
    }
}
