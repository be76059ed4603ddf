//! A caller's deadline, read from the `grpc-timeout` header.

use std::time::Duration;

use tonic::metadata::MetadataMap;

/// How long a server may take and still have its answer arrive before the caller gives up.
/// `None` if the caller set no deadline.
///
/// Answering early lets the server say what it was waiting for. Otherwise the caller would see only
/// its own generic timeout.
pub fn time_to_answer(metadata: &MetadataMap) -> Option<Duration> {
    parse(metadata.get("grpc-timeout")?.to_str().ok()?).map(less_margin)
}

/// Subtracts a safety margin of 10%, and at most 500 ms, which leaves time to send the reply.
pub fn less_margin(time: Duration) -> Duration {
    time - (time / 10).min(Duration::from_millis(500))
}

fn parse(header: &str) -> Option<Duration> {
    let (digits, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let count = u64::from(digits.parse::<u32>().ok()?);
    match unit {
        "H" => Some(Duration::from_secs(count * 3600)),
        "M" => Some(Duration::from_secs(count * 60)),
        "S" => Some(Duration::from_secs(count)),
        "m" => Some(Duration::from_millis(count)),
        "u" => Some(Duration::from_micros(count)),
        "n" => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_is_due_a_little_before_the_deadline() {
        let cases = [
            ("2M", Some(119_500)),
            ("1S", Some(900)),
            ("100000u", Some(90)),
            ("0n", Some(0)),
            ("", None),
            ("S", None),
            ("-1S", None),
            ("5x", None),
        ];
        for (header, millis) in cases {
            let mut metadata = MetadataMap::new();
            metadata.insert("grpc-timeout", header.parse().unwrap());
            assert_eq!(time_to_answer(&metadata), millis.map(Duration::from_millis), "{header}");
        }
        assert_eq!(time_to_answer(&MetadataMap::new()), None);
    }
}
