//! Scraping metrics.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

/// Returns the status and the body.
pub fn http_get(address: SocketAddr, path: &str) -> (u16, String) {
    let (head, body) = get(address, path, "");
    (head.split(' ').nth(1).unwrap().parse().unwrap(), String::from_utf8(body).unwrap())
}

/// Asks for the metrics as Prometheus does, and returns them as they were sent.
#[track_caller]
pub fn scrape_with_gzip(address: SocketAddr) -> Vec<u8> {
    let (head, body) = get(address, "/metrics", "Accept-Encoding: gzip\r\n");
    crate::assert_mentions(&head, &[" 200 OK", "content-encoding: gzip"]);
    body
}

/// Returns the response's head and its body.
fn get(address: SocketAddr, path: &str, headers: &str) -> (String, Vec<u8>) {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(crate::WAIT_TIMEOUT)).unwrap();
    let request = format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n{headers}\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let mut head = Vec::new();
    stream.read_to_end(&mut head).unwrap();
    let body = head.split_off(head.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4);
    (String::from_utf8(head).unwrap(), body)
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

    #[track_caller]
    pub fn from_gzip(bytes: &[u8]) -> Self {
        Self(std::io::read_to_string(flate2::read::GzDecoder::new(bytes)).unwrap())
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
