//! Scraping metrics.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

/// Returns the status and the body.
pub fn http_get(address: SocketAddr, path: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(crate::WAIT_TIMEOUT)).unwrap();
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

/// One scrape, in Prometheus's text format.
#[derive(Debug)]
pub struct Metrics(pub String);

impl Metrics {
    #[track_caller]
    pub fn scrape(address: SocketAddr) -> Self {
        let (status, body) = http_get(address, "/metrics");
        assert_eq!(status, 200, "{body}");
        Self(body)
    }

    /// The lines of the series called `name` that have all of `labels`.
    pub fn lines(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&str> {
        let has = |line: &str, (key, value): &(&str, &str)| {
            ['{', ','].iter().any(|before| line.contains(&format!("{before}{key}=\"{value}\"")))
        };
        let named = self.0.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        named.filter(|line| labels.iter().all(|label| has(line, label))).collect()
    }

    /// The sum of those series, if there are any.
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        self.lines(name, labels).into_iter().map(value).reduce(|sum, next| sum + next)
    }
}
