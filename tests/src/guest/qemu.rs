//! One run of QEMU, and its control socket.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{Machine, Platform, WAIT_TIMEOUT};

/// How many disks can be plugged at once.
const PORTS: usize = 40;

// As on Amazon Linux, NVMe I/O never times out. The lockup detectors misread a busy host. With
// random addresses, the emulator would translate each program again whenever it starts.
// Unless told to trust the TSC, the guest reads its clock from an emulated timer, which is slow.
const KERNEL_OPTIONS: &str = "quiet panic=-1 mitigations=off nowatchdog norandmaps \
    no_timer_check tsc=reliable cryptomgr.notests rcupdate.rcu_cpu_stall_suppress=1 \
    nvme_core.multipath=N nvme_core.io_timeout=4294967 systemd.show_status=error";

pub(super) struct Qemu {
    child: Child,
    _parent: Sender<()>,
    control: BufReader<UnixStream>,
    /// The name of the disk in each port.
    ports: Vec<Option<String>>,
}

impl Qemu {
    /// Starts on the disks in `dir`. Also returns the serial port that leads to the relay.
    pub fn start(machine: &Machine, image: &Path, dir: &Path) -> Result<(Self, UnixStream)> {
        let mut command = command(machine, image);
        command.current_dir(dir).stdin(Stdio::null()).stderr(File::create(dir.join("qemu.log"))?);

        // The kernel kills QEMU when the thread that started it ends, and a test's thread ends
        // before a shared guest should.
        let (parent, dropped) = mpsc::channel();
        let (started, child) = mpsc::channel();
        thread::spawn(move || {
            let _ = started.send(command.spawn());
            dropped.recv()
        });
        let mut child = child.recv()?.context("running setpriv")?;

        let control = BufReader::new(connect(&mut child, dir, "control.sock")?);
        control.get_ref().set_read_timeout(Some(WAIT_TIMEOUT))?;
        let relay = connect(&mut child, dir, "relay.sock")?;
        let mut qemu = Self { child, _parent: parent, control, ports: vec![None; PORTS] };
        qemu.call("qmp_capabilities", json!({}))?;
        Ok((qemu, relay))
    }

    pub fn call(&mut self, command: &str, arguments: Value) -> Result<()> {
        writeln!(
            self.control.get_mut(),
            "{}",
            json!({"execute": command, "arguments": arguments})
        )?;
        let reply = self.read_until(|m| m.get("return").or(m.get("error")).is_some())?;
        ensure!(reply.get("error").is_none(), "{command}: {}", reply["error"]["desc"]);
        Ok(())
    }

    fn read_until(&mut self, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        for line in (&mut self.control).lines() {
            let message = serde_json::from_str(&line?)?;
            if wanted(&message) {
                return Ok(message);
            }
        }
        bail!("QEMU has ended")
    }

    pub fn plug(&mut self, mut device: Value, name: &str, file: &Path) -> Result<()> {
        let port = self.ports.iter().position(Option::is_none).context("every port is taken")?;
        let cache = json!({"no-flush": true});
        // Zeroing a disk then takes none of this machine's space.
        let node = json!({
            "driver": "file", "node-name": name, "filename": file, "cache": cache, "discard": "unmap"
        });
        self.call("blockdev-add", node)?;
        for key in ["id", "serial", "drive"] {
            device[key] = name.into();
        }
        device["bus"] = format!("port{port}").into();
        self.call("device_add", device)?;
        self.ports[port] = Some(name.into());
        Ok(())
    }

    pub fn unplug(&mut self, name: &str) -> Result<()> {
        self.call("device_del", json!({"id": name}))?;
        self.read_until(|m| m["event"] == "DEVICE_DELETED" && m["data"]["device"] == name)?;
        for port in &mut self.ports {
            port.take_if(|plugged| plugged == name);
        }
        // The device closes its file a moment after the event.
        retry_until_timeout(|| self.call("blockdev-del", json!({"node-name": name})))
    }

    pub fn wait_for_power_off(&mut self) -> Result<()> {
        retry_until_timeout(|| {
            self.child.try_wait()?.map(drop).context("the guest is still running")
        })
    }

    /// Returns how it ended, which is by SIGKILL unless it had ended already.
    pub fn kill(&mut self) -> ExitStatus {
        let _ = self.child.kill();
        self.child.wait().expect("waiting for QEMU")
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.kill();
    }
}

fn command(machine: &Machine, image: &Path) -> Command {
    let mut qemu = Command::new("setpriv");
    qemu.args(["--pdeathsig", "KILL"]);
    let console = if machine.platform == Platform::Arm64 {
        // The processor of AWS's Graviton2.
        qemu.args(["qemu-system-aarch64", "-machine", "virt,gic-version=3", "-cpu", "neoverse-n1"]);
        "ttyAMA0"
    } else {
        let accelerator = env::var("BLOCKAGENT_GUEST_ACCEL").unwrap_or("tcg".into());
        qemu.args(["qemu-system-x86_64", "-machine", "q35", "-accel", &accelerator]);
        "ttyS0"
    };
    qemu.args(["-smp", "2", "-m", &machine.memory_mib.to_string()]);
    qemu.args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]);
    qemu.arg("-kernel").arg(image.join("vmlinuz")).arg("-initrd").arg(image.join("initrd"));
    qemu.args(["-append", &format!("console={console} {KERNEL_OPTIONS}")]);
    qemu.args(["-serial", "file:console.log"]);
    qemu.args(["-qmp", "unix:control.sock,server=on,wait=off"]);
    qemu.args(["-chardev", "socket,id=relay,path=relay.sock,server=on,wait=off"]);
    qemu.args(["-device", "virtio-serial", "-device", "virtserialport,chardev=relay,name=relay"]);
    qemu.args(["-device", "virtio-rng"]);

    let mut disk = |name: &str, file: &str| {
        qemu.args(["-drive", &format!("if=none,cache=unsafe,id={name},file={file}")]);
        qemu.args(["-device", &format!("virtio-blk,drive={name},serial={name}")]);
    };
    disk("root", "root.img,format=raw");
    disk("lab", "lab.img,format=raw,readonly=on");
    if machine.extra.is_some() {
        disk("extra", "extra.img,format=raw,readonly=on");
    }
    for port in 0..PORTS {
        let address = format!("addr={:x}.{},multifunction=on", 16 + port / 8, port % 8);
        let name = format!("id=port{port},chassis={}", port + 1);
        qemu.args(["-device", &format!("pcie-root-port,{name},{address},io-reserve=0")]);
    }
    qemu
}

fn connect(qemu: &mut Child, dir: &Path, socket: &str) -> Result<UnixStream> {
    let stream = retry_until_timeout(|| match qemu.try_wait()? {
        Some(_) => Ok(None),
        None => Ok(Some(UnixStream::connect(dir.join(socket))?)),
    })?;
    let log = || fs::read_to_string(dir.join("qemu.log")).unwrap_or_default();
    stream.with_context(|| format!("QEMU did not start: {}", log()))
}

fn retry_until_timeout<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < WAIT_TIMEOUT => thread::sleep(Duration::from_millis(50)),
            result => return result,
        }
    }
}
