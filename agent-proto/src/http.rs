//! The HTTP server behind each program's metrics.

use std::future::poll_fn;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, VARY};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::connections::{Activity, ConnectionLimit};

/// These three limits keep network clients from using up the descriptors and memory that volumes
/// need.
const MAX_BUSY_CONNECTIONS: usize = 32;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REQUEST_BYTES: usize = 16 << 10;

pub enum Page {
    /// Metrics in Prometheus's text format.
    Metrics(String),
    Healthy,
    /// A 503, with the reason.
    Unavailable(String),
    /// A 404, with a hint about which paths exist.
    NotFound(&'static str),
}

/// Parses `--http-endpoint`. Go programs take `:9808` for every address, so manifests are written
/// that way.
pub fn parse_endpoint(text: &str) -> Result<SocketAddr, &'static str> {
    let address = match text.strip_prefix(':') {
        Some(port) => port.parse().ok().map(|port| (Ipv6Addr::UNSPECIFIED, port).into()),
        None => text.to_socket_addrs().ok().and_then(|mut found| found.next()),
    };
    address.ok_or("write an address and a port, such as 127.0.0.1:9808, [::]:9808 or :9808")
}

/// Listens at an `--http-endpoint`.
pub async fn bind_endpoint(address: SocketAddr) -> io::Result<TcpListener> {
    // Every IPv6 address includes every IPv4 one. A kernel without IPv6 has only those.
    let bound = match TcpListener::bind(address).await {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    };
    bound.map_err(|error| {
        io::Error::other(format!("cannot listen at {address}: {error}; change --http-endpoint"))
    })
}

/// Answers each GET or HEAD with the page at its path, for ever.
pub async fn serve<F>(listener: TcpListener, page: impl Fn(String) -> F + Send + Sync + 'static)
where
    F: Future<Output = Page> + Send + 'static,
{
    let (page, limit) = (Arc::new(page), ConnectionLimit::new(MAX_BUSY_CONNECTIONS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // An error such as EMFILE would otherwise make this loop spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let slot = Arc::new(limit.admit().await);
        let (page, served) = (Arc::clone(&page), Arc::clone(&slot));
        let service = service_fn(move |request: Request<_>| {
            // A connection has one request, so it is busy until it closes.
            served.set_activity(Activity::Busy);
            let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
            let mut encodings = request.headers().get_all(ACCEPT_ENCODING).iter();
            let takes_gzip = encodings.any(|it| it.to_str().is_ok_and(allows_gzip));
            respond(is_read.then(|| page(request.uri().path().to_owned())), takes_gzip)
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = poll_fn(|cx| slot.poll_evicted(cx)) => {}
                _ = timeout(CONNECTION_TIMEOUT, connection) => {}
            }
        });
    }
}

/// Reads an `Accept-Encoding` header. A weight of zero means "not this one".
fn allows_gzip(header: &str) -> bool {
    header.replace([' ', '\t'], "").to_ascii_lowercase().split(',').any(|choice| {
        let (name, weight) = choice.split_once(";q=").unwrap_or((choice, "1"));
        name == "gzip" && weight.parse().is_ok_and(|weight: f32| weight > 0.0)
    })
}

fn gzip(text: &str) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes())?;
    encoder.finish()
}

async fn respond(
    page: Option<impl Future<Output = Page>>,
    takes_gzip: bool,
) -> io::Result<Response<Full<Bytes>>> {
    let (mut content_type, mut is_metrics) = ("text/plain; charset=utf-8", false);
    let (status, body) = match page {
        None => (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".to_owned()),
        Some(page) => match page.await {
            Page::Metrics(text) => {
                (content_type, is_metrics) = ("text/plain; version=0.0.4; charset=utf-8", true);
                (StatusCode::OK, text)
            }
            Page::Healthy => (StatusCode::OK, "ok\n".to_owned()),
            Page::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
            Page::NotFound(instead) => (StatusCode::NOT_FOUND, format!("{instead}\n")),
        },
    };
    let mut response = Response::builder()
        .status(status)
        .header(CONTENT_TYPE, content_type)
        .header(VARY, HeaderValue::from(ACCEPT_ENCODING));
    let body = if takes_gzip && is_metrics {
        response = response.header(CONTENT_ENCODING, "gzip");
        spawn_blocking(move || gzip(&body)).await??
    } else {
        body.into_bytes()
    };
    response.body(body.into()).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gzip_is_sent_only_to_a_client_that_names_it_with_some_weight() {
        for header in ["gzip", "GZip", "zstd, gzip", "br;q=1, gzip ; q=0.5"] {
            assert!(allows_gzip(header), "{header}");
        }
        for header in ["", "identity", "gzip;q=0", "gzip; Q=0.000, br", "notgzip", "gzip;q=x"] {
            assert!(!allows_gzip(header), "{header}");
        }
    }
}
