//! The few requests that the shim makes of the Kubernetes API.
//!
//! Objects are read into types that hold only the fields in use, which keeps a list of a whole
//! cluster's attachments small.

use std::collections::HashMap;
use std::error::Error as _;
use std::path::PathBuf;
use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::{Request, http};
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::flags::Flags;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const PAGE_SIZE: u32 = 250;
const STORAGE: &str = "/apis/storage.k8s.io/v1";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot set up a Kubernetes client: {0}; give the pod its service account's token, or use --kubeconfig"
    )]
    Setup(String),
    #[error("cannot {0}: {1}; allow that in the service account's ClusterRole")]
    Forbidden(&'static str, String),
    #[error("cannot {0}: {1}")]
    Failed(&'static str, String),
    #[error("Kubernetes has no node {0:?}; set CSI_NODE_NAME to the pod's spec.nodeName")]
    NoNode(String),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Object<S: Default> {
    pub metadata: Metadata,
    pub spec: S,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    pub labels: HashMap<String, String>,
    /// The token for a list's next page.
    r#continue: String,
}

pub type Node = Object<NodeSpec>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub unschedulable: bool,
    /// Kept as raw JSON, because a patch has to repeat them exactly.
    pub taints: Vec<Value>,
}

#[derive(Default, Deserialize)]
struct CsiNodeSpec {
    drivers: Option<Vec<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachmentSpec {
    attacher: String,
    node_name: String,
}

#[derive(Deserialize)]
struct Attachments {
    metadata: Metadata,
    items: Vec<Object<AttachmentSpec>>,
}

/// Keeps no connection between requests: there are few, and the shim runs for months.
pub struct Cluster {
    kubeconfig: Option<PathBuf>,
    pub node_name: String,
}

impl Cluster {
    /// `None` if the flags do not name the node. Makes no request.
    pub fn new(flags: &Flags) -> Option<Self> {
        Some(Self { kubeconfig: flags.ebs.kubeconfig.clone(), node_name: flags.node_name.clone()? })
    }

    pub async fn node(&self) -> Result<Node, Error> {
        let node = self.get("get nodes", format!("/api/v1/nodes/{}", self.node_name)).await?;
        node.ok_or_else(|| Error::NoNode(self.node_name.clone()))
    }

    /// Applies a JSON patch.
    pub async fn patch_node(&self, patch: &Value) -> Result<(), Error> {
        let request = Request::patch(format!("/api/v1/nodes/{}", self.node_name))
            .header(CONTENT_TYPE, "application/json-patch+json")
            .body(patch.to_string().into_bytes());
        let patched: Option<IgnoredAny> = self.send("patch nodes", request).await?;
        patched.map(drop).ok_or_else(|| Error::NoNode(self.node_name.clone()))
    }

    /// The driver's entry in this node's CSINode, which kubelet writes when it registers it.
    pub async fn registration(&self) -> Result<Option<Value>, Error> {
        let path = format!("{STORAGE}/csinodes/{}", self.node_name);
        let found: Option<Object<CsiNodeSpec>> = self.get("get csinodes", path).await?;
        let drivers = found.and_then(|it| it.spec.drivers).unwrap_or_default();
        Ok(drivers.into_iter().find(|driver| driver["name"] == super::DRIVER))
    }

    /// The names of the driver's VolumeAttachments on this node. The API cannot select by node.
    pub async fn attachments(&self) -> Result<Vec<String>, Error> {
        const ACTION: &str = "list volumeattachments";
        let (mut names, mut page) = (Vec::new(), ListParams::default().limit(PAGE_SIZE));
        loop {
            let request = kube::core::Request::new(format!("{STORAGE}/volumeattachments"));
            let request =
                request.list(&page).map_err(|it| Error::Failed(ACTION, error_chain(&it)))?;
            let list: Option<Attachments> = self.send(ACTION, Ok(request)).await?;
            let list = list.ok_or_else(|| Error::Failed(ACTION, "not found".to_owned()))?;
            let ours = list.items.into_iter().filter(|it| {
                it.spec.attacher == super::DRIVER && it.spec.node_name == self.node_name
            });
            names.extend(ours.map(|it| it.metadata.name));
            if list.metadata.r#continue.is_empty() {
                return Ok(names);
            }
            page = page.continue_token(&list.metadata.r#continue);
        }
    }

    pub async fn has_attachment(&self, name: &str) -> Result<bool, Error> {
        let path = format!("{STORAGE}/volumeattachments/{name}");
        Ok(self.get::<IgnoredAny>("get volumeattachments", path).await?.is_some())
    }

    async fn get<T>(&self, action: &'static str, path: String) -> Result<Option<T>, Error>
    where
        T: DeserializeOwned,
    {
        self.send(action, Request::get(path).body(Vec::new())).await
    }

    /// `None` if there is no such object. `action` is the RBAC verb and resource, for errors.
    async fn send<T: DeserializeOwned>(
        &self,
        action: &'static str,
        request: http::Result<Request<Vec<u8>>>,
    ) -> Result<Option<T>, Error> {
        let failed = |why| Error::Failed(action, why);
        let request = request.map_err(|error| failed(error_chain(&error)))?;
        let client = self.client().await.map_err(|error| Error::Setup(error_chain(&*error)))?;
        match tokio::time::timeout(REQUEST_TIMEOUT, client.request(request)).await {
            Ok(Ok(object)) => Ok(Some(object)),
            Ok(Err(kube::Error::Api(status))) => match status.code {
                404 => Ok(None),
                403 => Err(Error::Forbidden(action, status.message)),
                code => Err(failed(format!("the API server answered {code}: {}", status.message))),
            },
            Ok(Err(error)) => Err(failed(error_chain(error.source().unwrap_or(&error)))),
            Err(_) => Err(failed("the API server did not answer in time".to_owned())),
        }
    }

    /// Never falls back to ~/.kube/config, which could name some other cluster.
    async fn client(&self) -> Result<Client, Box<dyn std::error::Error + Send + Sync>> {
        let mut config = match &self.kubeconfig {
            None => Config::incluster()?,
            Some(path) => {
                let file = Kubeconfig::read_from(path)?;
                let mut clusters = file.clusters.iter().filter_map(|it| it.cluster.as_ref());
                let names_proxy = clusters.any(|cluster| cluster.proxy_url.is_some());
                let mut config =
                    Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
                // Built without proxy support, kube would fail on HTTPS_PROXY, whatever NO_PROXY is.
                config.proxy_url.take_if(|_| !names_proxy);
                config
            }
        };
        // Each caller has its own way of trying again.
        config.default_retry = false;
        Ok(Client::try_from(config)?)
    }
}

/// An error and those of its causes that it does not already repeat.
fn error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(error.source(), |&error| error.source());
    chain.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}
