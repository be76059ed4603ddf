//! Waiting for conditions, and checking refusals.

use std::error::Error;
use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tonic::{Code, Status};

/// The timeout of every wait. Only a failing test reaches it, so it suits the busiest machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// For a call that must time out. With a shorter deadline, the margin that the shim and the agent
/// each keep for their reply would be under half a second, too little on a busy machine.
pub const SHORT_DEADLINE: Duration = Duration::from_secs(6);

/// Calls `poll` until it returns a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Repeats a call for as long as its outcome is uncertain, as kubelet and the sidecars do.
#[track_caller]
pub fn retry<T>(mut call: impl FnMut() -> Result<T, Status>) -> Result<T, Status> {
    use Code::{Aborted, Cancelled, DeadlineExceeded, Unavailable};
    let start = Instant::now();
    loop {
        let result = call();
        let code = result.as_ref().map_or_else(Status::code, |_| Code::Ok);
        // Their gRPC library reports a broken connection as UNAVAILABLE. tonic's is UNKNOWN, with a cause.
        let is_broken = result.as_ref().is_err_and(|status| status.source().is_some());
        let uncertain =
            is_broken || matches!(code, Aborted | Cancelled | DeadlineExceeded | Unavailable);
        if !uncertain || start.elapsed() > WAIT_TIMEOUT {
            return result;
        }
        sleep(Duration::from_millis(50));
    }
}

/// Checks that `text` holds each of `words`, in either letter case.
#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.to_lowercase().contains(&word.to_lowercase()), "no {word:?} in: {text}");
    }
}

/// For the result of a call that must fail.
pub trait Refusal {
    /// Checks the code, and that the message mentions each of `words`.
    #[track_caller]
    fn refused(self, code: Code, words: &[&str]);
}

impl<T: Debug> Refusal for Result<T, Status> {
    fn refused(self, code: Code, words: &[&str]) {
        let status = match self {
            Ok(reply) => panic!("expected {code:?} mentioning {words:?}, but got OK: {reply:?}"),
            Err(status) => status,
        };
        assert_eq!(status.code(), code, "{}", status.message());
        assert!(!status.message().is_empty(), "{code:?} came with no message");
        assert!(status.details().is_empty(), "CSI forbids details: {status:?}");
        assert_mentions(status.message(), words);
    }
}
