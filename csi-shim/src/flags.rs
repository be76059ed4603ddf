//! The command line.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;

use blockagent_proto::http;
use clap::{ArgAction, Args, Parser, ValueEnum, value_parser};

use crate::ebs::IgnoredFlags;
use crate::settings::{Backend, CsiVersion, Expansion, Settings, check_node_id, is_label_value};

/// A flag that is unset when its value is empty, as in Go. The alias keeps clap from treating the
/// `Option` itself.
type EmptyIsNone<T> = Option<T>;

/// Serves CSI by calling blockagent. Needs no privileges and keeps no state.
#[derive(Debug, Parser)]
#[command(
    name = "blockagent-csi",
    version,
    args_override_self = true,
    after_help = "Examples:
  blockagent-csi --backend local --endpoint unix:///csi/csi.sock --node-id worker-1
  blockagent-csi node --endpoint unix:/csi/csi.sock --node-name ip-10-0-0-1.ec2.internal"
)]
pub struct Flags {
    /// One of the EBS plugin's commands
    pub command: Option<Command>,

    /// Which driver to be
    #[arg(long, required_unless_present = "command")]
    backend: Option<Backend>,

    /// The socket to serve CSI on
    #[arg(long, value_name = "unix://PATH", value_parser = endpoint)]
    #[arg(required_unless_present = "command", required_if_eq("command", "node"))]
    pub endpoint: Option<PathBuf>,

    /// The agent's socket. It need not exist yet
    #[arg(long, value_name = "PATH", value_parser = endpoint)]
    #[arg(default_value = blockagent_proto::DEFAULT_SOCKET)]
    pub agent_socket: PathBuf,

    /// This node, to CSI [default: its name, or for ebs the instance id in its Node object]
    #[arg(long, value_name = "ID")]
    pub node_id: Option<String>,

    /// This node's name in Kubernetes
    #[arg(long, value_name = "NAME", env = "CSI_NODE_NAME", value_parser = node_name)]
    #[arg(hide_env_values = true)]
    pub node_name: Option<String>,

    /// The version of CSI to serve
    #[arg(long, value_name = "VERSION", default_value = "1.12")]
    csi_version: CsiVersion,

    /// When a volume may grow
    #[arg(long, default_value = "online")]
    pub expansion: Expansion,

    /// Leave all growth to NodeExpandVolume, as a cluster with one central resizer needs
    #[arg(long)]
    pub node_expand_only: bool,

    /// Format XFS so that kernels before 5.10 can mount it
    // The EBS plugin's chart spells it `--legacy-xfs=true`.
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(value_name = "BOOL", default_value = "false", default_missing_value = "true")]
    #[arg(value_parser = go_bool)]
    pub legacy_xfs: bool,

    /// Register with kubelet, through a socket in this folder beneath its plugins_registry
    #[arg(long, value_name = "DIR")]
    pub registration_dir: Option<PathBuf>,

    /// The CSI socket's path on the host, if --endpoint is a container's view of it
    #[arg(long, value_name = "PATH", requires = "registration_dir", value_parser = host_path)]
    pub kubelet_registration_path: Option<PathBuf>,

    /// Serve /healthz and this backend's /metrics here
    #[arg(long, value_name = "[HOST]:PORT", value_parser = optional_http_endpoint)]
    #[arg(default_value = "", hide_default_value = true)]
    pub http_endpoint: EmptyIsNone<SocketAddr>,

    /// How to write the log: text or json
    // The EBS plugin starts with any other value too, and writes text.
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    logging_format: String,

    #[command(flatten)]
    pub ebs: EbsFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Command {
    /// The same as --backend ebs
    Node,
    /// On a draining node, wait until its EBS volumes are detached; then exit
    PreStopHook,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "For ebs")]
pub struct EbsFlags {
    /// The availability zone [default: from the Node object]
    #[arg(long, value_parser = zone)]
    pub zone: Option<String>,

    /// How many volumes the node can attach; 0 is no limit [default: by its instance type]
    // Here and below, the EBS plugin takes -1 for "not set".
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(i32).range(-1..))]
    pub volume_attach_limit: Option<i32>,

    /// Slots to keep from the scheduler [default: the root disk, and other volumes that the Node's
    /// labels count]
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(i32).range(-1..))]
    pub reserved_volume_attachments: Option<i32>,

    /// How to reach Kubernetes [default: the pod's service account]
    #[arg(long, value_name = "FILE", value_parser = optional_path)]
    #[arg(default_value = "", hide_default_value = true)]
    pub kubeconfig: EmptyIsNone<PathBuf>,

    /// How long NodeGetInfo answers from the Node object before reading it again
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    pub node_cache_seconds: u32,

    #[arg(long, hide = true, default_value = "")]
    metrics_cert_file: String,
    #[arg(long, hide = true, default_value = "")]
    metrics_key_file: String,

    #[command(flatten)]
    ignored: IgnoredFlags,
}

