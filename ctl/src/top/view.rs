//! I/O statistics as a table, and as JSON.

use blockagent_proto::size::Size;
use serde_json::{Value, json};

use super::stats::{DeviceStats, IoStats};
use crate::output::pools::paragraphs;
use crate::output::{quote, table};

pub fn json(volume: &DeviceStats) -> Value {
    let io = |io: &IoStats| {
        json!({
            "iops": io.iops,
            "bytes_per_second": io.bytes_per_second,
            "p50_seconds": io.p50,
            "p99_seconds": io.p99,
        })
    };
    json!({
        "id": volume.id,
        "name": volume.name,
        "pool": volume.pool,
        "claim": volume.claim,
        "device": volume.device,
        "in_flight": volume.in_flight,
        "read": io(&volume.read),
        "write": io(&volume.write),
    })
}

/// `volumes` is `None` if only the disks are wanted.
pub fn tables(
    volumes: Option<&[DeviceStats]>,
    disks: &[DeviceStats],
    is_traced: bool,
) -> Vec<String> {
    let of_volumes = match volumes {
        Some([]) => vec!["No volume is in use.".into()],
        None if disks.is_empty() => vec!["No pool has disks of its own.".into()],
        Some(volumes) => {
            // A disk's id can be any text. As on the command line, it wins over a pool volume's name.
            let label = |volume: &DeviceStats| {
                let goes_by_id =
                    volume.name.is_empty() || volumes.iter().any(|it| it.id == volume.name);
                if goes_by_id { quote::word(&volume.id) } else { quote::name(&volume.name) }
            };
            let labels = quote::tell_apart(volumes.iter().map(label));
            let rows =
                volumes.iter().zip(labels).map(|(it, label)| (label, it, quote::word(&it.claim)));
            io_table(["VOLUME", "CLAIM"], rows)
        }
        None => Vec::new(),
    };
    let rows = disks.iter().map(|it| (quote::word(&it.id), it, it.pool.clone()));
    let of_disks = if disks.is_empty() { Vec::new() } else { io_table(["DISK", "POOL"], rows) };
    let has_rows = !disks.is_empty() || volumes.is_some_and(|it| !it.is_empty());
    let mut lines = paragraphs([of_volumes, of_disks]);
    lines.extend(
        (has_rows && !is_traced).then(|| "Latency is not traced; blockctl doctor says why.".into()),
    );
    lines
}

/// The figures of each row, between its first and its last cell.
fn io_table<'a>(
    [first, last]: [&str; 2],
    rows: impl Iterator<Item = (String, &'a DeviceStats, String)>,
) -> Vec<String> {
    let heading = [
        first, "R-IOPS", "READ/S", "R-P50", "R-P99", "W-IOPS", "WRITE/S", "W-P50", "W-P99",
        "QUEUE", last,
    ];
    let cells = |io: &IoStats| {
        let (p50, p99) = (io.p50.map(format_latency), io.p99.map(format_latency));
        let bytes = Size(io.bytes_per_second as u64).to_string();
        [format!("{:.0}", io.iops), bytes, p50.unwrap_or_default(), p99.unwrap_or_default()]
    };
    let row = |(first, device, last): (String, &DeviceStats, String)| {
        let ([a, b, c, d], [e, f, g, h]) = (cells(&device.read), cells(&device.write));
        [first, a, b, c, d, e, f, g, h, device.in_flight.to_string(), last]
    };
    table::with_heading(heading, rows.map(row))
}

/// Cuts the table so that its heading does not scroll off the screen.
pub fn fit_to_screen(mut lines: Vec<String>, (rows, columns): (u16, u16)) -> Vec<String> {
    let widest = lines.iter().map(|line| console::measure_text_width(line)).max().unwrap_or(0);
    let rows_each = widest.div_ceil(columns.max(1).into()).max(1);
    // The cursor takes a row.
    let room = (usize::from(rows).saturating_sub(1) / rows_each).max(3);
    if lines.len() > room {
        let hidden = lines.split_off(room - 1).len();
        lines.push(format!("({hidden} more lines)"));
    }
    lines
}

fn format_latency(seconds: f64) -> String {
    match seconds {
        ..0.001 => format!("{:.0}µs", seconds * 1e6),
        ..1.0 => format!("{:.1}ms", seconds * 1e3),
        _ => format!("{seconds:.1}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_the_unit_that_suits_it() {
        assert_eq!([24e-6, 0.0983, 33.52].map(format_latency), ["24µs", "98.3ms", "33.5s"]);
    }

    #[test]
    fn a_long_table_is_cut_to_the_screen_even_if_its_lines_wrap() {
        let lines = vec!["x".repeat(100); 30];
        assert_eq!(fit_to_screen(lines.clone(), (31, 100)), lines);
        assert_eq!(fit_to_screen(lines.clone(), (24, 100))[22..], ["(8 more lines)"]);
        assert_eq!(fit_to_screen(lines, (24, 80))[10..], ["(20 more lines)"]);
    }
}
