//! `limit`: showing, changing and lifting a volume's I/O limits.

use blockagent_proto::{Client, v1};
use serde_json::json;

use super::Session;
use crate::cli::Limits;
use crate::error::{Error, Result};
use crate::output::{self, quote, table, text};
use crate::resolve;

impl Session {
    pub(super) async fn limit(&self, name: &str, asked: Limits, clear: bool) -> Result {
        self.agent.require(v1::Feature::IoLimits, "I/O limits").await?;
        let volume = resolve::volume(&self.agent, name).await?;
        let reply = if clear || asked != Limits::default() {
            let or_lifted = |limit: Option<u64>| limit.or(clear.then_some(0));
            let request = v1::LimitVolumeRequest {
                volume: resolve::volume_ref(&volume),
                read_iops: or_lifted(asked.read_iops),
                write_iops: or_lifted(asked.write_iops),
                read_bytes_per_second: or_lifted(asked.read_bandwidth),
                write_bytes_per_second: or_lifted(asked.write_bandwidth),
            };
            self.agent.call(request, Client::limit_volume).await?
        } else if volume.kind() == v1::VolumeKind::Disk && volume.staging.is_none() {
            let idle =
                format!("{} is a disk that is not in use; mount it first", quote::word(name));
            return Err(Error::Refused(idle));
        } else {
            let problems = volume.problems.iter().filter(|it| it.reason == "limits_not_enforced");
            let warnings = problems.map(|problem| problem.message.clone()).collect();
            v1::LimitVolumeResponse { changed: false, limits: volume.limits, warnings }
        };
        output::warn(&reply.warnings);
        let json = json!({
            "id": volume.id,
            "changed": reply.changed,
            "limits": output::json::limits(reply.limits),
            "warnings": reply.warnings,
        });
        self.report(&json, &table::key_values(text::limits(reply.limits)))
    }
}
