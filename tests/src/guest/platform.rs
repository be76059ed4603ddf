//! The architectures, kernels and package formats that a guest can have.

use std::path::PathBuf;

use crate::Output;
use crate::process::{built_program, command};

#[derive(Clone, Copy, PartialEq)]
pub enum Platform {
    /// x86-64, the default kernel of this machine's Debian release, and the Debian package. Each of
    /// the others differs in one of these.
    Default,
    Arm64,
    /// See [`newest_kernel`].
    NewestKernel,
    Rpm,
}

impl Platform {
    /// The arguments of `image.sh`.
    pub(super) fn image_arguments(self) -> [String; 3] {
        match self {
            Self::Default => {
                ["amd64", "cloud-amd64", "mdadm,strace,containerd,runc"].map(Into::into)
            }
            Self::Arm64 => ["arm64", "cloud-arm64", ""].map(Into::into),
            Self::NewestKernel => ["amd64", &newest_kernel(), ""].map(Into::into),
            Self::Rpm => ["amd64", "cloud-amd64", "rpm"].map(Into::into),
        }
    }

    /// The folder with the programs that run on it.
    pub(super) fn programs(self) -> PathBuf {
        let native = built_program("blockagent").parent().unwrap().to_owned();
        if self != Self::Arm64 {
            return native;
        }
        let dir = native.with_file_name("arm64/aarch64-unknown-linux-gnu/debug");
        assert!(dir.exists(), "nothing is built for arm64; `make test-platforms` builds it");
        dir
    }
}

/// The newest x86-64 cloud kernel in this machine's apt sources, as `uname -r` prints it.
pub fn newest_kernel() -> String {
    let script = r"apt-cache pkgnames linux-image- |
        sed -n 's/^linux-image-\([0-9]*\.[0-9]*\.[0-9].*-cloud-amd64\)$/\1/p' | sort -V | tail -n 1";
    let kernel = Output::of(command("sh").args(["-c", script])).success();
    assert!(!kernel.is_empty(), "apt knows of no cloud kernel; run `apt-get update`");
    kernel.trim_end().into()
}
