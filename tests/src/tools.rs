//! The agent's `PATH`: a folder of wrappers that note each run of a tool, and can change it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::process::SYSTEM_PATH;
use crate::wait_until;

#[derive(Debug)]
pub struct Tools {
    pub dir: PathBuf,
}

impl Tools {
    pub(crate) fn new(dir: PathBuf) -> Self {
        let tools = Self { dir };
        for tool in ["mkfs.ext4", "mkfs.ext3", "mkfs.xfs", "e2fsck", "resize2fs", "cryptsetup"] {
            tools.restore(tool);
        }
        tools
    }

    /// Runs `script` in place of the tool whenever it is given a device, so not when it is only
    /// asked for its version. In the script, `"$tool" "$@"` is the real run.
    pub fn wrap(&self, tool: &str, script: &str) {
        let dir = self.dir.display();
        let wrapper = format!(
            "#!/bin/sh\n\
             export PATH={SYSTEM_PATH}\n\
             tool={tool}\n\
             case \"$*\" in */dev/* | */proc/*) ;; *) exec \"$tool\" \"$@\" ;; esac\n\
             echo \"$tool $*\" >>'{dir}/runs'\n\
             {script}\n"
        );
        self.replace(tool, wrapper.as_bytes(), 0o755);
    }

    pub fn restore(&self, tool: &str) {
        self.wrap(tool, r#"exec "$tool" "$@""#);
    }

    /// Puts any file in the tool's place.
    pub fn replace(&self, tool: &str, contents: &[u8], mode: u32) {
        let new = self.dir.join("new");
        fs::write(&new, contents).unwrap();
        fs::set_permissions(&new, Permissions::from_mode(mode)).unwrap();
        fs::rename(new, self.dir.join(tool)).unwrap();
    }

    pub fn remove(&self, tool: &str) {
        fs::remove_file(self.dir.join(tool)).unwrap();
    }

    /// Makes each run wait for [`Self::release`].
    pub fn hold(&self, tool: &str) {
        fs::remove_file(self.hold_file(tool)).ok();
        let (hold_file, dir) = (self.hold_file(tool), self.dir.display());
        // Once the test is over, the device's number may be someone else's.
        let wait = format!("[ -d '{dir}' ] || exit 1; sleep 0.05");
        let hold_file = hold_file.display();
        self.wrap(
            tool,
            &format!("until [ -e '{hold_file}' ]; do {wait}; done; exec \"$tool\" \"$@\""),
        );
    }

    pub fn release(&self, tool: &str) {
        fs::write(self.hold_file(tool), "").unwrap();
    }

    /// Kills each run, with SIGKILL, as it starts its `nth` write. The first is 1.
    pub fn kill_at_write(&self, tool: &str, nth: u32) {
        let inject = format!("-e trace=pwrite64 -e inject=pwrite64:signal=KILL:when={nth}");
        self.wrap(tool, &format!("exec strace -f -o /dev/null {inject} \"$tool\" \"$@\""));
    }

    /// Each run on a device so far, as the tool's name and its arguments.
    pub fn runs(&self) -> Vec<String> {
        let runs = fs::read_to_string(self.dir.join("runs")).unwrap_or_default();
        runs.lines().map(str::to_owned).collect()
    }

    /// How many runs start with `prefix`, such as `mkfs`.
    pub fn count(&self, prefix: &str) -> usize {
        self.runs().iter().filter(|run| run.starts_with(prefix)).count()
    }

    #[track_caller]
    pub fn wait_for_run(&self, tool: &str) {
        wait_until(&format!("{tool} to start"), || self.count(tool) > 0);
    }

    fn hold_file(&self, tool: &str) -> PathBuf {
        self.dir.join(format!("released-{tool}"))
    }
}
