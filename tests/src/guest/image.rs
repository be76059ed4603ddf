//! The guest's disks: the cached image, and what is made afresh for each guest.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Machine, Platform};
use crate::process::{built_program, command};
use crate::{Output, data};

const BUILD_SCRIPT: &str = include_str!("image.sh");

/// The folder with `root.img`, `vmlinuz` and `initrd`, which the first call builds.
pub(super) fn cached(platform: Platform) -> PathBuf {
    let home = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    let cache = env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("blockagent");
    fs::create_dir_all(&cache).unwrap();
    let lock = File::create(cache.join("guest.lock")).unwrap();
    lock.lock().unwrap();

    let arguments = platform.image_arguments();
    let os_release = fs::read_to_string("/etc/os-release").unwrap();
    let key = data::hash([BUILD_SCRIPT, &arguments.join(" "), &os_release].concat().as_bytes());
    let image = cache.join(format!("guest-{key:.16}"));
    if !image.exists() {
        assert!(rustix::process::geteuid().is_root(), "building the guest image needs root");
        let work = tempfile::tempdir_in(&cache).unwrap();
        // The namespace takes mmdebstrap's mounts with it, however that ends. The environment is
        // kept, since apt may need its proxy settings.
        let mut build = Command::new("unshare");
        build.env("PATH", crate::process::SYSTEM_PATH);
        build.args(["--mount", "sh", "-c", BUILD_SCRIPT, "image.sh"]).args(arguments);
        Output::of(build.current_dir(&work)).success();
        fs::rename(work.keep(), &image).unwrap();
    }
    image
}

/// Packages the programs of this build in `dir`. `format` is `deb` or `rpm`.
pub fn package(format: &str, dir: &Path) -> PathBuf {
    package_for(Platform::Default, format, dir)
}

fn package_for(platform: Platform, format: &str, dir: &Path) -> PathBuf {
    let mut script = command(concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/package.sh"));
    script.env("HOST_PROGRAMS", Platform::Default.programs());
    script.arg(format).arg(platform.programs()).arg(dir);
    Output::of(&mut script).success().trim_end().into()
}

/// The folder with the released commit's `source`, its programs in `debug`, and its `packages`.
pub fn released() -> PathBuf {
    let dir = built_program("blockagent").ancestors().nth(2).unwrap().join("released");
    assert!(dir.exists(), "the released commit is not built; `make test-upgrade` builds it");
    dir
}

/// Makes a guest's disks in `dir`.
pub(super) fn make_disks(dir: &Path, machine: &Machine) {
    let platform = machine.platform;
    let root = [cached(platform).join("root.img"), dir.join("root.img")];
    Output::of(command("cp").args(["--reflink=auto", "--sparse=always"]).args(root)).success();

    let lab = tempfile::tempdir_in(dir).unwrap();
    let format = if platform == Platform::Rpm { "rpm" } else { "deb" };
    let package = package_for(platform, format, lab.path());
    fs::rename(package, lab.path().join("blockagent").with_extension(format)).unwrap();
    for program in ["guest-relay", "guest-racing-writer", "guest-ledger"] {
        fs::copy(platform.programs().join(program), lab.path().join(program)).unwrap();
    }
    pack(lab.path(), &dir.join("lab.img"));
    if let Some(extra) = &machine.extra {
        pack(extra, &dir.join("extra.img"));
    }
}

/// Makes a sparse filesystem image of `files`.
fn pack(files: &Path, image: &Path) {
    let options = ["-q", "-t", "ext4", "-O", "^has_journal,^resize_inode", "-d"];
    Output::of(command("mke2fs").args(options).args([files, image]).arg("4G")).success();
}
