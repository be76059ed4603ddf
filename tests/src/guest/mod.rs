//! A worker node in QEMU, with systemd, udevd, hot-plugged disks and the Debian package.
//!
//! ```text
//! let guest = guest::shared();
//! let ebs = guest.ebs(64 * MIB);
//! guest.attach(&ebs);
//! let volume = guest.volume("ebs", &ebs.id, Access::EXT4);
//! volume.bring_up();
//! guest.run(format!("mountpoint {}", volume.target.display()));
//! volume.tear_down();
//! guest.detach(&ebs);
//! ```
//!
//! Tests run outside the guest, so they can cut its power. They reach in over a serial port, to
//! run scripts and to call its sockets; the guest has no network. Anything that goes wrong in the
//! lab panics, and a test that panics prints the guest's journal.
//!
//! The image is cached in `$XDG_CACHE_HOME/blockagent`. The guest is emulated unless
//! `BLOCKAGENT_GUEST_ACCEL=kvm` is set.

mod disk;
mod image;
mod link;
mod node;
mod platform;
mod pools;
mod qemu;
mod target;
mod volume;
mod wire;

use std::collections::HashMap;
use std::ops::Deref;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, panic, thread};

use tempfile::TempDir;

pub use self::disk::PciDisk;
pub use self::image::{package, released};
use self::link::RelayConnection;
pub use self::link::{Job, JobOutput};
pub use self::platform::{Platform, newest_kernel};
pub use self::pools::PoolLab;
use self::qemu::Qemu;
pub use self::target::{Fault, Target};
pub use self::volume::GuestVolume;
use self::wire::Kind;
use crate::process::command;

/// How long anything may take. Emulation on a busy machine is very slow.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(240);

