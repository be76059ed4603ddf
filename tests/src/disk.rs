//! A loop device that stands for an attached disk.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::process::{Output, command, run, try_run};
use crate::{Scratch, data, kernel, wait_for, wait_until};

/// Lasts as long as the [`Scratch`] that holds its image.
#[derive(Debug)]
pub struct Disk {
    pub image: PathBuf,
    /// Such as /dev/loop3.
    pub device: PathBuf,
}

impl Disk {
    /// A disk of zeros.
    pub fn new(scratch: &Scratch, size: u64) -> Self {
        Self::with_options(scratch, size, "")
    }

    /// `options` are losetup's, such as `--sector-size 4096` or `--partscan`.
    pub fn with_options(scratch: &Scratch, size: u64, options: &str) -> Self {
        let file = tempfile::NamedTempFile::with_prefix_in("disk-", scratch.dir("disks")).unwrap();
        let (file, image) = file.keep().unwrap();
        file.set_len(size).unwrap();
        Self::attach(&image, options)
    }

    /// `image` must lie in a [`Scratch`].
    pub fn attach(image: &Path, options: &str) -> Self {
        // Another process may take or remove the free device before losetup has attached it.
        let device = wait_for("a free loop device", || {
            let output = try_run(&format!("losetup --find --show {options}"), image);
            eprint!("{}", output.stderr);
            output.status.success().then(|| output.stdout.trim().into())
        });
        Self { image: image.into(), device }
    }

    /// Remove any link to it first: its number will pass to someone else's device.
    pub fn detach(self) {
        crate::scratch::detach(&self.device, &self.image);
        wait_until("the disk to detach", || {
            !kernel::is_backed_by_file_under(&self.device, &self.image)
        });
    }

    /// Detaches the disk, and gives its space back.
    pub fn remove(self) {
        let image = self.image.clone();
        self.detach();
        std::fs::remove_file(image).unwrap();
    }

    /// Gives a disk of the same size, which nothing has read yet, this one's contents.
    pub fn copy_to(&self, other: &Self) {
        File::open(&self.device).unwrap().sync_all().unwrap();
        run(&format!("cp --sparse=always {}", self.image.display()), &other.image);
    }

    /// Makes a filesystem, as another driver would have.
    pub fn format(&self, filesystem: &str) {
        run(&format!("mkfs.{filesystem} -q"), &self.device);
    }

    /// Writes a table of the kind `label` with one partition that fills the disk. The kernel learns
    /// of it if the disk was attached with `--partscan`.
    pub fn partition(&self, label: &str) {
        let script = self.image.with_extension("sfdisk");
        std::fs::write(&script, format!("label: {label}\n,+\n")).unwrap();
        let mut sfdisk = command("sfdisk");
        sfdisk.args(["--no-reread", "--no-tell-kernel", "--wipe-partitions=never"]);
        Output::of(sfdisk.arg(&self.device).stdin(File::open(script).unwrap())).success();
        if kernel::attribute(&self.device, "loop/partscan").as_deref() == Some("1") {
            run("partx --update", &self.device);
        }
    }

    /// Makes `path` and mounts the disk there.
    pub fn mount(&self, filesystem: &str, path: &Path) {
        std::fs::create_dir_all(path).unwrap();
        mount(&self.device, path, filesystem, MountFlags::empty(), None).unwrap();
    }

    /// Mounts the disk just long enough to write a file.
    pub fn write_file(&self, filesystem: &str, name: &str, bytes: &[u8]) {
        let dir = self.image.with_extension("mount");
        self.mount(filesystem, &dir);
        data::write_at(&dir.join(name), 0, bytes);
        unmount(&dir, UnmountFlags::empty()).unwrap();
    }

    /// Marks the disk's ext filesystem, which is not mounted, as having errors.
    pub fn record_ext_errors(&self) {
        let mut debugfs = command("debugfs");
        Output::of(debugfs.args(["-w", "-R", "set_super_value state 3"]).arg(&self.device))
            .success();
    }

    pub fn grow(&self, size: u64) {
        File::options().write(true).open(&self.image).unwrap().set_len(size).unwrap();
        run("losetup --set-capacity", &self.device);
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) {
        data::write_at(&self.device, offset, bytes);
    }

    pub fn zero(&self, offset: u64, len: u64) {
        self.write_at(offset, &vec![0; len as usize]);
    }

    /// A hash of every byte, those still in the device's cache included.
    pub fn digest(&self) -> String {
        File::open(&self.device).unwrap().sync_all().unwrap();
        data::digest(&self.image)
    }
}
