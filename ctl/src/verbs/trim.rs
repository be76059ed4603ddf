//! `trim`, of one volume or of all that can be trimmed.

use blockagent_proto::size::Size;
use blockagent_proto::{Client, v1};
use serde_json::{Value, json};

use super::Session;
use crate::error::{Error, Result};
use crate::output::{self, names};
use crate::resolve;

impl Session {
    pub(super) async fn trim(&self, only: Option<&str>) -> Result {
        if let Some(name) = only {
            let (json, line) = self.trim_one(&resolve::volume(&self.agent, name).await?).await?;
            return self.report(&json, &[line]);
        }
        let (mut volumes, pools) = (self.agent.volumes().await?, self.agent.check_pools().await);
        volumes.retain(is_trimmable);
        if volumes.is_empty() && pools.is_err() {
            return pools;
        }
        let (mut rows, mut lines, mut failures) = (Vec::new(), Vec::new(), 0);
        for volume in &volumes {
            match self.trim_one(volume).await {
                Ok((json, line)) => {
                    rows.push(json);
                    lines.push(line);
                }
                // Carry on, so that the other volumes still free their space.
                Err(error) => {
                    output::note(&format!("blockctl: {error}"));
                    failures += 1;
                }
            }
        }
        if rows.is_empty() && failures == 0 {
            lines.push("No sparse volume has a filesystem that is mounted writable.".into());
        }
        self.report(&rows.into(), &lines)?;
        match failures {
            0 => pools,
            _ => Err(Error::Refused(format!("{failures} of the volumes could not be trimmed"))),
        }
    }

    async fn trim_one(&self, volume: &v1::Volume) -> Result<(Value, String)> {
        let request = v1::TrimVolumeRequest { volume: resolve::volume_ref(volume) };
        let v1::TrimVolumeResponse { changed, freed_bytes } =
            self.agent.call(request, Client::trim_volume).await?;
        let line =
            format!("Trimmed {}, which gave back {}.", names::label(volume), Size(freed_bytes));
        Ok((json!({"id": volume.id, "changed": changed, "freed_bytes": freed_bytes}), line))
    }
}

fn is_trimmable(volume: &v1::Volume) -> bool {
    let access = volume.access.as_ref().and_then(|it| it.r#type.as_ref());
    matches!(access, Some(v1::access::Type::Filesystem(_)))
        && volume.pool.as_ref().is_some_and(|it| !it.preallocated)
        && volume.staging.as_ref().is_some_and(|it| !it.read_only)
        && volume.problems.iter().all(|problem| problem.reason != "pool_unavailable")
}
