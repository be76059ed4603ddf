//! `orphans`, which compares the node with a list from kubectl and changes nothing.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Session;
use crate::error::{Error, Result};
use crate::orphans::list::{self, ClusterList, ListError};
use crate::orphans::{Kind, Maker, Stored, doubts, missing_kinds};
use crate::output::{self, orphans, quote};

const USAGE: &str = "kubectl get pv,volumesnapshotcontent -o json | blockctl orphans";

impl Session {
    pub(super) async fn orphans(&self, file: &Path, has_no: &[Kind]) -> Result {
        let (list, listed_at) = read_list(file)?;
        // Before and after, as a pool may come or go while it is being listed.
        let pools = self.agent.check_pools().await;
        let mut stored = Stored::all(&self.agent.volumes().await?, &self.agent.snapshots().await?);
        let pools = pools.and(self.agent.check_pools().await).map_err(|reason| {
            Error::Agent(format!("some orphans may be missing from this answer, as {reason}"))
        });
        refuse_missing_kinds(&missing_kinds(&list, &stored, has_no))?;
        for doubt in doubts(&list, &stored) {
            output::note(&format!("warning: {doubt} before you delete anything."));
        }

        stored.retain(|it| !list.ids.contains(&it.id));
        stored
            .sort_by(|a, b| (a.created_unix_seconds, &a.id).cmp(&(b.created_unix_seconds, &b.id)));
        for it in &stored {
            if it.maker == Maker::Unknown {
                let id = &it.id;
                output::note(&format!(
                    "note: the list lacks {id} too, but its record cannot be read, so it may have been made by hand."
                ));
            }
        }
        stored.retain(|it| it.maker == Maker::Kubernetes);
        if stored.is_empty() && pools.is_err() {
            return pools;
        }
        if stored.iter().any(|it| it.is_recent(listed_at)) {
            output::note(
                "note: Kubernetes may still be making those marked recent; look again in 10 \
                 minutes, with a new list, before you delete one.",
            );
        }
        // A closed pipe must not hide that a pool is unavailable.
        let shown =
            self.report(&orphans::json(&stored, listed_at), &orphans::text(&stored, listed_at));
        pools.and(shown)
    }
}

/// Also returns when the list was taken, in Unix seconds.
fn read_list(path: &Path) -> Result<(ClusterList, i64)> {
    let (source, file) = match path == Path::new("-") {
        true => ("standard input".into(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        false => (quote::word(&path.to_string_lossy()), File::open(path)),
    };
    let refused = |why: &dyn std::fmt::Display, more: &str| {
        Error::Refused(format!("cannot take the list from {source}: {why}. Run: {USAGE}{more}"))
    };
    let mut file = file.map_err(|error| refused(&error, ""))?;
    if file.is_terminal() {
        return Err(refused(&"it is a terminal", ""));
    }
    let saved = file.metadata().ok().filter(|it| it.is_file()).and_then(|it| it.modified().ok());
    let taken = saved.unwrap_or_else(SystemTime::now).duration_since(UNIX_EPOCH);
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(|error| refused(&error, ""))?;
    let list = list::parse(&bytes).map_err(|error| match error {
        ListError::NoInput => refused(&error, " (only pv, if the cluster has no snapshot types)"),
        _ => refused(&error, ""),
    })?;
    Ok((list, taken.unwrap_or_default().as_secs().cast_signed()))
}

fn refuse_missing_kinds(kinds: &[Kind]) -> Result {
    let (problem, resources) = match kinds {
        [] => return Ok(()),
        [Kind::Volume] => ("has no PersistentVolume, though Kubernetes made volumes here", "pv"),
        [Kind::Snapshot] => (
            "has no VolumeSnapshotContent, though Kubernetes made snapshots here",
            "volumesnapshotcontent",
        ),
        _ => ("is empty, which would make everything an orphan", "pv,volumesnapshotcontent"),
    };
    Err(Error::Refused(format!(
        "the list {problem}. Check kubectl's context and errors, and run: {USAGE}. If the cluster \
         really has none, add --cluster-has-no {resources}"
    )))
}
