//! With the `crash-points` feature, a test can have the controller killed after its next change to
//! the cluster, by setting `BLOCKAGENT_CRASH_AFTER_ACTION`.

#[cfg(all(feature = "crash-points", not(debug_assertions)))]
compile_error!("a release build must not contain crash points");

pub fn after_action() {
    #[cfg(feature = "crash-points")]
    if std::env::var_os("BLOCKAGENT_CRASH_AFTER_ACTION").is_some() {
        use rustix::process::{Signal, getpid, kill_process};
        kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
    }
}
