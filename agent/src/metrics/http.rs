//! Serves `/metrics`.

use std::sync::Arc;

use blockagent_proto::http::{self, Page};
use tokio::net::TcpListener;

use super::Metrics;

pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>) {
    http::serve(listener, move |path| page(path, Arc::clone(&metrics))).await;
}

async fn page(path: String, metrics: Arc<Metrics>) -> Page {
    match path.as_str() {
        "/metrics" => Page::Metrics(metrics.render(None).await),
        _ => Page::NotFound("The metrics are at /metrics."),
    }
}
