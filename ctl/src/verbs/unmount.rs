//! Unmounting by hand.

use std::path::Path;

use blockagent_proto::{Client, v1};
use serde_json::json;

use super::Session;
use super::mount::{absolute, default_path};
use crate::error::{Error, Result};
use crate::output::{names, quote};
use crate::persist::{self, Unit, mount_point};
use crate::resolve;

impl Session {
    pub(super) async fn unmount(&self, name: &str, path: Option<&Path>, from_unit: bool) -> Result {
        let volume = match resolve::volume(&self.agent, name).await {
            Err(unknown @ Error::Refused(_)) => match (self.volume_of_units(name), path) {
                (Some(gone), _) => gone,
                // With a path, the agent can clean up after a volume that it has no trace of.
                (None, Some(_)) => resolve::volume_or_absent_disk(&self.agent, name).await?,
                (None, None) => return Err(unknown),
            },
            found => found?,
        };
        let whole_path = path.map(absolute).transpose()?;
        let units = self.units_of(&volume.id, whole_path.as_deref());
        let is_persistent = !from_unit && !units.is_empty();
        let changed = match is_persistent {
            true => self.end_persistent_mounts(&volume, whole_path, &units).await.map(|()| true)?,
            false => self.tear_down(&volume, whole_path).await?,
        };
        let name = names::label(&volume);
        let line = match (changed, path) {
            _ if is_persistent => format!("Unmounted {name}, and it will not be mounted at boot."),
            (true, _) => format!("Unmounted {name}."),
            (false, Some(path)) => {
                format!("{name} is not mounted at {}", quote::word(&path.to_string_lossy()))
            }
            (false, None) => format!("{name} is not mounted."),
        };
        self.report(&json!({"id": volume.id, "changed": changed}), &[line])
    }

    /// A volume that cannot be unmounted keeps its units.
    async fn end_persistent_mounts(
        &self,
        volume: &v1::Volume,
        path: Option<String>,
        units: &[Unit],
    ) -> Result {
        persist::require_root()?;
        units.iter().try_for_each(persist::stop)?;
        // The agent frees containers' copies of a mount by removing the mount point.
        let set_immutable = |to| {
            units.iter().for_each(|unit| drop(mount_point::set_immutable(&unit.path, to)));
        };
        set_immutable(false);
        // systemctl does not report why a stop failed, and a unit that had not started undoes nothing.
        if let Err(error) = self.tear_down(volume, path).await {
            set_immutable(true);
            return Err(Error::Agent(format!(
                "{error}. The mount is still persistent, but the units that depend on it have been \
                 stopped"
            )));
        }
        units.iter().try_for_each(persist::remove)
    }

    /// Returns whether there was anything to undo.
    pub(super) async fn tear_down(
        &self,
        volume: &v1::Volume,
        path: Option<String>,
    ) -> Result<bool> {
        let plan = Teardown::plan(volume.staging.as_ref(), path);
        let mut changed = false;
        for target_path in plan.unpublish {
            let request =
                v1::UnpublishVolumeRequest { volume: resolve::volume_ref(volume), target_path };
            changed |= self.agent.call(request, Client::unpublish_volume).await?.changed;
        }
        if let Some(path) = plan.unstage {
            changed |= self.unstage(volume, &path).await?;
            if Path::new(&path) == default_path(volume) {
                // Only an empty folder goes, and one that stays does no harm.
                let _ = std::fs::remove_dir(path);
            }
        }
        Ok(changed)
    }

    pub(super) async fn unstage(&self, volume: &v1::Volume, path: &str) -> Result<bool> {
        let volume = resolve::volume_ref(volume);
        let request = v1::UnstageVolumeRequest { volume, staging_path: path.to_owned() };
        Ok(self.agent.call(request, Client::unstage_volume).await?.changed)
    }
}

#[derive(Debug, PartialEq)]
struct Teardown {
    unpublish: Vec<String>,
    unstage: Option<String>,
}

impl Teardown {
    /// Unpublishes one of kubelet's targets only if its path is given. Without that, the agent
    /// refuses to unstage a volume that a pod uses.
    fn plan(staging: Option<&v1::Staging>, path: Option<String>) -> Self {
        let Some(staging) = staging else {
            return Self { unpublish: Vec::new(), unstage: Some(path.unwrap_or_default()) };
        };
        let targets: Vec<String> = staging.publications.iter().map(|it| it.path.clone()).collect();
        // A raw volume that another driver staged has no staging path either.
        let is_kubelets = |target: &String| target.contains("/kubernetes.io");
        let by_hand = staging.path.is_empty() && !targets.iter().any(is_kubelets);
        let unstage = Some(staging.path.clone());
        match path {
            None if by_hand => Self { unpublish: targets, unstage },
            Some(path) if path != staging.path => {
                let last = by_hand && targets.iter().all(|target| *target == path);
                Self { unpublish: vec![path], unstage: unstage.filter(|_| last) }
            }
            _ => Self { unpublish: Vec::new(), unstage },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_mount_is_undone_only_when_it_is_named() {
        type Case<'a> = (&'a str, &'a [&'a str], Option<&'a str>, &'a [&'a str], Option<&'a str>);
        // Staged at, published at, and asked for; then what is unpublished and unstaged.
        let cases: [Case; 8] = [
            ("", &["/plugins/kubernetes.io/csi/pod"], None, &[], Some("")),
            ("/s", &[], None, &[], Some("/s")),
            ("/s", &[], Some("/s"), &[], Some("/s")),
            ("/s", &["/pod"], None, &[], Some("/s")),
            ("/s", &["/pod"], Some("/pod"), &["/pod"], None),
            ("", &["/a", "/b"], None, &["/a", "/b"], Some("")),
            ("", &["/a", "/b"], Some("/a"), &["/a"], None),
            ("", &["/a"], Some("/a"), &["/a"], Some("")),
        ];
        for (staged, targets, asked, unpublish, unstage) in cases {
            let publication =
                |&path: &&str| v1::Publication { path: path.into(), ..Default::default() };
            let publications = targets.iter().map(publication).collect();
            let staging = v1::Staging { path: staged.into(), publications, ..Default::default() };
            let plan = Teardown::plan(Some(&staging), asked.map(String::from));
            assert_eq!(plan.unpublish, unpublish, "{staged} {targets:?} {asked:?}");
            assert_eq!(plan.unstage.as_deref(), unstage, "{staged} {targets:?} {asked:?}");
        }
    }
}
