//! Table tests of the translations, and the requests that they start from.

mod controller;
mod health;
mod node;

use blockagent_csi::csi;
use blockagent_csi::csi::volume_capability::access_mode::Mode;
use blockagent_csi::csi::volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume};
use tonic::{Code, Status};

use super::field::Map;
use crate::settings::{Backend, CsiVersion, Expansion, Settings};

/// A change to a good request, and a word that its refusal must hold.
type Spoiler<T> = (fn(&mut T), &'static str);

fn settings(backend: Backend) -> Settings {
    Settings {
        backend,
        node_id: "n1".to_owned(),
        expansion: Expansion::Online,
        node_expand_only: false,
        csi_version: CsiVersion::V1_12,
        legacy_xfs: false,
    }
}

/// `kind` is `block` or a filesystem type.
fn capability(kind: &str, mode: Mode) -> csi::VolumeCapability {
    let access = match kind {
        "block" => AccessType::Block(BlockVolume {}),
        _ => AccessType::Mount(MountVolume { fs_type: kind.to_owned(), ..Default::default() }),
    };
    let access_mode = Some(AccessMode { mode: mode.into() });
    csi::VolumeCapability { access_type: Some(access), access_mode }
}

fn writer(kind: &str) -> csi::VolumeCapability {
    capability(kind, Mode::SingleNodeWriter)
}

fn map(pairs: &[(&str, &str)]) -> Map {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Status>, code: Code, word: &str) {
    let status = result.expect_err(word);
    assert_eq!(status.code(), code, "{status}");
    assert!(status.message().contains(word), "{status} lacks {word}");
    assert!(!status.message().contains("hunter2"), "{status} shows a secret");
}
