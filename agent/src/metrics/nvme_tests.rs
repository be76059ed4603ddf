//! No AWS device is at hand, so these pages are built from the layout that AWS's tools read.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use proptest::prelude::*;

use super::*;
use crate::device::DeviceNumber;
use crate::metrics::text::TextWriter;
use crate::metrics::{ebs, instance_store};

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

/// Two classes of size: up to 4 KiB, and the rest.
fn instance_store_log() -> Vec<u8> {
    let mut log = [page(), vec![0; 4096]].concat();
    put(&mut log, 0, &[0xEC2C_0D7E | 1 << 32]);
    put(&mut log, 2056, &[2, 0, 256, 6, 256, 1_024, 1]);
    put(&mut log, 3600, &[2 | 4096 << 32, 0xFFFF_FFFF]);
    for (offset, counts) in [(4096, [8, 1]), (4352, [6, 0]), (4608, [1, 2]), (4864, [0, 1 << 32])] {
        put(&mut log, offset, &counts);
    }
    log
}

/// Volumes called `vol-NAME`, on devices called NAME.
async fn scrape(collector: &Collector, names: &[&str]) -> Scrape {
    let volume = |name: &&str| {
        let number = DeviceNumber { major: 0, minor: 0 };
        let device = DeviceInstance { name: (*name).into(), number, sequence: None };
        (VolumeId::new(format!("vol-{name}")), device)
    };
    let started = Instant::now();
    let mut reads = collector.start_reads(names.iter().map(volume).collect());
    // However busy this machine is, a sound device has answered.
    for read in reads.values_mut().filter(|it| it.device.name != "hung") {
        read.result.wait_for(Option::is_some).await.unwrap();
    }
    collector.finish(reads, started).await
}

fn text(describe: fn(&mut TextWriter, &str, &Scrape), scrape: &Scrape) -> String {
    let (mut writer, mut text) = (TextWriter::default(), String::new());
    describe(&mut writer, "i-1", scrape);
    writer.append_to(&mut text);
    text
}

/// What follows `prefix` in each line that starts with it.
fn after<'a>(prefix: &str, text: &'a str) -> Vec<&'a str> {
    text.lines().filter_map(|line| line.strip_prefix(prefix)).collect()
}

