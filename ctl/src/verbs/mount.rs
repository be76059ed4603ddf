//! Mounting, growing and unmounting by hand.
//!
//! A filesystem is staged at the user's path and not published. Raw block is staged with no path,
//! which kubelet never does, and published at the user's path.

use std::path::{Path, PathBuf};

use blockagent_proto::size::Size;
use blockagent_proto::v1::access::Type;
use blockagent_proto::{Client, v1};
use serde_json::json;

use super::{Session, access, sizes};
use crate::cli::{Mount, TypedSize};
use crate::error::{Error, Result};
use crate::output::{self, names, quote};
use crate::resolve;

const DEFAULT_FOLDER: &str = "/mnt/blockagent";

impl Session {
    pub(super) async fn mount(&self, args: Mount) -> Result {
        let volume = resolve::volume(&self.agent, &args.volume).await?;
        let path = absolute(&args.path.clone().unwrap_or_else(|| default_path(&volume)))?;
        let stage = stage_request(&volume, &args, &path)?;
        let staged = self.agent.call(stage.clone(), Client::stage_volume).await?;
        let (mut changed, mut warnings) = (staged.changed, staged.warnings);
        if stage.staging_path.is_empty() {
            let publish = v1::PublishVolumeRequest {
                stage: Some(stage),
                target_path: path.clone(),
                read_only: args.read_only,
                ..Default::default()
            };
            let published = self.agent.call(publish, Client::publish_volume).await;
            if published.is_err() && volume.staging.is_none() {
                // Leave nothing behind. The publish's error is the one that the user needs.
                let _ = self.unstage(&volume, "").await;
            }
            let published = published?;
            changed |= published.changed;
            warnings.extend(published.warnings);
        }
        warnings.iter().for_each(|warning| output::note(&format!("warning: {warning}")));
        let (name, place) = (names::label(&volume), quote::word(&path));
        let line = match (changed, staged.formatted) {
            (_, true) => format!("Formatted {name} and mounted it at {place}"),
            (true, false) => format!("Mounted {name} at {place}"),
            (false, false) => format!("{name} is already mounted at {place}"),
        };
        let json = json!({
            "id": volume.id,
            "changed": changed,
            "path": path,
            "formatted": staged.formatted,
            "warnings": warnings,
        });
        self.report(&json, &[line])
    }

    pub(super) async fn grow(&self, name: &str, size: Option<TypedSize>, retry: bool) -> Result {
        let volume = resolve::volume(&self.agent, name).await?;
        let request = v1::ExpandVolumeRequest {
            volume: resolve::volume_ref(&volume),
            size: sizes::request(size.as_ref()),
            retry,
            ..Default::default()
        };
        let reply = self.agent.call(request, Client::expand_volume).await?;
        let (name, now) = (names::label(&volume), Size(reply.size_bytes));
        // A disk gets its size from its provider, and a filesystem may grow while its volume does not.
        let was_resized = volume.kind() == v1::VolumeKind::Pool && volume.size_bytes < now.0;
        sizes::note_difference(&name, size.as_ref(), now.0, was_resized);
        let mut line = match reply.changed {
            true => format!("Grew {name} to {now}."),
            false if size.is_some_and(|size| size.bytes < now.0) => {
                format!("{name} is already {now}, and volumes never shrink.")
            }
            false => format!("{name} is already {now}."),
        };
        if volume.staging.is_none() && !is_block(volume.access.as_ref()) {
            line.push_str(" Its filesystem grows to fit at its next mount.");
        }
        self.report(
            &json!({"id": volume.id, "changed": reply.changed, "size_bytes": now.0}),
            &[line],
        )
    }

    pub(super) async fn unmount(&self, name: &str, path: Option<&Path>) -> Result {
        // With a path, the agent can clean up after a volume that it has no trace of.
        let volume = match path {
            Some(_) => resolve::volume_or_absent_disk(&self.agent, name).await?,
            None => resolve::volume(&self.agent, name).await?,
        };
        let plan = Teardown::plan(volume.staging.as_ref(), path.map(absolute).transpose()?);
        let mut changed = false;
        for target_path in plan.unpublish {
            let request =
                v1::UnpublishVolumeRequest { volume: resolve::volume_ref(&volume), target_path };
            changed |= self.agent.call(request, Client::unpublish_volume).await?.changed;
        }
        if let Some(path) = plan.unstage {
            changed |= self.unstage(&volume, &path).await?;
            if Path::new(&path) == default_path(&volume) {
                // Only an empty folder goes, and one that stays does no harm.
                let _ = std::fs::remove_dir(path);
            }
        }
        let name = names::label(&volume);
        let line = match (changed, path) {
            (true, _) => format!("Unmounted {name}."),
            (false, Some(path)) => {
                format!("{name} is not mounted at {}", quote::word(&path.to_string_lossy()))
            }
            (false, None) => format!("{name} is not mounted."),
        };
        self.report(&json!({"id": volume.id, "changed": changed}), &[line])
    }

    async fn unstage(&self, volume: &v1::Volume, path: &str) -> Result<bool> {
        let volume = resolve::volume_ref(volume);
        let request = v1::UnstageVolumeRequest { volume, staging_path: path.to_owned() };
        Ok(self.agent.call(request, Client::unstage_volume).await?.changed)
    }
}

fn is_block(access: Option<&v1::Access>) -> bool {
    matches!(access, Some(v1::Access { r#type: Some(Type::Block(_)) }))
}

fn stage_request(volume: &v1::Volume, args: &Mount, path: &str) -> Result<v1::StageVolumeRequest> {
    let had_block = || volume.access.clone().filter(|access| is_block(Some(access)));
    let asked = access(&args.access).or_else(had_block).and_then(|access| access.r#type);
    let mut access = asked.unwrap_or(Type::Filesystem(v1::FilesystemAccess::default()));
    let staging_path = match &mut access {
        Type::Filesystem(filesystem) => {
            filesystem.mount_options.clone_from(&args.options);
            path
        }
        Type::Block(_) if args.options.is_empty() => "",
        Type::Block(_) => {
            let problem = format!("{} is raw block; leave out --options", names::label(volume));
            return Err(Error::Refused(problem));
        }
    };
    Ok(v1::StageVolumeRequest {
        volume: resolve::volume_ref(volume),
        staging_path: staging_path.to_owned(),
        access: Some(v1::Access { r#type: Some(access) }),
        read_only: args.read_only,
        partition: args.partition.unwrap_or(0),
        ..Default::default()
    })
}

/// A name becomes part of a path only if it is a plain file name.
fn default_path(volume: &v1::Volume) -> PathBuf {
    let plain = volume.name.starts_with(char::is_alphanumeric)
        && volume.name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    Path::new(DEFAULT_FOLDER).join(if plain { &volume.name } else { &volume.id })
}

fn absolute(path: &Path) -> Result<String> {
    let refused =
        |why: &dyn std::fmt::Display| Error::Refused(format!("cannot use {path:?}: {why}"));
    // Collecting drops the slash that a shell's completion leaves at the end.
    let whole: PathBuf =
        std::path::absolute(path).map_err(|it| refused(&it))?.components().collect();
    whole.into_os_string().into_string().map_err(|_| refused(&"a path must be UTF-8"))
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
#[path = "mount_tests.rs"]
mod tests;
