use std::fs;
use std::os::unix::fs::MetadataExt;

use tokio::time::timeout;

use super::*;

const SHORT: Duration = Duration::from_millis(20);
const LONG: Duration = Duration::from_secs(30);

fn impatient_registrar() -> Arc<Registrar> {
    let registrar = Registrar::new(Backend::Disk, Path::new("/csi.sock")).unwrap();
    Arc::new(Registrar { result_timeout: SHORT, ..registrar })
}

#[test]
fn the_backoff_doubles_up_to_a_bound() {
    let seconds = [0, 1, 2, 4, 5, 40, u32::MAX].map(|retries| backoff(retries).as_secs());
    assert_eq!(seconds, [1, 2, 4, 16, 30, 30, 30]);
}

#[tokio::test]
async fn a_socket_that_kubelet_never_reports_on_is_made_again() {
    let (dir, registrar) = (tempfile::tempdir().unwrap(), impatient_registrar());
    let (_stop, stopped) = watch::channel(());
    let server = registrar.clone().serve(dir.path(), stopped).unwrap();
    // The link keeps the old file's number from being used again.
    let (socket, old) = (dir.path().join("disk.blockagent.io-reg.sock"), dir.path().join("old"));
    fs::hard_link(&socket, &old).unwrap();

    let mut changes = registrar.state.subscribe();
    tokio::spawn(server);
    timeout(LONG, changes.changed()).await.unwrap().unwrap();
    assert_ne!(socket.metadata().unwrap().ino(), old.metadata().unwrap().ino());
    assert!(registrar.last_error().unwrap().contains("--registration-dir"));
}

#[tokio::test]
async fn after_a_success_a_retry_is_due_only_if_kubelet_starts_again_and_does_not_finish() {
    let registrar = impatient_registrar();
    let success = RegistrationStatus { plugin_registered: true, error: String::new() };
    registrar.notify_registration_status(Request::new(success)).await.unwrap();
    assert!(timeout(10 * SHORT, registrar.wait_until_retry_is_due()).await.is_err());

    registrar.get_info(Request::new(InfoRequest {})).await.unwrap();
    assert!(timeout(LONG, registrar.wait_until_retry_is_due()).await.is_ok());
}
