//! Follows each kind of object, and sends its changes to the one task that owns the `Cluster`.

use std::pin::pin;
use std::time::Duration;

use kube::runtime::watcher::{self, Event, watcher};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::time::{Instant, sleep};
use tokio_stream::StreamExt;

use crate::api::{self, Api};
use crate::cluster::*;

/// A page is held as JSON while it is read, so this bounds the controller's peak memory.
const PAGE_SIZE: u32 = 100;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(10);

pub struct Update {
    pub kind: Kind,
    /// Why the table is no longer current, if it is not.
    pub failure: Option<String>,
    /// Returns whether it changed anything that a plan depends on.
    pub apply: Box<dyn FnOnce(&mut Cluster) -> bool + Send>,
}

pub fn start(api: &Api) -> Receiver<Update> {
    let (sender, receiver) = mpsc::channel(1024);
    tokio::spawn(follow::<Node>(api.clone(), sender.clone()));
    tokio::spawn(follow::<Class>(api.clone(), sender.clone()));
    tokio::spawn(follow::<Capacity>(api.clone(), sender.clone()));
    tokio::spawn(follow::<Claim>(api.clone(), sender.clone()));
    tokio::spawn(follow::<Volume>(api.clone(), sender.clone()));
    tokio::spawn(follow::<Pod>(api.clone(), sender.clone()));
    tokio::spawn(follow::<Snapshot>(api.clone(), sender.clone()));
    tokio::spawn(follow::<Content>(api.clone(), sender));
    receiver
}

/// Lists again after any failure. A watch that was resumed instead would not say when it had
/// caught up, and nothing may be deleted on old knowledge.
async fn follow<T: Object>(api: Api, updates: Sender<Update>) {
    let (mut delay, mut last_logged) = (FIRST_RETRY, String::new());
    loop {
        let start = Instant::now();
        let error = list_and_watch::<T>(&api, &updates).await;
        if start.elapsed() > LAST_RETRY {
            (delay, last_logged) = (FIRST_RETRY, String::new());
        }
        let plural = T::KIND.resource().plural;
        let is_absent = T::KIND.is_optional() && matches!(error, api::Error::NotFound);
        let why = format!("cannot watch {plural}: {error}");
        if why != last_logged {
            if is_absent {
                tracing::info!("this cluster has no {plural}; they will be noticed once installed");
            } else {
                tracing::warn!("{why}");
            }
            last_logged.clone_from(&why);
        }
        send(&updates, replace(Table::<T>::new(), (!is_absent).then_some(why))).await;
        sleep(delay).await;
        delay = LAST_RETRY.min(2 * delay);
    }
}

async fn list_and_watch<T: Object>(api: &Api, updates: &Sender<Update>) -> api::Error {
    let mut config = watcher::Config::default().page_size(PAGE_SIZE);
    if T::KIND == Kind::Pod {
        config = config.fields("spec.nodeName=");
    }
    let mut events = pin!(watcher(api.all(T::KIND), config));
    let mut listed = Table::new();
    loop {
        let update = match events.next().await.expect("a watcher never ends") {
            Err(error) => return error.into(),
            Ok(Event::Init) => {
                listed.clear();
                continue;
            }
            Ok(Event::InitApply(object)) => {
                listed.extend(T::parse(&object).map(|parsed| (Key::of(&object), parsed)));
                continue;
            }
            Ok(Event::InitDone) => replace(std::mem::take(&mut listed), None),
            Ok(Event::Apply(object)) => set(Key::of(&object), T::parse(&object)),
            Ok(Event::Delete(object)) => set::<T>(Key::of(&object), None),
        };
        send(updates, update).await;
    }
}

async fn send(updates: &Sender<Update>, update: Update) {
    // It fails only when the controller is stopping.
    let _ = updates.send(update).await;
}

fn replace<T: Object>(table: Table<T>, failure: Option<String>) -> Update {
    let apply = Box::new(move |cluster: &mut Cluster| {
        *T::table(cluster) = table;
        true
    });
    Update { kind: T::KIND, failure, apply }
}

fn set<T: Object>(key: Key, object: Option<T>) -> Update {
    let apply = Box::new(move |cluster: &mut Cluster| {
        let table = T::table(cluster);
        let is_new = table.get(&key) != object.as_ref();
        match object {
            Some(object) => table.insert(key, object),
            None => table.remove(&key),
        };
        is_new
    });
    Update { kind: T::KIND, failure: None, apply }
}
