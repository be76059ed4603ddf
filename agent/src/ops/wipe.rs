//! The two overrides that root has: erasing a volume, and forgetting that it was used.

use crate::backing::images::Entry;
use crate::filesystem::{self, Evidence, History};
use crate::id::{Kind, VolumeId};
use crate::sys::Doing;
use crate::volume::backing::{Origin, history_file_name};
use crate::volume::{Error, Outcome, Volumes};

const USED: &str = "this node's mark that the volume has been used";

impl Volumes {
    /// Returns what was there too.
    pub fn wipe(
        &self,
        id: &VolumeId,
        partition: u32,
        dry_run: bool,
    ) -> Result<(Outcome, Vec<String>), Error> {
        self.check_idle(id)?;
        if id.kind() != Kind::Disk {
            return self.wipe_image(id, self.entry(id)?, dry_run);
        }
        let backing = self.open_disk(id, partition)?;
        backing.disk().check_unused_by_host()?;
        let device = &backing.device;
        let evidence =
            Evidence::gather(&device.file, None).doing(format_args!("read {}", device.node))?;
        let mut found = evidence.describe();
        if self.history(&backing.origin).map_or(true, |history| history != History::default()) {
            found.push(USED.into());
        }
        let changes = !dry_run && !found.is_empty();
        if let (true, Origin::Disk { mark, .. }) = (changes, &backing.origin) {
            let _udev = backing.disk().lock_against_udev();
            filesystem::erase(device)?;
            // Last, so that a half-erased disk is not taken for a new one.
            self.marks.remove(mark)?;
        } else if let (false, Origin::Disk { mark, .. }) = (dry_run, &backing.origin) {
            self.marks.confirm(mark)?;
        }
        Ok((Outcome::changed(changes), found))
    }

    /// Returns what was there too. The disk need not be attached.
    pub fn forget(
        &self,
        id: &VolumeId,
        partition: u32,
        dry_run: bool,
    ) -> Result<(Outcome, Vec<String>), Error> {
        self.check_idle(id)?;
        let was_used = if id.kind() == Kind::Disk {
            let disk = self.inventory.find(id).ok();
            let _claim =
                disk.as_ref().map(|disk| self.registry.claim(&disk.node, id)).transpose()?;
            let mark = history_file_name(id, disk.as_ref(), partition);
            // A mark that cannot be read is in the way just as much.
            let history =
                self.marks.read(&mark).unwrap_or(History { used: true, ..History::default() });
            if disk.is_none() && !history.used {
                return Err(Error::NoSuchVolume);
            }
            if history.used && !dry_run {
                match history.needs_check {
                    true => self.marks.write(&mark, History { used: false, ..history })?,
                    false => drop(self.marks.remove(&mark)?),
                }
            } else if !dry_run {
                self.marks.confirm(&mark)?;
            }
            history.used
        } else {
            let mut entry = self.entry(id)?;
            let was_used = entry.record.history.used;
            self.pool.update(id, &mut entry, |record| record.history.used &= dry_run)?;
            was_used
        };
        Ok((
            Outcome::changed(was_used && !dry_run),
            was_used.then(|| USED.into()).into_iter().collect(),
        ))
    }

    fn wipe_image(
        &self,
        id: &VolumeId,
        mut entry: Entry,
        dry_run: bool,
    ) -> Result<(Outcome, Vec<String>), Error> {
        self.pool.check_no_other_writer(id)?;
        let image = self.pool.open_for_reading(id, &entry)?;
        let mut found = Vec::new();
        if !image.is_all_holes()? {
            found = Evidence::gather(&image.file, None).doing("read the image")?.describe();
        }
        found.extend(entry.record.history.used.then(|| USED.into()));
        if !dry_run {
            self.pool.empty(id, &entry)?;
            self.trimmer.forget(id);
            self.pool.update(id, &mut entry, |record| record.history = History::default())?;
        }
        Ok((Outcome::changed(!dry_run && !found.is_empty()), found))
    }

    fn check_idle(&self, id: &VolumeId) -> Result<(), Error> {
        let recorded = self.registry.get(id)?.filter(|staged| staged.node().is_some());
        if let Some(staged) = recorded.map_or_else(|| self.discover(id), |it| Ok(Some(it)))? {
            return Err(Error::InUse(staged.describe_location()));
        }
        if id.kind() == Kind::Pool { self.check_detached(id) } else { Ok(()) }
    }
}
