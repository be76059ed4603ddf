//! Parses and formats human-readable sizes, such as `10GiB`.

use std::fmt;

const PREFIXES: &str = "KMGTPE";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a size; write a number and a unit, such as 512M, 1.5G, 10Gi or 10GiB")]
    Malformed(String),
    #[error("{0:?} is too large; a size must be under 8 EiB")]
    TooLarge(String),
}

/// Reads a size, in either letter case. As in coreutils, `10G`, `10Gi` and `10GiB` are powers of
/// 1024, `10GB` is a power of 1000, and a bare number is bytes. Fractions round up to a byte.
pub fn parse(text: &str) -> Result<u64, Error> {
    let malformed = || Error::Malformed(text.to_owned());
    let too_large = || Error::TooLarge(text.to_owned());

    let (number, unit) = split(text);
    let unit = unit_bytes(&unit).ok_or_else(malformed)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || fraction.contains('.') || (unit == 1 && !fraction.is_empty()) {
        return Err(malformed());
    }
    let scale = 10u128.checked_pow(fraction.len() as u32).ok_or_else(malformed)?;
    let scaled = digits.parse::<u128>().ok().and_then(|n| n.checked_mul(unit));
    let bytes = scaled.ok_or_else(too_large)?.div_ceil(scale);
    i64::try_from(bytes).map(i64::unsigned_abs).map_err(|_| too_large())
}

/// Says how `parse` reads a size that is often a mistake: one with no unit, or with a decimal one.
pub fn hint(text: &str) -> Option<String> {
    let bytes = parse(text).ok().filter(|&bytes| bytes > 0)?;
    let ((number, unit), text, size) = (split(text), text.trim(), Size(bytes));
    let plural = if bytes == 1 { "" } else { "s" };
    let bare = format!("{text} has no unit, so it is read as {bytes} byte{plural}");
    match unit.as_bytes() {
        [] if bytes < 1024 => Some(format!("{bare}. Write {bytes}G for GiB")),
        [] => Some(format!("{bare} ({size}). Add a unit, such as B, M or G")),
        &[prefix, b'B'] => Some(format!(
            "the unit of {text} is a power of 1000, so it is read as {bytes} bytes ({size}). \
             Write {number}{} for a power of 1024",
            char::from(prefix)
        )),
        _ => None,
    }
}

/// The number, and the unit in capitals.
fn split(text: &str) -> (&str, String) {
    let text = text.trim();
    let unit_at = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_at);
    (number, unit.trim_start().to_ascii_uppercase())
}

fn unit_bytes(unit: &str) -> Option<u128> {
    if matches!(unit, "" | "B") {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let power = PREFIXES.find(prefix)? as u32 + 1;
    match rest {
        "" | "I" | "IB" => Some(1024u128.pow(power)),
        "B" => Some(1000u128.pow(power)),
        _ => None,
    }
}

/// Shows a number of bytes as `512 B`, `300 MiB` or `1.5 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10) as usize;
        if power == 0 {
            return f.pad(&format!("{} B", self.0));
        }
        let unit = 1u64 << (10 * power);
        let decimals = usize::from(!self.0.is_multiple_of(unit));
        let value = self.0 as f64 / unit as f64;
        f.pad(&format!("{value:.decimals$} {}iB", &PREFIXES[power - 1..power]))
    }
}

/// Shows a number of bytes with no rounding, as `1 GiB`, `1536 MiB` or `5000000 B`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExactSize(pub u64);

impl fmt::Display for ExactSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.max(1).trailing_zeros() as usize / 10 {
            0 => write!(f, "{} B", self.0),
            power => write!(f, "{} {}iB", self.0 >> (10 * power), &PREFIXES[power - 1..power]),
        }
    }
}

/// Reads a sector size, which may be written as any size is. `None` unless it is 512 or 4096 bytes.
pub fn parse_sector_size(text: &str) -> Option<u32> {
    parse(text).ok().filter(|bytes| matches!(bytes, 512 | 4096)).map(|bytes| bytes as u32)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["10G", "10Gi", "10GiB", "10g", "10gib", " 10 GiB\r\n", "10240M", "10.0G"] {
            assert_eq!(parse(text), Ok(10 << 30), "{text}");
        }
        assert_eq!(parse("10GB"), Ok(10_000_000_000));
        assert_eq!(parse("1.5k"), Ok(1536));
        assert_eq!(parse(".5M"), Ok(512 << 10));
        assert_eq!(parse("0.1K"), Ok(103));
        assert_eq!(parse("4096"), Ok(4096));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "G", ".", "-1G", "1,5G", "1.2.3G", "1.5", "10X", "10Gx", "1é", "1e3"] {
            assert_eq!(parse(text), Err(Error::Malformed(text.into())));
        }
        for text in ["8E", "999999999999999999999999999999999999999999G"] {
            assert_eq!(parse(text), Err(Error::TooLarge(text.into())));
        }
    }

    #[test]
    fn sizes_are_shown_in_binary_units() {
        let cases =
            [(0, "0 B"), (300 << 20, "300 MiB"), (3 << 29, "1.5 GiB"), (u64::MAX, "16.0 EiB")];
        for (bytes, text) in cases {
            assert_eq!(Size(bytes).to_string(), text);
        }
    }

    #[test]
    fn only_a_size_with_no_unit_or_a_decimal_one_gets_a_hint() {
        let cases = [
            ("20", "read as 20 bytes. Write 20G for GiB"),
            (" 4096\n", "4096 has no unit, so it is read as 4096 bytes (4 KiB)"),
            ("1.5 gb", "read as 1500000000 bytes (1.4 GiB). Write 1.5G for"),
        ];
        for (text, words) in cases {
            assert!(hint(text).unwrap().contains(words), "{:?}", hint(text));
        }
        for text in ["0", "20B", "20G", "20Gi", "20GiB", "5%", ""] {
            assert_eq!(hint(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_size_that_is_shown_is_read_back_to_within_its_rounding(bits: u64, shift in 2..64) {
            let bytes = bits >> shift;
            let read = parse(&Size(bytes).to_string()).unwrap();
            prop_assert!(read.abs_diff(bytes) <= bytes / 20, "{bytes} came back as {read}");
        }

        #[test]
        fn an_exact_size_is_read_back_the_same_and_needs_no_hint(bits: u32, shift in 0..32) {
            let bytes = u64::from(bits) << shift;
            let text = ExactSize(bytes).to_string();
            prop_assert_eq!((parse(&text), hint(&text)), (Ok(bytes), None));
        }

        #[test]
        fn any_text_is_a_size_under_8_eib_or_an_error_that_quotes_it(
            text in "[0-9]{0,45}[.]?[0-9]{0,45} ?[kMGTPEßé]?i?B?",
        ) {
            match parse(&text) {
                Ok(bytes) => prop_assert!(bytes < 1 << 63),
                Err(error) => prop_assert!(error.to_string().contains(&text)),
            }
        }
    }
}
