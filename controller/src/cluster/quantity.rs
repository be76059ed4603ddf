//! Kubernetes quantities.

/// The bytes in a quantity that the API server has accepted, rounded up.
pub fn bytes(quantity: &str) -> Option<u64> {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let power = |prefixes: &str, prefix| prefixes.find(prefix).map(|index| index as i32 + 1);
    let scale = match *quantity[number.len()..].chars().collect::<Vec<_>>() {
        [] => 1.0,
        ['m'] => 1e-3,
        [prefix] => 1000_f64.powi(power("kMGTPE", prefix)?),
        [prefix, 'i'] => 1024_f64.powi(power("KMGTPE", prefix)?),
        _ => return None,
    };
    Some((number.parse::<f64>().ok()? * scale).ceil() as u64)
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_form_of_a_quantity_is_read() {
        let cases = [
            ("0", Some(0)),
            ("1536Mi", Some(3 << 29)),
            ("10G", Some(10_000_000_000)),
            ("5k", Some(5000)),
            ("12e6", Some(12_000_000)),
            ("1288490188800m", Some(1_288_490_189)),
            ("1Ei", Some(1 << 60)),
            ("1GB", None),
            ("", None),
        ];
        for (quantity, bytes) in cases {
            assert_eq!(super::bytes(quantity), bytes, "{quantity}");
        }
    }
}
