//! Mounting and growing by hand.
//!
//! A filesystem is staged at the user's path and not published. Raw block is staged with no path,
//! which kubelet never does, and published at the user's path.

use std::path::{Path, PathBuf};

use blockagent_proto::size::Size;
use blockagent_proto::v1::access::Type;
use blockagent_proto::{Client, ENCRYPTED_OPTION, v1};
use serde_json::json;

use super::persist::protect_mount_point;
use super::{Session, access, sizes};
use crate::cli::{Mount, TypedSize};
use crate::error::{Error, Result};
use crate::output::{self, names, quote};
use crate::persist::{self, Unit};
use crate::{passphrase, resolve};

const DEFAULT_FOLDER: &str = "/mnt/blockagent";

impl Session {
    pub(super) async fn mount(&self, args: Mount) -> Result {
        let volume = match args.from_unit {
            true => self.wait_for_volume(&args.volume).await?,
            false => resolve::volume(&self.agent, &args.volume).await?,
        };
        let path = absolute(&args.path.clone().unwrap_or_else(|| default_path(&volume)))?;
        let mut stage = stage_request(&volume, &args, &path)?;
        let is_block = is_block(stage.access.as_ref());
        let unit = args.persist.then(|| self.unit_for(&volume, &path, is_block));
        unit.iter().try_for_each(persist::check)?;
        if stage.encrypted {
            self.agent.require(v1::Feature::Encryption, "encryption").await?;
            stage.passphrase = self.passphrase_for(&volume, &args).await?;
        }

        let v1::StageVolumeResponse { changed, formatted, mut warnings } =
            self.stage_and_publish(&volume, stage, &path).await?;
        if args.persist && args.key_file.is_some() && volume.staging.is_some() {
            let unchecked = "the key file was not tried, as the volume is open already. To be sure \
                 that it works at boot, unmount the volume and run this again";
            warnings.push(unchecked.into());
        }
        if args.persist || args.from_unit {
            warnings.extend(protect_mount_point(&path));
        }
        let is_new_unit = match &unit {
            Some(unit) => self.install_or_roll_back(unit, &args, changed).await?,
            None => false,
        };

        output::warn(&warnings);
        let (name, place) = (names::label(&volume), quote::word(&path));
        let mut lines = vec![match (changed, formatted) {
            (_, true) => format!("Formatted {name} and mounted it at {place}"),
            (true, false) => format!("Mounted {name} at {place}"),
            (false, false) => format!("{name} is already mounted at {place}"),
        }];
        let unit = unit.as_ref().map(Unit::name);
        if let Some(unit) = &unit {
            lines.push("It is mounted at each boot. A unit that uses it needs:".into());
            lines.extend([format!("  BindsTo={unit}"), format!("  After={unit}")]);
        }
        let json = json!({
            "id": volume.id,
            "changed": changed || is_new_unit,
            "path": path,
            "formatted": formatted,
            "warnings": warnings,
            "unit": unit.unwrap_or_default(),
        });
        self.report(&json, &lines)
    }

    /// `None` for a volume that is open already.
    async fn passphrase_for(
        &self,
        volume: &v1::Volume,
        args: &Mount,
    ) -> Result<Option<v1::Passphrase>> {
        let key_file = args.key_file.as_deref();
        if args.persist && !key_file.is_some_and(|file| file != "-" && file.is_file()) {
            let advice =
                "nobody can type a passphrase at boot; give --persist a --key-file that stays";
            return Err(Error::Refused(advice.into()));
        }
        match key_file {
            Some(file) => passphrase::read(file).map(Some),
            None if volume.staging.is_some() => Ok(None),
            None => {
                let may_be_new = !args.read_only && !self.has_header(volume, args.partition).await;
                passphrase::ask(&names::label(volume), may_be_new).map(Some)
            }
        }
    }

    /// A wipe's dry run is what says what a volume holds. It is for root alone.
    async fn has_header(&self, volume: &v1::Volume, partition: Option<u32>) -> bool {
        let (volume, partition) = (resolve::volume_ref(volume), partition.unwrap_or(0));
        let look = v1::WipeVolumeRequest { volume, partition, dry_run: true };
        let reply = self.agent.call(look, Client::wipe_volume).await;
        reply.is_ok_and(|reply| reply.found.iter().any(|it| it.contains("crypto_LUKS")))
    }

    async fn stage_and_publish(
        &self,
        volume: &v1::Volume,
        stage: v1::StageVolumeRequest,
        path: &str,
    ) -> Result<v1::StageVolumeResponse> {
        let mut reply = self.agent.call(stage.clone(), Client::stage_volume).await?;
        if stage.staging_path.is_empty() {
            let publish = v1::PublishVolumeRequest {
                read_only: stage.read_only,
                stage: Some(stage),
                target_path: path.to_owned(),
                ..Default::default()
            };
            let published = self.agent.call(publish, Client::publish_volume).await;
            if published.is_err() && volume.staging.is_none() {
                // Leave nothing behind. The publish's error is the one that the user needs.
                let _ = self.unstage(volume, "").await;
            }
            let published = published?;
            reply.changed |= published.changed;
            reply.warnings.extend(published.warnings);
        }
        Ok(reply)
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
    let has_option =
        args.options.iter().any(|it| it.to_ascii_lowercase().contains(ENCRYPTED_OPTION));
    Ok(v1::StageVolumeRequest {
        volume: resolve::volume_ref(volume),
        staging_path: staging_path.to_owned(),
        access: Some(v1::Access { r#type: Some(access) }),
        read_only: args.read_only,
        partition: args.partition.unwrap_or(0),
        encrypted: volume.encrypted || args.encrypt || args.key_file.is_some() || has_option,
        ..Default::default()
    })
}

/// A name becomes part of a path only if it is a plain file name.
pub(super) fn default_path(volume: &v1::Volume) -> PathBuf {
    let plain = volume.name.starts_with(char::is_alphanumeric)
        && volume.name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    Path::new(DEFAULT_FOLDER).join(if plain { &volume.name } else { &volume.id })
}

pub(super) fn absolute(path: &Path) -> Result<String> {
    let refused =
        |why: &dyn std::fmt::Display| Error::Refused(format!("cannot use {path:?}: {why}"));
    // Collecting drops the slash that a shell's completion leaves at the end.
    let whole: PathBuf =
        std::path::absolute(path).map_err(|it| refused(&it))?.components().collect();
    whole.into_os_string().into_string().map_err(|_| refused(&"a path must be UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_name_becomes_the_default_folder() {
        let cases = [("db.1", "db.1"), ("", "id"), ("..", "id"), ("a/b", "id"), ("a b", "id")];
        for (name, folder) in cases {
            let volume = v1::Volume { id: "id".into(), name: name.into(), ..Default::default() };
            assert_eq!(default_path(&volume), Path::new(DEFAULT_FOLDER).join(folder), "{name}");
        }
    }
}
