//! Runs `lvm`, and lets it see only the disks that it is meant for.

use std::io;
use std::sync::Arc;

use crate::device::BlockDevice;
use crate::id::VolumeId;
use crate::sys::Failure;
use crate::tool::{self, Program, Tool, Tools};

pub const LVM: Tool = Tool { name: "lvm", package: "lvm2", version_arguments: &["version"] };

/// These replace the node's own settings.
const SETTINGS: &str = concat!(
    // The kernel makes the device's node, so a stalled udevd need hold nothing up.
    "activation/udev_sync=0 activation/udev_rules=1 activation/verify_udev_operations=0 ",
    "activation/monitoring=0 devices/obtain_device_list_from_udev=0 ",
    // An archive would gain a file with each change. The backup of the present state is kept.
    "backup/archive=0 ",
    "devices/issue_discards=0 log/report_command_log=0 report/compact_output=0 ",
    "report/compact_output_cols=\"\" report/list_item_separator=\",\" ",
    // An older LVM does not know all of these.
    "global/notify_dbus=0 config/abort_on_errors=0",
);

/// The commands of one pool, which must run one at a time.
pub struct Lvm {
    tools: Arc<Tools>,
    /// Stands for a volume's id in logs, and in the lock that outlasts a killed agent.
    subject: VolumeId,
}

impl Lvm {
    pub fn new(tools: Arc<Tools>, pool: &str) -> Self {
        Self { tools, subject: VolumeId::new(format!("pool {pool}")) }
    }

    pub fn program(&self) -> Result<Program, tool::Unusable> {
        self.tools.programs.usable(LVM)
    }

    /// Waits for a command that an earlier agent left running.
    pub fn wait_for_orphan(&self) -> Result<(), Failure> {
        self.tools.wait_for_orphan(&self.subject)
    }

    /// Returns what the command printed. It reads and writes no disk but `disks`, so another that is
    /// dead cannot hang it. While they are open, their names cannot pass to other disks.
    pub fn run(
        &self,
        disks: &[BlockDevice],
        command: &str,
        arguments: &[impl AsRef<str>],
    ) -> Result<Vec<u8>, tool::Error> {
        let accepted: String = disks.iter().map(|it| format!("\"a|^{}$|\",", it.node)).collect();
        let settings = format!(
            "{SETTINGS} devices/global_filter=[{accepted}\"r|.*|\"] devices/filter=[\"a|.*|\"] \
             devices/use_devicesfile=0 devices/hints=\"none\""
        );
        self.run_with(&settings, command, arguments)
    }

    /// As [`Self::run`], but on every disk that the node's own settings let LVM see.
    pub fn run_on_all_disks(
        &self,
        command: &str,
        arguments: &[&str],
    ) -> Result<Vec<u8>, tool::Error> {
        self.run_with(SETTINGS, command, arguments)
    }

    fn run_with(
        &self,
        settings: &str,
        command: &str,
        arguments: &[impl AsRef<str>],
    ) -> Result<Vec<u8>, tool::Error> {
        let arguments = arguments.iter().map(AsRef::as_ref);
        let all = [command, "--config", settings].into_iter().chain(arguments);
        let all: Vec<_> = all.map(str::to_owned).collect();
        let (exit, printed) = self.tools.capture(&self.subject, &self.program()?, &all)?;
        if exit.code != 0 {
            let doing = format_args!("run lvm {command}");
            return Err(Failure::new(doing, io::Error::other(exit.output)).into());
        }
        Ok(printed)
    }
}
