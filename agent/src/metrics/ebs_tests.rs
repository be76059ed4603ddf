//! No EBS device is at hand, so these pages are built from the documented layout.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use proptest::prelude::*;

use super::*;
use crate::device::DeviceNumber;

fn put(page: &mut [u8], offset: usize, words: &[u64]) {
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    page[offset..][..bytes.len()].copy_from_slice(&bytes);
}

fn page() -> Vec<u8> {
    let mut page = vec![0; 4096];
    put(&mut page, 0, &[0x3C23_B510, 12, 7, 49_152, 28_672, 4_500, 2_000_000]);
    put(&mut page, 56, &[1_000_000, 2_500_000, 3_000_000, 4_000_000, 5]);
    // The reserved half of a count's word is not zero, and one slot past those in use is filled.
    put(&mut page, 512, &[2, 0, 256, 9 | 0xFF << 32, 256, 1_024, 3, 1_024, 2_048, 99]);
    put(&mut page, 2056, &[1, 0, 500_000, 7]);
    page
}

/// Volumes called `vol-NAME`, on devices called NAME.
async fn scrape(
    ebs: &EbsCollector,
    names: &[&str],
    read: fn(&DeviceInstance) -> io::Result<Statistics>,
) -> String {
    let volume = |name: &&str| {
        let number = DeviceNumber { major: 0, minor: 0 };
        let device = DeviceInstance { name: (*name).into(), number, sequence: None };
        (VolumeId::new(format!("vol-{name}")), device)
    };
    let mut reads = ebs.start_reads(names.iter().map(volume), read);
    // However busy this machine is, a sound device has answered.
    for (_, read) in reads.iter_mut().filter(|(_, it)| it.device.name != "hung") {
        read.result.wait_for(Option::is_some).await.unwrap();
    }
    let mut writer = TextWriter::default();
    ebs.describe(&mut writer, reads).await;
    let mut page = String::new();
    writer.append_to(&mut page);
    page
}

fn ebs() -> EbsCollector {
    EbsCollector { instance_id: "i-1".into(), ..EbsCollector::new() }
}

#[tokio::test]
async fn a_page_is_served_under_the_ebs_drivers_names_with_true_sums() {
    let text = scrape(&ebs(), &["a"], |_| Ok(Statistics::parse(&page()).unwrap())).await;
    let text = text.replace(r#"instance_id="i-1",volume_id="vol-a""#, "");
    let series: Vec<_> = text.lines().filter_map(|it| it.strip_prefix("aws_ebs_csi_")).collect();
    let expected = [
        "ec2_exceeded_iops_seconds_total{} 3",
        "ec2_exceeded_tp_seconds_total{} 4",
        "exceeded_iops_seconds_total{} 1",
        "exceeded_tp_seconds_total{} 2.5",
        "read_bytes_total{} 49152",
        r#"read_io_latency_seconds_bucket{,le="0.000256"} 9"#,
        r#"read_io_latency_seconds_bucket{,le="0.001024"} 12"#,
        r#"read_io_latency_seconds_bucket{,le="+Inf"} 12"#,
        "read_io_latency_seconds_sum{} 0.0045",
        "read_io_latency_seconds_count{} 12",
        "read_ops_total{} 12",
        "read_seconds_total{} 0.0045",
        "volume_queue_length{} 5",
        "write_bytes_total{} 28672",
        r#"write_io_latency_seconds_bucket{,le="0.5"} 7"#,
        r#"write_io_latency_seconds_bucket{,le="+Inf"} 7"#,
        "write_io_latency_seconds_sum{} 2",
        "write_io_latency_seconds_count{} 7",
        "write_ops_total{} 7",
        "write_seconds_total{} 2",
    ];
    assert_eq!(series, expected);
}

#[tokio::test]
async fn a_hung_or_failing_device_is_left_out_and_a_hung_one_is_asked_only_once() {
    static HANG: Mutex<()> = Mutex::new(());
    static TIMES_HUNG: AtomicU32 = AtomicU32::new(0);
    let read = |device: &DeviceInstance| {
        if device.name == "hung" {
            TIMES_HUNG.fetch_add(1, SeqCst);
            drop(lock(&HANG));
        }
        let statistics = Statistics::parse(&page()).filter(|_| device.name != "failing");
        statistics.ok_or(io::Error::other("refused"))
    };
    // Boxed as any value, since this guard is held across awaits on purpose.
    let hang: Box<dyn std::any::Any> = Box::new(lock(&HANG));
    let ebs = ebs();
    for _ in 0..3 {
        let text = scrape(&ebs, &["hung", "failing", "sound"], read).await;
        assert!(text.contains("vol-sound"), "{text}");
        assert!(!text.contains("vol-hung") && !text.contains("vol-failing"), "{text}");
    }
    let mut hung = lock(&ebs.reads)[&VolumeId::new("vol-hung")].clone();
    drop(hang);
    hung.result.wait_for(Option::is_some).await.unwrap();
    assert_eq!(TIMES_HUNG.load(SeqCst), 1);

    assert_eq!(scrape(&ebs, &[], read).await, "");
    assert!(lock(&ebs.reads).is_empty());
}

#[test]
fn a_page_in_another_layout_is_refused() {
    let changes = [("magic", 0, 1), ("too many bins", 2056, 65), ("unsorted bins", 552, 256)];
    for (what, offset, word) in changes {
        let mut page = page();
        put(&mut page, offset, &[word]);
        assert_eq!(Statistics::parse(&page), None, "{what}");
    }
    assert_eq!(Statistics::parse(&page()[..2060]), None);
}

proptest! {
    #![proptest_config(crate::property::seeded())]

    #[test]
    fn no_page_causes_a_panic(offset in 0..4088usize, word: u64, len in 0..=4096usize) {
        let mut page = page();
        put(&mut page, offset, &[word]);
        if let Some(statistics) = Statistics::parse(&page[..len]) {
            describe(&mut TextWriter::default(), &[], &statistics);
        }
    }
}
