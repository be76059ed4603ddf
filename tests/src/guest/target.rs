//! NVMe disks with any model and serial, such as EBS look-alikes, and faults beneath them.
//!
//! ```text
//! /dev/nvmeXn1 ─ TCP on loopback ─ the guest's NVMe target ─ device-mapper ─ loop ─ a file
//! ```
//!
//! The file is on the guest's root disk, so it survives a reboot.

use super::Guest;

const CONFIG: &str = "/sys/kernel/config/nvmet";

pub struct Target {
    /// The agent's id, if the disk is an EBS volume.
    pub id: String,
    pub model: String,
    pub serial: String,
    /// Each shows the same data.
    pub namespaces: Vec<u32>,
    name: String,
}

/// What happens to each request.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    None,
    Fail,
    /// Writes still land, so a wrong format would do its damage.
    FailReads,
    Delay {
        milliseconds: u32,
    },
    /// Requests wait until the fault changes.
    Hang,
}

impl Target {
    /// The file in the guest that holds the disk's bytes.
    pub fn file(&self) -> String {
        format!("/var/lib/lab/{}", self.name)
    }

    fn subsystem(&self) -> String {
        format!("{CONFIG}/subsystems/nqn.lab:{}", self.name)
    }

    /// A script that finds the loop device, and leaves device-mapper's table in `$table`.
    fn table(&self, fault: Fault) -> String {
        let mapping = match fault {
            Fault::None | Fault::Hang => "linear $loop 0".into(),
            Fault::Fail => "error".into(),
            Fault::FailReads => "delay /dev/mapper/broken 0 0 $loop 0 0".into(),
            Fault::Delay { milliseconds } => format!("delay $loop 0 {milliseconds}"),
        };
        format!(
            "loop=$(losetup --find --show --nooverlap {}); losetup --set-capacity $loop
             read -r sectors </sys/block/${{loop#/dev/}}/size; table=\"0 $sectors {mapping}\"",
            self.file()
        )
    }
}

impl Guest {
    /// A blank EBS volume, not yet attached.
    pub fn ebs(&self, size: u64) -> Target {
        let digits = format!("0{:016x}", self.next_number());
        let target = Target {
            id: format!("vol-{digits}"),
            model: "Amazon Elastic Block Store".into(),
            serial: format!("vol{digits}"),
            namespaces: vec![1],
            name: format!("target{digits}"),
        };
        self.run(format!("mkdir -p /var/lib/lab; truncate -s {size} {}", target.file()));
        target
    }

    /// Returns the disk's path in /dev.
    pub fn attach(&self, target: &Target) -> String {
        let Target { model, serial, name, namespaces, .. } = target;
        let namespaces: Vec<_> = namespaces.iter().map(u32::to_string).collect();
        let (subsystem, table) = (target.subsystem(), target.table(Fault::None));
        self.run(format!(
            "port={CONFIG}/ports/1
             if [ ! -d $port ]; then
                 modprobe -a nvmet-tcp nvme-tcp dm-delay
                 mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
                 dmsetup create broken --table '0 4294967296 error' --noudevsync
                 dmsetup mknodes broken
                 mkdir $port; cd $port
                 echo tcp >addr_trtype; echo ipv4 >addr_adrfam
                 echo 127.0.0.1 >addr_traddr; echo 4420 >addr_trsvcid
             fi
             if [ ! -d {subsystem} ]; then
                 {table}
                 dmsetup create --noudevsync {name} --table \"$table\"
                 mkdir {subsystem}; cd {subsystem}
                 echo 1 >attr_allow_any_host; echo '{model}' >attr_model; echo {serial} >attr_serial
                 ln -s {subsystem} $port/subsystems/
             fi
             cd {subsystem}/namespaces; find . -mindepth 1 -maxdepth 1 -exec rmdir {{}} +
             minor=$(dmsetup info -c --noheadings -o minor {name})
             for n in {}; do
                 mkdir $n; printf /dev/dm-%d $minor >$n/device_path; echo 1 >$n/enable
             done
             address=transport=tcp,traddr=127.0.0.1,trsvcid=4420,nqn=nqn.lab:{name}
             echo $address,nr_io_queues=1,keep_alive_tmo=3600 >/dev/nvme-fabrics",
            namespaces.join(" ")
        ));
        self.device_with_serial(serial)
    }

    /// Works even if the disk is mounted.
    pub fn detach(&self, target: &Target) {
        // Another test's controller may go while grep reads them all.
        self.run(format!(
            "file=$(grep -lsx nqn.lab:{} /sys/class/nvme/*/subsysnqn) || [ -n \"$file\" ]
             echo 1 >${{file%/*}}/delete_controller",
            target.name
        ));
    }

    pub fn remove_namespace(&self, target: &Target, namespace: u32) {
        self.run(format!("echo 0 >{}/namespaces/{namespace}/enable", target.subsystem()));
    }

    pub fn set_fault(&self, target: &Target, fault: Fault) {
        let (name, table) = (&target.name, target.table(fault));
        self.run(match fault {
            Fault::Hang => format!("dmsetup suspend --nolockfs {name}"),
            _ => format!(
                "{table}; dmsetup load {name} --table \"$table\"
                 dmsetup resume --nolockfs --noudevsync {name}"
            ),
        });
    }

    /// Makes requests from byte `offset` on wait until [`Self::release_held_requests`].
    pub fn hold_requests_from(&self, target: &Target, offset: u64) {
        let (name, table, start) = (&target.name, target.table(Fault::None), offset / 512);
        self.run(format!(
            "{table}; dmsetup create held --table \"$table\"
             printf '0 {start} linear %s 0\\n{start} %s linear /dev/mapper/held {start}\\n' \
                 $loop $((sectors - {start})) | dmsetup load {name}
             dmsetup resume --nolockfs {name}; udevadm settle; dmsetup suspend --nolockfs held"
        ));
    }

    /// Makes every request that includes the sector at this byte fail.
    pub fn fail_sector(&self, target: &Target, offset: u64) {
        let (name, table, bad) = (&target.name, target.table(Fault::None), offset / 512);
        self.run(format!(
            "{table}; next=$(({bad} + 1))
             printf '%s\\n' \"0 {bad} linear $loop 0\" '{bad} 1 error' \
                 \"$next $((sectors - next)) linear $loop $next\" | dmsetup load {name}
             dmsetup resume --nolockfs --noudevsync {name}"
        ));
    }

    pub fn release_held_requests(&self, target: &Target) {
        self.run("dmsetup resume --noudevsync held");
        self.set_fault(target, Fault::None);
        self.run("dmsetup remove --retry held");
    }

    /// The kernel sees the new size only once something rescans the controller.
    pub fn grow_silently(&self, target: &Target, size: u64) {
        self.run(format!("truncate -s {size} {}", target.file()));
        self.set_fault(target, Fault::None);
    }

    pub fn grow(&self, target: &Target, size: u64) {
        self.grow_silently(target, size);
        self.run(format!("echo 1 >{}/namespaces/1/revalidate_size", target.subsystem()));
    }
}
