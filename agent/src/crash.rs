//! Named points at which a test may kill the agent: one after each step that changes a disk, the
//! kernel or a record.
//!
//! With the `crash-points` feature, each point passed is appended to the file that
//! `BLOCKAGENT_CRASH_LOG` names. A point is fatal if the file that `BLOCKAGENT_CRASH_AT` names
//! holds its name and how often it is in the log, such as `mount.made 2`.
//!
//! `BLOCKAGENT_SHORTEN_TO_SECONDS` then also replaces the waits that no test should sit through.
//!
//! The crash walks fail unless they die at every point in this source: those in the guest at the ones
//! whose names start with `lvm.`, `luks.` or `limits.`, and the one on the host at the others.

use std::time::Duration;

#[cfg(all(feature = "crash-points", not(debug_assertions)))]
compile_error!("a release build must not contain crash points");

#[cfg(not(feature = "crash-points"))]
pub fn point(_name: &'static str) {}

#[cfg(feature = "crash-points")]
pub fn point(name: &'static str) {
    use std::io::Write;

    use rustix::process::{Signal, getpid, kill_process};

    let read = |variable| std::fs::read_to_string(std::env::var_os(variable)?).ok();
    if let Some(path) = std::env::var_os("BLOCKAGENT_CRASH_LOG") {
        let log = std::fs::File::options().create(true).append(true).open(path);
        log.and_then(|mut log| log.write_all(format!("{name}\n").as_bytes()))
            .expect("the crash log is writable");
    }
    let is_fatal = read("BLOCKAGENT_CRASH_AT").is_some_and(|crash_at| {
        let log = read("BLOCKAGENT_CRASH_LOG").unwrap_or_default();
        crash_at == format!("{name} {}", log.lines().filter(|line| *line == name).count())
    });
    if is_fatal {
        kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
    }
}

#[cfg(not(feature = "crash-points"))]
pub fn shortened(wait: Duration) -> Duration {
    wait
}

#[cfg(feature = "crash-points")]
pub fn shortened(wait: Duration) -> Duration {
    let seconds = std::env::var("BLOCKAGENT_SHORTEN_TO_SECONDS").ok();
    seconds.and_then(|it| it.parse().ok()).map_or(wait, Duration::from_secs)
}
