//! Read-only views of raw block volumes.
//!
//! A read-only bind of a device node can still be written through. So each read-only target gets a
//! read-only loop device on top of the volume. It is found again by its tag, which the kernel keeps.

use std::path::Path;

use super::Volume;
use crate::device::loops::{self, Error, Settings};
use crate::device::{BlockDevice, DeviceNode};
use crate::id::digest;
use crate::sys::{Failure, IoContext, direct};

/// The views of one volume.
pub struct Views {
    tag_prefix: String,
}

impl Views {
    pub fn of(volume: Volume<'_>) -> Self {
        // `runtime_dir` tells this agent's views from those of any other on the machine.
        let (agent, id) = (volume.shared.settings.runtime_dir.display(), volume.id);
        Self { tag_prefix: format!("blockagent-ro:{}:", digest(format!("{agent}\0{id}"))) }
    }

    /// Replaces any view that an interrupted publish left, which may be of another device.
    pub fn attach(&self, device: &BlockDevice, target: &Path) -> Result<BlockDevice, Error> {
        self.detach(Some(target))?;
        let backing =
            direct::reopen(&device.file, false, 0).doing(format_args!("open {}", device.node))?;
        let settings = Settings {
            sector_size: device.node.sector_size() as u32,
            read_only: true,
            direct_io: true,
            tag: self.tag(Some(target)),
        };
        loops::attach(&backing, &settings, false)
    }

    /// Detaches the view for `target`, or all of them. Returns whether there were any.
    pub fn detach(&self, target: Option<&Path>) -> Result<bool, Error> {
        let views = self.find(target)?;
        let any = !views.is_empty();
        views.into_iter().try_for_each(loops::detach)?;
        Ok(any)
    }

    /// The view for `target`, or all of them.
    pub fn find(&self, target: Option<&Path>) -> Result<Vec<BlockDevice>, Failure> {
        let tag = self.tag(target);
        let read_only = loops::all_attached()?.into_iter().filter(DeviceNode::is_read_only);
        let open = |node| {
            loops::open_first_matching([node], |status| status.tag().starts_with(&tag)).transpose()
        };
        read_only.filter_map(open).map(|found| found.map(|(device, _)| device)).collect()
    }

    fn tag(&self, target: Option<&Path>) -> String {
        let target = target.map(|path| digest(path.as_os_str().as_encoded_bytes()));
        format!("{}{}", self.tag_prefix, target.unwrap_or_default())
    }
}