#[tokio::test]
async fn a_page_is_served_under_the_ebs_drivers_names_with_true_sums() {
    let collector = Collector::new("EBS", |_| Ok(Statistics::parse_ebs(&page()).unwrap()));
    let text = text(ebs::describe, &scrape(&collector, &["a"]).await);
    let text = text.replace(r#"instance_id="i-1",volume_id="vol-a""#, "");
    let mut series = after("aws_ebs_csi_", &text);
    series.retain(|line| !line.starts_with("nvme_collector_"));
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
async fn instance_stores_log_is_served_under_its_drivers_names_and_by_request_size() {
    let read: ReadFn = |_| Ok(Statistics::parse_instance_store(&instance_store_log()).unwrap());
    let scrape = scrape(&Collector::new("instance store", read), &["a"]).await;
    let text = text(instance_store::describe, &scrape);
    let text = text.replace(r#"instance_id="i-1",volume_id="vol-a""#, "");
    let expected = [
        "ec2_exceeded_iops_seconds_total{} 3",
        "ec2_exceeded_tp_seconds_total{} 4",
        r#"nvme_collector_errors_total{instance_id="i-1"} 0"#,
        r#"nvme_collector_scrapes_total{instance_id="i-1"} 1"#,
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
        r#"write_io_latency_seconds_bucket{,le="0.000256"} 6"#,
        r#"write_io_latency_seconds_bucket{,le="0.001024"} 7"#,
        r#"write_io_latency_seconds_bucket{,le="+Inf"} 7"#,
        "write_io_latency_seconds_sum{} 2",
        "write_io_latency_seconds_count{} 7",
        "write_ops_total{} 7",
        "write_seconds_total{} 2",
    ];
    assert_eq!(after("aws_ec2_instance_store_csi_", &text), expected);

    let by_size = [
        ("read", "4096", 8, 9u64),
        ("write", "4096", 6, 6),
        ("read", "+Inf", 1, 3),
        ("write", "+Inf", 0, 1 << 32),
    ];
    let expected = by_size.map(|(op, max, fast, all)| {
        let labels = format!(r#"volume_id="vol-a",op="{op}",max_request_bytes="{max}""#);
        [
            format!(r#"bucket{{{labels},le="0.000256"}} {fast}"#),
            format!(r#"bucket{{{labels},le="0.001024"}} {all}"#),
            format!(r#"bucket{{{labels},le="+Inf"}} {all}"#),
            format!("count{{{labels}}} {all}"),
        ]
    });
    assert_eq!(after("blockagent_instance_store_io_latency_seconds_", &text), expected.concat());
}

#[tokio::test]
async fn a_hung_or_failing_device_is_left_out_and_counted_and_a_hung_one_is_asked_only_once() {
    static HANG: Mutex<()> = Mutex::new(());
    static TIMES_HUNG: AtomicU32 = AtomicU32::new(0);
    let read = |device: &DeviceInstance| {
        if device.name == "hung" {
            TIMES_HUNG.fetch_add(1, SeqCst);
            drop(lock(&HANG));
        }
        let statistics = Statistics::parse_ebs(&page()).filter(|_| device.name != "failing");
        statistics.ok_or(io::Error::other("refused"))
    };
    // Boxed as any value, since this guard is held across awaits on purpose.
    let hang: Box<dyn std::any::Any> = Box::new(lock(&HANG));
    let collector = Collector::new("EBS", read);
    for scrapes in 1..=3 {
        let text = text(ebs::describe, &scrape(&collector, &["hung", "failing", "sound"]).await);
        assert!(text.contains("vol-sound"), "{text}");
        assert!(!text.contains("vol-hung") && !text.contains("vol-failing"), "{text}");
        let value = |name: &str| {
            let prefix = format!(r#"aws_ebs_csi_nvme_collector_{name}{{instance_id="i-1"}} "#);
            after(&prefix, &text)[0].parse::<f64>().unwrap()
        };
        let counts = ["scrapes_total", "errors_total", "duration_seconds_count"].map(value);
        assert_eq!(counts, [scrapes, 2 * scrapes, scrapes].map(f64::from));
        assert!(value("duration_seconds_sum") >= TIMEOUT.as_secs_f64());
    }
    let mut hung = lock(&collector.reads)[&VolumeId::new("vol-hung")].clone();
    drop(hang);
    hung.result.wait_for(Option::is_some).await.unwrap();
    assert_eq!(TIMES_HUNG.load(SeqCst), 1);

    assert_eq!(scrape(&collector, &[]).await.disks, []);
    assert!(lock(&collector.reads).is_empty());
}

#[test]
fn a_page_in_another_layout_is_refused() {
    let changes = [("magic", 0, 1), ("too many bins", 2056, 65), ("unsorted bins", 552, 256)];
    for (what, offset, word) in changes {
        let mut page = page();
        put(&mut page, offset, &[word]);
        assert_eq!(Statistics::parse_ebs(&page), None, "{what}");
    }
    assert_eq!(Statistics::parse_ebs(&page()[..2060]), None);
    assert_eq!(Statistics::parse_ebs(&instance_store_log()), None);
    assert_eq!(Statistics::parse_instance_store(&page()), None);

    for (what, word) in [("too many classes", 9), ("two classes alike", 2 | 0xFFFF_FFFF << 32)] {
        let mut log = instance_store_log();
        put(&mut log, 3600, &[word]);
        assert_eq!(Statistics::parse_instance_store(&log), None, "{what}");
    }
    assert_eq!(Statistics::parse_instance_store(&instance_store_log()[..4096]), None);
}

#[test]
fn instance_stores_log_of_another_version_needs_one_page_and_has_no_size_classes() {
    let mut log = instance_store_log();
    put(&mut log, 0, &[0xEC2C_0D7E]);
    let statistics = Statistics::parse_instance_store(&log[..4096]).unwrap();
    assert_eq!((statistics.read.operations, statistics.size_classes), (12, vec![]));
}

proptest! {
    #![proptest_config(crate::property::seeded())]

    #[test]
    fn no_page_causes_a_panic(offset in 0..4088usize, word: u64, len in 0..=4096usize) {
        let mut page = page();
        put(&mut page, offset, &[word]);
        if let Some(statistics) = Statistics::parse_ebs(&page[..len]) {
            let disks = vec![(VolumeId::new("a"), statistics)];
            text(ebs::describe, &Scrape { disks, totals: Totals::default() });
        }
    }

    #[test]
    fn no_instance_store_log_causes_a_panic(
        offset in 3590..4900usize,
        words in prop::array::uniform2(prop_oneof![Just(u64::MAX), 0..10u64]),
        len in 4096..=8192usize,
    ) {
        let mut log = instance_store_log();
        put(&mut log, offset, &words);
        if let Some(statistics) = Statistics::parse_instance_store(&log[..len]) {
            let disks = vec![(VolumeId::new("a"), statistics)];
            text(instance_store::describe, &Scrape { disks, totals: Totals::default() });
        }
    }
}
