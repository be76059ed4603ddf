//! A [`Volume`] whose paths are in the guest.

use std::ops::Deref;

use super::{Guest, Job};
use crate::csi::node_client::NodeClient;
use crate::{Access, AgentClient, Status, Volume, api, retry};

/// Replaces each of [`Volume`]'s methods that touches a file. Those that only call are the same.
#[derive(Clone)]
pub struct GuestVolume<'a> {
    guest: &'a Guest,
    volume: Volume,
}

impl Deref for GuestVolume<'_> {
    type Target = Volume;

    fn deref(&self) -> &Volume {
        &self.volume
    }
}

impl<'a> GuestVolume<'a> {
    pub fn new(guest: &'a Guest, volume: Volume) -> Self {
        Self { guest, volume }
    }

    /// A variant, such as `volume.variant(Volume::read_only)`.
    pub fn variant(&self, change: impl FnOnce(&Volume) -> Volume) -> Self {
        Self::new(self.guest, change(&self.volume))
    }

    #[track_caller]
    pub fn bring_up(&self) {
        self.stage().unwrap();
        self.publish().unwrap();
    }

    /// Tries again as kubelet does, since the guest's udevd can be slow to close a loop device.
    #[track_caller]
    pub fn tear_down(&self) {
        retry(|| self.unpublish()).unwrap();
        retry(|| self.unstage()).unwrap();
    }

    pub fn stage(&self) -> Result<(), Status> {
        self.guest.succeeds(format!("mkdir -p {}", self.staging.display()));
        self.csi.socket.node(self.stage_request(), NodeClient::node_stage_volume).map(drop)
    }

    pub fn publish(&self) -> Result<(), Status> {
        self.guest.succeeds(format!("mkdir -p {}", self.target.parent().unwrap().display()));
        self.csi.socket.node(self.publish_request(), NodeClient::node_publish_volume).map(drop)
    }

    /// Writes a line at the start of the pod's data, and syncs.
    #[track_caller]
    pub fn write(&self, line: &str) {
        let path = self.data_path();
        self.guest.run(format!("echo '{line}' | dd of={} conv=notrunc,fsync", path.display()));
    }

    /// Checks that the pod's data starts with `line`.
    #[track_caller]
    pub fn assert_holds(&self, line: &str) {
        let script = format!("head -c {} {}", line.len(), self.data_path().display());
        assert_eq!(self.guest.run(script), line, "the data of {}", self.id);
    }

    /// The size of the device or the filesystem, as the pod sees it.
    #[track_caller]
    pub fn size_in_pod(&self) -> u64 {
        let script = match self.access {
            Access::Block => format!("blockdev --getsize64 {}", self.target.display()),
            _ => format!("echo $(($(stat -f -c '%b * %S' {})))", self.target.display()),
        };
        self.guest.run(script).parse().unwrap()
    }

    /// Starts a pod that keeps its data open, and writes, syncs and reads back until its job is
    /// finished. It prints `wrote` each time, and fails at the first error.
    pub fn start_writer(&self) -> Job {
        let path = self.data_path();
        let mut writer = self.guest.start(format!(
            "exec 3<>{0} 4<&0; stop=$(mktemp); {{ cat <&4; rm $stop; }} >/dev/null 2>&1 &
             n=0
             while [ -e $stop ]; do
                 n=$((n + 1)); block=$((1 + n % 256))
                 printf %-4096s $n | dd of={0} bs=4k seek=$block iflag=fullblock oflag=direct \
                     conv=notrunc,fsync status=none
                 [ $(dd if={0} bs=4k skip=$block count=1 iflag=direct status=none) = $n ]
                 echo wrote; sleep 0.5
             done",
            path.display()
        ));
        writer.expect("wrote");
        writer
    }

    /// The volume as the agent describes it.
    #[track_caller]
    pub fn inspect(&self) -> api::Volume {
        let volume = Some(api::VolumeRef { id: self.id.clone(), ..Default::default() });
        let request = api::InspectVolumeRequest { volume, ..Default::default() };
        self.guest.api().agent(request, AgentClient::inspect_volume).unwrap().volume.unwrap()
    }
}
