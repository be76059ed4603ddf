//! The controller's requests to the API server.

use std::path::Path;
use std::time::Duration;

use blockagent_proto::{LOCAL_TOPOLOGY_KEY, id};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, DynamicObject, ListParams, ObjectMeta, Patch, Preconditions};
use kube::config::Kubeconfig;
use kube::runtime::watcher;
use kube::{Client, Config};
use serde_json::json;

use crate::cluster::{Kind, MANAGED_BY, Meta, Node, Object, SELECTED_NODE};
use crate::plan::{Change, NodeRef};

const NAME: &str = "blockagent-controller";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Just longer than the API server lets one of our watches last.
const READ_TIMEOUT: Duration = Duration::from_secs(310);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot set up a Kubernetes client: {0}; give the pod its service account's token, or use --kubeconfig"
    )]
    Setup(String),
    #[error("{0}; compare the ClusterRole {NAME} with the one in this release's manifests")]
    Forbidden(String),
    #[error("the API server does not have it")]
    NotFound,
    #[error("it has changed since it was read")]
    Conflict,
    #[error("{0}")]
    Failed(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            let causes =
                std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            return Self::Failed(format!("no answer from the API server: {cause}"));
        };
        match status.code {
            403 => Self::Forbidden(status.message),
            404 => Self::NotFound,
            409 => Self::Conflict,
            code => Self::Failed(format!("the API server answered {code}: {}", status.message)),
        }
    }
}

impl From<watcher::Error> for Error {
    fn from(error: watcher::Error) -> Self {
        use watcher::Error::*;
        match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
            WatchError(status) => kube::Error::Api(status).into(),
            NoResourceVersion => Self::Failed(error.to_string()),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Severity {
    Normal,
    Warning,
}

#[derive(Clone)]
pub struct Api {
    client: Client,
}

impl Api {
    /// Never falls back to ~/.kube/config, which could name some other cluster.
    pub async fn new(kubeconfig: Option<&Path>) -> Result<Self, Error> {
        let connect = async {
            let mut config = match kubeconfig {
                None => Config::incluster()?,
                Some(path) => {
                    let file = Kubeconfig::read_from(path)?;
                    Config::from_custom_kubeconfig(file, &Default::default()).await?
                }
            };
            // Built without proxy support, kube would fail on HTTPS_PROXY, whatever NO_PROXY is.
            config.proxy_url = None;
            // A retry has to be planned again, from what is known by then.
            config.default_retry = false;
            config.read_timeout = Some(READ_TIMEOUT);
            Ok::<_, Box<dyn std::error::Error>>(Self { client: Client::try_from(config)? })
        };
        connect.await.map_err(|error| Error::Setup(error.to_string()))
    }

    pub fn all(&self, kind: Kind) -> kube::Api<DynamicObject> {
        kube::Api::all_with(self.client.clone(), &kind.resource())
    }

    /// Asks the API server itself, since a watch can be behind without knowing it.
    pub async fn has_node(&self, wanted: NodeRef<'_>) -> Result<bool, Error> {
        let nodes = self.all(Kind::Node);
        let labelled = ListParams::default()
            .labels(&format!("{LOCAL_TOPOLOGY_KEY}={}", id::for_node(wanted.id)));
        let mut found = answer(nodes.list(&labelled)).await?.items;
        // A node's name is in lower case, but an id or an annotation can be anything.
        let is_name = |name: &&str| {
            name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
        };
        let other_name = wanted.name.filter(|name| !name.is_empty() && *name != wanted.id);
        for name in [wanted.id].into_iter().chain(other_name).filter(is_name) {
            found.extend(answer(nodes.get_opt(name)).await?);
        }
        Ok(found.iter().filter_map(Node::parse).any(|node| wanted.is(&node)))
    }

    /// Fails with `Conflict` if the change was decided on an object that has changed since.
    pub async fn change(&self, target: &Meta, change: &Change<'_>) -> Result<(), Error> {
        let Meta { kind, key, uid, version, .. } = target;
        let objects: kube::Api<DynamicObject> = match key.namespace.as_str() {
            "" => self.all(*kind),
            namespace => {
                kube::Api::namespaced_with(self.client.clone(), namespace, &kind.resource())
            }
        };
        let mut metadata = match change {
            Change::SelectNode(node) => json!({"annotations": {SELECTED_NODE: node}}),
            Change::UnselectNode => json!({"annotations": {SELECTED_NODE: null}}),
            Change::AddNodeLabel(node) => json!({"labels": {MANAGED_BY: node}}),
            Change::KeepFinalizers(kept) => json!({"finalizers": kept}),
            Change::Delete => {
                let (uid, resource_version) = (Some(uid.clone()), Some(version.clone()));
                let unchanged =
                    DeleteParams::default().preconditions(Preconditions { uid, resource_version });
                return answer(objects.delete(&key.name, &unchanged)).await.map(drop);
            }
        };
        // A source's node never changes, and other writers are busiest just when these two are made.
        match change {
            Change::SelectNode(_) | Change::AddNodeLabel(_) => metadata["uid"] = json!(uid),
            _ => metadata["resourceVersion"] = json!(version),
        }
        let patch = Patch::Merge(json!({"metadata": metadata}));
        answer(objects.patch(&key.name, &Default::default(), &patch)).await.map(drop)
    }

    pub async fn post_event(
        &self,
        target: &Meta,
        severity: Severity,
        reason: &str,
        message: &str,
    ) -> Result<(), Error> {
        let Meta { kind, key, uid, .. } = target;
        let namespace = Some(key.namespace.clone()).filter(|name| !name.is_empty());
        let events =
            kube::Api::namespaced(self.client.clone(), namespace.as_deref().unwrap_or("default"));
        let now = Some(Time(Timestamp::now()));
        let event = Event {
            metadata: ObjectMeta { generate_name: Some(format!("{NAME}-")), ..Default::default() },
            involved_object: ObjectReference {
                api_version: Some(kind.resource().api_version),
                kind: Some(kind.name().into()),
                namespace,
                name: Some(key.name.clone()),
                uid: Some(uid.clone()),
                ..Default::default()
            },
            type_: Some(match severity {
                Severity::Normal => "Normal".into(),
                Severity::Warning => "Warning".into(),
            }),
            reason: Some(reason.into()),
            message: Some(message.into()),
            source: Some(EventSource { component: Some(NAME.into()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        };
        answer(events.create(&Default::default(), &event)).await.map(drop)
    }
}

async fn answer<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    let late = |_| Error::Failed("the API server did not answer in time".into());
    Ok(tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(late)??)
}
