//! From an open device to a mounted filesystem: probe, format, check, mount, grow.

use super::backing::{Backing, Origin};
use super::growth::NOT_GROWN;
use super::{Error, Outcome, Volumes};
use crate::filesystem::{
    self, Evidence, Filesystem, FormatBan, History, MountedFilesystem, Policy, ProvenEmpty,
    Superblock, UnmountedDevice, Verdict, marker, verdict,
};
use crate::mount::{DetachedMount, MountContext, OptionError};
use crate::ops::request::{Mount, Stage};
use crate::ops::stage::Mode;

impl Volumes {
    /// `is_shared` says that the filesystem lives on in some other mount. The new one joins that,
    /// and no tool may touch it.
    pub fn mount_filesystem(
        &self,
        want: &Stage,
        mount: &Mount,
        backing: &mut Backing<'_>,
        mode: Mode,
        is_shared: bool,
        done: &mut Outcome,
    ) -> Result<(Filesystem, DetachedMount), Error> {
        let history = self.history(&backing.origin)?;
        let entry = backing.origin.entry().cloned();
        let is_short_of_space = self.make_room_to_mount(entry.as_ref());
        let preallocated = entry.as_ref().is_some_and(|entry| entry.record.preallocated);
        let prepare = |filesystem: Filesystem| {
            self.check_mount_options(mount, filesystem)?;
            let ours = filesystem.own_options(preallocated);
            Ok::<_, Error>(MountContext::new(
                filesystem.name(),
                ours,
                &mount.options,
                want.read_only,
            )?)
        };

        let evidence = self.examine_contents(want, backing, history)?;
        let policy = Policy {
            wanted: mount.filesystem,
            history,
            ban: self.ban(want, mount, mode),
            noise_is_blank: matches!(backing.origin, Origin::Disk { is_ebs: true, .. }),
        };
        // Options come first, so that a bad one is found before anything is written.
        let (filesystem, prepared, mut superblock) = match verdict(&evidence, policy) {
            Verdict::Use(filesystem, superblock) => (filesystem, prepare(filesystem)?, superblock),
            Verdict::Format(proof) => {
                let created_for =
                    entry.as_ref().and_then(|entry| entry.record.purpose.filesystem());
                let filesystem = mount.filesystem.or(created_for).unwrap_or_default();
                let prepared = prepare(filesystem)?;
                done.formatted = true;
                (filesystem, prepared, self.format(want, mount, backing, proof, filesystem)?)
            }
            Verdict::Refuse(refusal) => {
                let (device, refusal) = (backing.device.stable_path.clone(), Box::new(refusal));
                return Err(filesystem::Error::Refused { device, refusal }.into());
            }
        };

        let Backing { device, origin, .. } = backing;
        let may_write = !want.read_only && !is_shared;
        let may_repair = may_write && mode == Mode::Full;
        if may_write && entry.is_none() && (done.formatted || evidence.has_marker()) {
            marker::erase(device)?;
        }
        let bench = UnmountedDevice { tools: &self.tools, id: &want.id, device };
        let needs_check = filesystem.is_ext() && history.needs_check && !done.formatted;
        // Someone may have begun a repair while a tool ran.
        let mount_now = |prepared: MountContext| {
            self.check_no_other_writer(&want.id)?;
            Ok::<_, Error>(prepared.mount(device)?)
        };
        if may_repair && is_short_of_space && !needs_check && superblock.needs_replay() {
            // e2fsck empties the journal even if its replay could not be written. The kernel keeps it.
            drop(mount_now(prepare(filesystem)?)?);
            superblock = bench.read_back()?.unwrap_or(superblock);
        }
        if may_repair && (needs_check || superblock.has_errors()) {
            let checked = self.check(&bench, is_short_of_space);
            if needs_check
                && matches!(checked, Err(Error::Filesystem(filesystem::Error::NeedsRepair { .. })))
            {
                // The growth would do the same damage again once this is repaired.
                let size = device.node.size();
                self.change_history(&want.id, origin, |it| it.failed_growth = Some(size))?;
            }
            checked?;
        } else if needs_check {
            return Err(Error::NeedsCheck);
        }
        let used = |it: &mut History| {
            *it = History { used: true, failed_growth: it.failed_growth, ..History::default() }
        };
        self.change_history(&want.id, origin, used)?;

        let mut mounted = mount_now(prepared)?;
        if !want.read_only && mode == Mode::Full {
            let root = mounted.root(device.node.number)?;
            match self.grow_mounted(
                &want.id,
                origin,
                &MountedFilesystem { filesystem, root: &root, device },
            ) {
                Err(Error::Filesystem(filesystem::Error::NotOnline(_))) if may_repair => {
                    drop((root, mounted));
                    self.grow_offline(&bench, origin, done)?;
                    mounted = mount_now(prepare(filesystem)?)?;
                }
                grown => drop(done.tolerate(NOT_GROWN, grown)),
            }
        }
        if let Some(entry) = entry.filter(|_| may_repair) {
            done.tolerate(
                "the image is not wholly allocated",
                self.pool.keep_allocated(&want.id, &entry),
            );
        }
        Ok((filesystem, mounted))
    }

