//! The verbs that change nothing.

use blockagent_proto::{Client, v1};

use super::Session;
use crate::error::{Error, Result};
use crate::output::{self, json, pools, quote, text};
use crate::resolve;

impl Session {
    pub(super) fn show_devices(&self, devices: &[v1::Device]) -> Result {
        self.report(&json::list(devices, json::device), &text::devices(devices))
    }

    pub(super) async fn watch_devices(&self) -> Result {
        let mut lists = self.agent.call(v1::WatchDevicesRequest {}, Client::watch_devices).await?;
        while let Some(list) = lists.message().await.map_err(|end| self.agent.explain(&end))? {
            self.show_devices(&list.devices)?;
            if !self.json {
                output::lines(&[String::new()])?;
            }
        }
        Err(Error::Agent("the agent stopped; watch again once it is back".to_owned()))
    }

    pub(super) async fn volumes(&self, only: Option<&str>) -> Result {
        if let Some(name) = only {
            let volume = resolve::volume(&self.agent, name).await?;
            if volume.kind() == v1::VolumeKind::Disk && volume.staging.is_none() {
                // The agent has not looked at it, so "healthy" would be a guess.
                let name = quote::word(name);
                let idle = format!("{name} is a disk that is not in use; see blockctl devices");
                return Err(Error::Refused(idle));
            }
            return self.report(&json::volume(&volume), &text::volume(&volume));
        }
        let mut volumes = self.agent.volumes().await?;
        volumes.sort_by(|a, b| a.name.cmp(&b.name));
        if let Err(reason) = self.agent.check_pools().await {
            output::note(&format!("blockctl: this list may lack pool volumes, as {reason}"));
        }
        self.report(&json::list(&volumes, json::volume), &text::volumes(&volumes))
    }

    pub(super) async fn snapshots(&self, of: Option<&str>) -> Result {
        let (volumes, mut snapshots) = (self.agent.volumes().await?, self.agent.snapshots().await?);
        if let Some(name) = of {
            // Snapshots outlive their source, which then goes by its id alone.
            let source = resolve::find_volume(&volumes, name)?;
            snapshots.retain(|it| it.source_volume_id == source.map_or(name, |it| &it.id));
            if source.is_none() && snapshots.is_empty() {
                let name = quote::always(name);
                let unknown = format!("no volume is called {name}; see blockctl volumes");
                return Err(Error::Refused(unknown));
            }
        }
        if let Err(reason) = self.agent.check_pools().await {
            output::note(&format!("blockctl: this list may lack snapshots, as {reason}"));
        }
        snapshots.sort_by_key(|snapshot| snapshot.created_unix_seconds);
        self.report(&json::list(&snapshots, json::snapshot), &text::snapshots(&snapshots, &volumes))
    }

    pub(super) async fn pools(&self) -> Result {
        let all = self.agent.pools().await?;
        self.report(&json::list(&all, json::pool), &pools::all(&all))
    }

    pub(super) async fn pool(&self, name: &str) -> Result {
        let pool = self.agent.pool(name).await?;
        if !pool.unavailable.is_empty() {
            return Err(Error::Agent(pool.unavailable));
        }
        self.report(&json::pool(&pool), &pools::one(&pool))
    }

    pub(super) async fn doctor(&self) -> Result {
        let status = self.agent.status(true).await?;
        // A closed pipe must not hide the verdict.
        let shown = self.report(&json::status(&status), &text::status(&status));
        let errors = status.checks.iter().filter(|check| check.severity() == v1::Severity::Error);
        let failed: Vec<&str> = errors.map(|check| check.name.as_str()).collect();
        if failed.is_empty() {
            return shown;
        }
        Err(Error::Refused(format!("these checks failed: {}", failed.join(", "))))
    }
}
