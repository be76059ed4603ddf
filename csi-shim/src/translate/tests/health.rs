use blockagent_csi::csi::StorageHealthErrorType::{StorageDegraded, StorageUnreachable};
use blockagent_csi::csi::VolumeHealthErrorType::{DataLoss, Degraded, Inaccessible};
use blockagent_proto::v1::{self, Severity, VolumeKind};

use crate::translate::health;

#[test]
fn each_reason_of_a_volume_is_reported_once_with_its_status() {
    let cases = [
        ("disk_gone", Severity::Error, Inaccessible, "DiskGone"),
        ("writes_failed", Severity::Error, DataLoss, "WritesFailed"),
        ("filesystem_read_only", Severity::Error, Degraded, "FilesystemReadOnly"),
        ("operation_stuck", Severity::Warning, Degraded, "OperationStuck"),
        ("from_a_later_agent", Severity::Error, Inaccessible, "FromALaterAgent"),
    ];
    for (reason, severity, status, camel_case) in cases {
        let problem =
            v1::Problem { reason: reason.into(), severity: severity.into(), message: "why".into() };
        let entries = health::volume("id", &[problem.clone(), problem]).health_statuses;
        let got: Vec<_> =
            entries.iter().map(|it| (it.status(), &*it.reason, &*it.message)).collect();
        assert_eq!(got, [(status, camel_case, "why")]);
    }
}

#[test]
fn storage_health_has_the_failed_checks_that_affect_its_volumes() {
    let cases = [
        (Severity::Error, true, VolumeKind::Unspecified, Some(StorageUnreachable)),
        (Severity::Error, false, VolumeKind::Disk, Some(StorageDegraded)),
        (Severity::Error, true, VolumeKind::Pool, None),
        (Severity::Warning, false, VolumeKind::Disk, None),
    ];
    for (severity, fatal, affects, expected) in cases {
        let (severity, affects) = (severity.into(), affects.into());
        let check = v1::Check { severity, fatal, affects, ..Default::default() };
        let entries = health::storage(VolumeKind::Disk, &[check.clone(), check.clone()], &[]);
        let got: Vec<_> = entries.iter().map(|entry| entry.status()).collect();
        assert_eq!(got, Vec::from_iter(expected), "{check:?}");
    }
}