    pub fn check_mount_options(
        &self,
        mount: &Mount,
        filesystem: Filesystem,
    ) -> Result<(), OptionError> {
        let extra = &self.filesystem.extra_mount_options;
        let extra = match filesystem {
            Filesystem::Ext4 => &extra.ext4,
            Filesystem::Ext3 => &extra.ext3,
            Filesystem::Xfs => &extra.xfs,
        };
        let built_in = filesystem.allowed_options().iter().copied();
        let allowed: Vec<_> = built_in.chain(extra.iter().map(String::as_str)).collect();
        mount.options.check(filesystem.name(), &allowed)
    }

    fn examine_contents(
        &self,
        want: &Stage,
        backing: &Backing<'_>,
        history: History,
    ) -> Result<Evidence, Error> {
        let device = &backing.device;
        let gather = |file| {
            let unreadable =
                |cause| filesystem::Error::Unreadable { device: device.stable_path.clone(), cause };
            Ok(Evidence::gather(file, history.formatting).map_err(unreadable)?)
        };
        let Some(entry) = backing.origin.entry().filter(|_| !history.used) else {
            return gather(&device.file);
        };
        // An image that may be formatted is read itself, since it knows where all of its data is.
        if history.formatting.is_some() {
            device.flush()?;
        }
        let image = self.pool.open_for_reading(&want.id, entry)?;
        if image.is_all_holes()? { Ok(Evidence::of_holes()) } else { gather(&image.file) }
    }

    fn ban(&self, want: &Stage, mount: &Mount, mode: Mode) -> Option<FormatBan> {
        let bans = [
            (mode == Mode::MountOnly, FormatBan::Publish),
            (self.filesystem.never_format, FormatBan::Config),
            (mount.options.never_format, FormatBan::MountOption),
            (want.read_only, FormatBan::ReadOnly),
        ];
        bans.into_iter().find_map(|(applies, ban)| applies.then_some(ban))
    }

    fn format(
        &self,
        want: &Stage,
        mount: &Mount,
        backing: &mut Backing<'_>,
        proof: ProvenEmpty,
        filesystem: Filesystem,
    ) -> Result<Superblock, Error> {
        let Backing { device, whole, origin, .. } = backing;
        let _udev = whole.as_ref().unwrap_or(device).lock_against_udev();
        let announce = |intent| match origin {
            Origin::Pool(entry) => {
                self.pool.update(&want.id, entry, |it| it.history.formatting = Some(intent))
            }
            Origin::Disk { .. } => marker::write(device, intent),
        };
        let bench = UnmountedDevice { tools: &self.tools, id: &want.id, device };
        Ok(bench.format(proof, filesystem, &mount.format, announce)?)
    }
}
