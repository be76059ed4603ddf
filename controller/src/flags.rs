//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use blockagent_proto::http;
use clap::Parser;

/// Sends restores and clones of local.blockagent.io volumes to their source's node, and cleans up
/// after nodes that are gone. Needs no privileges, and calls only the Kubernetes API server.
#[derive(Debug, Parser)]
#[command(name = "blockagent-controller", version, args_override_self = true)]
pub struct Flags {
    /// How long a Node object must have been gone before anything of that node is cleaned up
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = grace_period)]
    #[arg(allow_hyphen_values = true)]
    pub node_loss_grace_period: Duration,

    /// Where to serve /metrics and /healthz [default: nowhere]
    #[arg(long, value_name = "[HOST]:PORT", value_parser = http::parse_endpoint)]
    pub http_endpoint: Option<SocketAddr>,

    /// The cluster to look after [default: the one that this pod runs in]
    #[arg(long, value_name = "PATH", env = "KUBECONFIG")]
    pub kubeconfig: Option<PathBuf>,
}

fn grace_period(text: &str) -> Result<Duration, &'static str> {
    // To humantime, an M in upper case is a month.
    match humantime::parse_duration(&text.trim().to_lowercase()) {
        Ok(period) if period >= Duration::from_secs(1) => Ok(period),
        Ok(_) => Err("a node that registers again needs some time to do so; write 1s or more"),
        Err(_) => Err("write a number and a unit, such as 90s, 30m, 1h30m or 2d"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grace_period_is_read_as_meant_or_refused() {
        let meant =
            [("90s", 90), ("30M", 1800), ("1h30m0s", 5400), ("1.5h", 5400), (" 2 Days", 172_800)];
        for (text, seconds) in meant {
            assert_eq!(grace_period(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for text in ["", "0", "0s", "5ms", "60", "-1h", "soon", "99999999999999999999h"] {
            assert!(grace_period(text).is_err(), "{text}");
        }
    }
}