/// Linux patches its own code when a tracepoint gets or loses its first or second probe, as at the
/// agent's start and stop. If the other processor runs that code meanwhile, QEMU 7.2's emulator can
/// leave both spinning for ever. Two idle probes on each mean that nothing is patched again.
const PIN_TRACEPOINTS: &str = "cd /sys/kernel/tracing
    [ -d instances ] || { mount -t tracefs tracefs .; cd \"$PWD\"; }
    for instance in instances/pin1 instances/pin2; do
        mkdir $instance; echo 0 >$instance/tracing_on
        echo block_rq_issue block_rq_complete block_bio_queue block_bio_complete >$instance/set_event
    done";

pub struct Machine {
    pub platform: Platform,
    pub memory_mib: u32,
    /// A folder that the guest sees, read-only, at /extra.
    pub extra: Option<PathBuf>,
    /// See [`PIN_TRACEPOINTS`]. It adds a little to the cost of each request.
    pub pins_tracepoints: bool,
}

impl Default for Machine {
    fn default() -> Self {
        Self { platform: Platform::Default, memory_mib: 1024, extra: None, pins_tracepoints: true }
    }
}

pub struct Guest {
    machine: Machine,
    qemu: Mutex<Qemu>,
    link: Arc<Mutex<Arc<RelayConnection>>>,
    forwards: Mutex<HashMap<String, PathBuf>>,
    numbers: AtomicU32,
    dir: TempDir,
    _janitor: Child,
}

impl Guest {
    /// Boots a guest of the caller's own. The package is at /lab/blockagent.deb or .rpm, for `install`.
    pub fn boot(machine: Machine) -> Self {
        let dir = TempDir::with_prefix("blockagent-guest-").unwrap();
        // A shared guest is never dropped. This pipe closes however the tests end.
        let mut janitor = command("sh");
        janitor.args(["-c", "trap '' INT TERM; read -r _; rm -rf \"$0\""]).arg(dir.path());
        let _janitor = janitor.stdin(Stdio::piped()).spawn().unwrap();

        image::make_disks(dir.path(), &machine);
        let (qemu, link) = power_on(&machine, &dir);
        let (qemu, link, forwards) = (qemu.into(), Arc::new(link.into()), Mutex::default());
        let guest = Self { machine, qemu, link, forwards, numbers: 1.into(), dir, _janitor };
        guest.prepare();
        guest
    }

    fn prepare(&self) {
        if self.machine.pins_tracepoints {
            self.run(PIN_TRACEPOINTS);
        }
        if self.machine.extra.is_some() {
            self.run("mount -o ro /dev/vdc /extra");
        }
    }

    /// Shuts down cleanly and boots again, with no disk plugged or attached.
    pub fn reboot(&self) {
        let _job = self.start("systemctl poweroff");
        self.qemu().wait_for_power_off().expect("shutting down");
        self.power_on();
    }

    /// Loses whatever the guest had not sent to its disks.
    pub fn cut_power(&self) {
        self.qemu().kill();
    }

    /// Boots again after `cut_power`, with no disk plugged or attached.
    pub fn power_on(&self) {
        (*self.qemu(), *lock(&self.link)) = power_on(&self.machine, &self.dir);
        self.prepare();
    }

    /// Starts a script as root, under `sh -e`.
    pub fn start(&self, script: impl AsRef<str>) -> Job {
        lock(&self.link).start(Kind::Start, script.as_ref())
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: impl AsRef<str>) -> String {
        self.start(script).finish()
    }

    #[track_caller]
    pub fn succeeds(&self, script: impl AsRef<str>) -> bool {
        self.start(script).wait().status == 0
    }

    /// Repeats a script until its last command succeeds, and returns what it printed that time.
    #[track_caller]
    pub fn wait_until(&self, script: impl AsRef<str>) -> String {
        let script = script.as_ref();
        self.run(format!("until out=$({script}\n); do sleep 0.2; done; printf %s \"$out\""))
    }

    /// A socket on this machine that leads to an address in the guest: `/run/a.sock` or
    /// `127.0.0.1:80`. It outlasts reboots.
    pub fn forward(&self, address: &str) -> PathBuf {
        let listen = || {
            let path = self.dir.path().join(format!("{}.sock", self.next_number()));
            link::forward(UnixListener::bind(&path).unwrap(), self.link.clone(), address);
            path
        };
        lock(&self.forwards).entry(address.into()).or_insert_with(listen).clone()
    }

    /// A number that this guest has not given out before, for names.
    pub fn next_number(&self) -> u32 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }

    fn qemu(&self) -> MutexGuard<'_, Qemu> {
        lock(&self.qemu)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if thread::panicking() {
            // The guest may be past answering, and a second panic must not escape.
            let job = self.start("timeout 30 journalctl --no-hostname -o short-monotonic -n 60");
            let journal = panic::catch_unwind(panic::AssertUnwindSafe(|| job.wait().stdout));
            eprintln!("the guest's journal:\n{}", journal.unwrap_or_else(|_| console(&self.dir)));
        }
    }
}

fn power_on(machine: &Machine, dir: &TempDir) -> (Qemu, Arc<RelayConnection>) {
    let image = image::cached(machine.platform);
    let (mut qemu, port) = Qemu::start(machine, &image, dir.path()).expect("starting QEMU");
    match RelayConnection::new(port) {
        Ok(link) => (qemu, link),
        Err(error) => {
            let end = qemu.kill();
            panic!("the guest did not boot ({error}). QEMU ended with {end}:\n{}", console(dir))
        }
    }
}

fn console(dir: &TempDir) -> String {
    String::from_utf8_lossy(&fs::read(dir.path().join("console.log")).unwrap_or_default()).into()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The guest that tests share, with the package installed, held by one test at a time. A test
/// leaves its services and config as it found them. After one that fails, the next gets a new guest.
pub fn shared() -> Shared {
    static GUEST: Mutex<Option<Guest>> = Mutex::new(None);
    let mut guest = lock(&GUEST);
    guest.get_or_insert_with(|| {
        let guest = Guest::boot(Machine::default());
        guest.install();
        guest
    });
    Shared(guest)
}

pub struct Shared(MutexGuard<'static, Option<Guest>>);

impl Deref for Shared {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        self.0.as_ref().unwrap()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if thread::panicking() {
            *self.0 = None;
        }
    }
}
