//! Reads I/O limits as people write them, such as `500`, `5k` and `10 MB/s`.

use std::ops::RangeInclusive;

use crate::size::{self, Size};

/// The kernel refuses 1, and takes the largest 32-bit number for no limit.
pub const IOPS: RangeInclusive<u64> = 2..=u32::MAX as u64 - 1;
/// Less than a block a second is a number whose unit was left out.
pub const BYTES_PER_SECOND: RangeInclusive<u64> = 4096..=i64::MAX as u64;

/// Each message follows the name and the text of the limit.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("is not a number of requests a second; write one such as 500 or 5k, or none")]
    NotIops,
    #[error("is not a size for each second; write one such as 100M or 100MB/s, or none")]
    NotBandwidth,
    #[error("reads as bits; write bytes, such as 100MB/s")]
    Bits,
    #[error("is too low; write at least {0}, or none for no limit")]
    TooLow(String),
    #[error("is too high; write none for no limit")]
    TooHigh,
}

/// Zero, as in the API, for a word that means no limit.
pub fn parse_iops(text: &str) -> Result<u64, Error> {
    let Some(rate) = without_per_second(text) else { return Ok(0) };
    let rate = rate.to_ascii_lowercase();
    let rate = rate.strip_suffix("iops").unwrap_or(&rate).trim_end();
    let iops = match rate.strip_suffix('k') {
        Some(thousands) => whole_number(&format!("{}e3", thousands.trim_end())),
        None => whole_number(rate),
    };
    within(iops.ok_or(Error::NotIops)?, IOPS, IOPS.start().to_string())
}

/// In bytes a second, with the units of [`size::parse`]. Zero for a word that means no limit.
pub fn parse_bandwidth(text: &str) -> Result<u64, Error> {
    let Some(rate) = without_per_second(text) else { return Ok(0) };
    let has_small_b = ["Kb", "Mb", "Gb", "Kib", "Mib", "Gib"].iter().any(|it| rate.ends_with(it));
    if has_small_b || rate.ends_with("bps") || rate.ends_with("bit") {
        return Err(Error::Bits);
    }
    let bytes = match size::parse(rate) {
        Ok(bytes) => bytes,
        Err(size::Error::TooLarge(_)) => return Err(Error::TooHigh),
        Err(size::Error::Malformed(_)) => whole_number(rate).ok_or(Error::NotBandwidth)?,
    };
    within(bytes, BYTES_PER_SECOND, Size(*BYTES_PER_SECOND.start()).to_string())
}

/// `None` for a word that means no limit.
fn without_per_second(text: &str) -> Option<&str> {
    let text = text.trim();
    let is_none =
        ["none", "max", "off", "unlimited"].iter().any(|it| text.eq_ignore_ascii_case(it));
    let rate = ["/s", "/S", "/sec"].iter().find_map(|suffix| text.strip_suffix(suffix));
    (!is_none).then(|| rate.unwrap_or(text).trim_end())
}

/// Takes `1e3` too. Helm writes a large number that way.
fn whole_number(text: &str) -> Option<u64> {
    // In many languages, 3.000 is three thousand.
    let number: f64 = text.parse().ok().filter(|_| !text.ends_with(".000"))?;
    (number >= 0.0 && number.fract() == 0.0).then_some(number as u64)
}

fn within(value: u64, range: RangeInclusive<u64>, lowest: String) -> Result<u64, Error> {
    match value {
        _ if value < *range.start() => Err(Error::TooLow(lowest)),
        _ if value > *range.end() => Err(Error::TooHigh),
        _ => Ok(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_a_second_are_read_as_they_were_meant_or_refused() {
        for text in ["1100", " 1100\r\n", "1.1k", "1.1 K", "11e2", "1100.0", "1100/s", "1100 IOPS"]
        {
            assert_eq!(parse_iops(text), Ok(1100), "{text}");
        }
        for text in ["", "-1", "fast", "1.5", "1,000", "3.000", "10 MB/s", "NaN", "inf", "k"] {
            assert_eq!(parse_iops(text), Err(Error::NotIops), "{text}");
        }
        for text in ["0", "1"] {
            assert_eq!(parse_iops(text), Err(Error::TooLow("2".into())));
        }
        assert_eq!([parse_iops("1e30"), parse_iops("None")], [Err(Error::TooHigh), Ok(0)]);
    }

    #[test]
    fn a_bandwidth_is_read_as_it_was_meant_or_refused() {
        for text in ["10 MB/s", "10mb/s", "10MB", "1e7", "1e+07", "10000000"] {
            assert_eq!(parse_bandwidth(text), Ok(10_000_000), "{text}");
        }
        for text in ["10M", "10Mi", "10MiB/s", "10m/S"] {
            assert_eq!(parse_bandwidth(text), Ok(10 << 20), "{text}");
        }
        for text in ["10Mb/s", "10Mbps", "10 Mbit/s", "1Gib"] {
            assert_eq!(parse_bandwidth(text), Err(Error::Bits), "{text}");
        }
        for text in ["", "-1", "fast", "10 IOPS", "/s"] {
            assert_eq!(parse_bandwidth(text), Err(Error::NotBandwidth), "{text}");
        }
        for text in ["0", "100", "1e3"] {
            assert_eq!(parse_bandwidth(text), Err(Error::TooLow("4 KiB".into())), "{text}");
        }
        assert_eq!([parse_bandwidth("9E"), parse_bandwidth("max")], [Err(Error::TooHigh), Ok(0)]);
    }
}