impl Flags {
    pub fn backend(&self) -> Backend {
        self.backend.unwrap_or(Backend::Ebs)
    }

    /// Fails, saying what to change, if the flags give no valid node id.
    pub fn settings(&self) -> Result<Settings, String> {
        let from_name = self.node_name.as_deref().map(|name| match self.backend() {
            Backend::Local => blockagent_proto::id::for_node(name),
            Backend::Disk | Backend::Ebs => name.to_owned(),
        });
        let node_id = self.node_id.clone().or(from_name).ok_or(
            "this node has no id; give --node-id, or set CSI_NODE_NAME to its Kubernetes name",
        )?;
        check_node_id(self.backend(), &node_id)?;
        Ok(Settings {
            backend: self.backend(),
            node_id,
            expansion: self.expansion,
            node_expand_only: self.node_expand_only,
            legacy_xfs: self.legacy_xfs,
            csi_version: self.csi_version,
        })
    }

    pub fn logs_json(&self) -> bool {
        self.logging_format == "json"
    }

    /// The shim has no TLS server, so it then serves no metrics at all.
    pub fn metrics_need_tls(&self) -> bool {
        !self.ebs.metrics_cert_file.is_empty() || !self.ebs.metrics_key_file.is_empty()
    }

    /// The flags that were given but have no effect.
    pub fn ignored(&self) -> Vec<&str> {
        let (ebs, other) = (&self.ebs, self.backend() != Backend::Ebs);
        let flags = [
            ("--logging-format", !self.logs_json() && self.logging_format != "text"),
            ("--zone", other && ebs.zone.is_some()),
            ("--volume-attach-limit", other && ebs.volume_attach_limit.is_some()),
            ("--reserved-volume-attachments", other && ebs.reserved_volume_attachments.is_some()),
            ("--kubeconfig", other && ebs.kubeconfig.is_some()),
        ];
        let given = flags.into_iter().filter_map(|(flag, given)| given.then_some(flag));
        ebs.ignored.0.iter().map(String::as_str).chain(given).collect()
    }
}

/// Strict, because the name becomes part of the URLs of Kubernetes API requests.
fn node_name(text: &str) -> Result<String, &'static str> {
    let valid = text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.'));
    let fix =
        "a node's name is lower-case letters, digits, '-' and '.'; use the pod's spec.nodeName";
    valid.then(|| text.to_owned()).ok_or(fix)
}

/// The spellings that Go's flags take.
fn go_bool(text: &str) -> Result<bool, &'static str> {
    match text {
        "true" | "True" | "TRUE" | "t" | "T" | "1" => Ok(true),
        "false" | "False" | "FALSE" | "f" | "F" | "0" => Ok(false),
        _ => Err("write true or false"),
    }
}

fn optional_path(text: &str) -> Result<Option<PathBuf>, Infallible> {
    Ok((!text.is_empty()).then(|| text.into()))
}

fn optional_http_endpoint(text: &str) -> Result<Option<SocketAddr>, &'static str> {
    (!text.is_empty()).then(|| http::parse_endpoint(text)).transpose()
}

fn zone(text: &str) -> Result<String, &'static str> {
    is_label_value(text).then(|| text.to_owned()).ok_or("write a zone such as us-east-1a")
}

fn host_path(text: &str) -> Result<PathBuf, &'static str> {
    Some(endpoint(text)?).filter(|path| path.is_absolute()).ok_or("kubelet needs an absolute path")
}

fn endpoint(text: &str) -> Result<PathBuf, &'static str> {
    let path = match text.split_once(':') {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("unix") => {
            rest.strip_prefix("//").unwrap_or(rest)
        }
        Some((scheme, _)) if !scheme.contains('/') => "",
        _ => text,
    };
    if path.is_empty() {
        return Err("only Unix sockets are supported; write unix:///path/to/socket");
    }
    Ok(path.into())
}

#[cfg(test)]
#[path = "flags_tests.rs"]
mod tests;
