//! Loads as a table, and as JSON.

use blockagent_proto::size::Size;
use serde_json::{Value, json};

use super::load::{Flow, Load};
use crate::show::table;

pub fn json(load: &Load) -> Value {
    let flow = |flow: &Flow| {
        json!({
            "iops": flow.iops,
            "bytes_per_second": flow.bytes_per_second,
            "p50_seconds": flow.p50,
            "p99_seconds": flow.p99,
        })
    };
    json!({
        "id": load.id,
        "name": load.name,
        "device": load.device,
        "in_flight": load.in_flight,
        "read": flow(&load.read),
        "write": flow(&load.write),
    })
}

pub fn table(loads: &[Load], is_traced: bool) -> Vec<String> {
    if loads.is_empty() {
        return vec!["No volume is in use.".into()];
    }
    let heading = [
        "VOLUME", "R-IOPS", "READ/S", "R-P50", "R-P99", "W-IOPS", "WRITE/S", "W-P50", "W-P99",
        "QUEUE",
    ];
    let cells = |flow: &Flow| {
        let (p50, p99) = (flow.p50.map(time), flow.p99.map(time));
        let bytes = Size(flow.bytes_per_second as u64).to_string();
        [format!("{:.0}", flow.iops), bytes, p50.unwrap_or_default(), p99.unwrap_or_default()]
    };
    let row = |load: &Load| {
        let label = if load.name.is_empty() { &load.id } else { &load.name };
        let ([a, b, c, d], [e, f, g, h]) = (cells(&load.read), cells(&load.write));
        [label.clone(), a, b, c, d, e, f, g, h, load.in_flight.to_string()]
    };
    let mut lines = table::with_heading(heading, loads.iter().map(row));
    lines.extend((!is_traced).then(|| "Latency is not traced; blockctl doctor says why.".into()));
    lines
}

/// Cuts the table so that its heading does not scroll off the screen.
pub fn fit(mut lines: Vec<String>, (rows, columns): (u16, u16)) -> Vec<String> {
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

fn time(seconds: f64) -> String {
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
        assert_eq!([24e-6, 0.0983, 33.52].map(time), ["24µs", "98.3ms", "33.5s"]);
    }

    #[test]
    fn a_long_table_is_cut_to_the_screen_even_if_its_lines_wrap() {
        let lines = vec!["x".repeat(100); 30];
        assert_eq!(fit(lines.clone(), (31, 100)), lines);
        assert_eq!(fit(lines.clone(), (24, 100))[22..], ["(8 more lines)"]);
        assert_eq!(fit(lines, (24, 80))[10..], ["(20 more lines)"]);
    }
}
