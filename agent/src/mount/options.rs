//! Mount options, read as mount(8) reads them. Those for the filesystem are the kernel's to judge.

use std::path::Path;

use blockagent_proto::ENCRYPTED_OPTION;
use rustix::mount::MountAttrFlags as Attr;

const MAX_OPTIONS: usize = 64;
/// fsconfig's limit on a key or a value.
const MAX_OPTION_BYTES: usize = 255;

/// In all lists, `key=` stands for any value.
const SELINUX_CONTEXTS: &[&str] = &["context=", "fscontext=", "defcontext=", "rootcontext="];

/// mount(8) takes these itself, and they change nothing in the files that a pod sees.
#[rustfmt::skip]
const NO_EFFECT: &[&str] = &[
    // For fstab and for helper programs.
    "defaults", "auto", "noauto", "nofail", "_netdev", "comment=", "helper=", "uhelper=",
    "user=", "nouser", "nousers", "noowner", "nogroup",
    // For the kernel's log, and for NFS servers. The new mount API has neither flag.
    "silent", "loud", "iversion", "noiversion",
    // A volume is a block device already.
    "loop",
    // A container's mounts get their propagation from the pod's spec.
    "shared", "rshared", "slave", "rslave", "private", "rprivate", "unbindable", "runbindable",
];

/// With these, mount(8) mounts something other than the volume as it is. To ignore one would show
/// the wrong data.
#[rustfmt::skip]
const UNSUPPORTED: &[(&[&str], &str)] = &[
    (&["X-mount.subdir="], "is not supported. Use subPath in the pod's volumeMounts"),
    (
        &["X-mount.owner=", "X-mount.group=", "X-mount.mode=", "X-mount.idmap="],
        "is not supported. Use fsGroup or hostUsers in the pod's spec",
    ),
    (
        &["loop=", "offset=", "sizelimit="],
        "is not supported. Remove it, or name a partition with the volume attribute partition",
    ),
];

/// These name another device or path, or panic the host.
const FORBIDDEN: &[&str] = &[
    "source=",
    "journal_path=",
    "journal_dev=",
    "logdev=",
    "rtdev=",
    "usrjquota=",
    "grpjquota=",
    "sb=",
    "errors=panic",
];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OptionError {
    #[error("the mount option {0:?} {1}")]
    Malformed(String, &'static str),
    #[error("there are more than {MAX_OPTIONS} mount options. Remove some")]
    TooMany,
    #[error(
        "the mount option {0:?} is never allowed, as it names another device or path or can panic \
         the host. Remove it"
    )]
    Forbidden(String),
    #[error("the kernel rejects the mount option {option:?}: {reason}. Correct or remove it")]
    Rejected { option: String, reason: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountOptions {
    pub read_only: bool,
    /// `x-blockagent.format=never` was given.
    pub never_format: bool,
    /// `x-blockagent.encrypted` was given.
    pub encrypted: bool,
    /// Flags of the one mount, such as `noexec`.
    pub(super) attributes: Attr,
    /// `None` leaves a bind with its origin's setting.
    pub(super) atime: Option<Attr>,
    /// For the filesystem, as `key` or `key=value`, without quotes.
    pub(super) data: Vec<String>,
}

impl MountOptions {
    /// Each entry may hold several options. Of two that conflict, the later wins.
    pub fn parse(entries: &[String]) -> Result<Self, OptionError> {
        let mut options = Self {
            read_only: false,
            never_format: false,
            encrypted: false,
            attributes: Attr::empty(),
            atime: None,
            data: Vec::new(),
        };
        let mut count = 0;
        for entry in entries {
            for option in split(entry)? {
                count += 1;
                if count > MAX_OPTIONS {
                    return Err(OptionError::TooMany);
                }
                options.add(option)?;
            }
        }
        Ok(options)
    }

    fn add(&mut self, option: String) -> Result<(), OptionError> {
        let flag = |name: &str| match name {
            "suid" => Some(Attr::MOUNT_ATTR_NOSUID),
            "dev" => Some(Attr::MOUNT_ATTR_NODEV),
            "exec" => Some(Attr::MOUNT_ATTR_NOEXEC),
            "diratime" => Some(Attr::MOUNT_ATTR_NODIRATIME),
            "symfollow" => Some(Attr::MOUNT_ATTR_NOSYMFOLLOW),
            _ => None,
        };
        let lowercase = option.to_ascii_lowercase();
        if let Some((_, fix)) = UNSUPPORTED.iter().find(|(list, _)| is_listed(&option, list)) {
            return Err(OptionError::Malformed(option, fix));
        }
        let not_suid_or_dev = Attr::MOUNT_ATTR_NOSUID | Attr::MOUNT_ATTR_NODEV;
        match without_scope(&option) {
            name @ ("ro" | "rw") => self.read_only = name == "ro",
            "noatime" => self.atime = Some(Attr::MOUNT_ATTR_NOATIME),
            "strictatime" => self.atime = Some(Attr::MOUNT_ATTR_STRICTATIME),
            "relatime" | "atime" => self.atime = Some(Attr::MOUNT_ATTR_RELATIME),
            // Each only withdraws its opposite, which leaves the kernel's default: relatime.
            "norelatime" => drop(self.atime.take_if(|it| *it == Attr::MOUNT_ATTR_RELATIME)),
            "nostrictatime" => drop(self.atime.take_if(|it| *it == Attr::MOUNT_ATTR_STRICTATIME)),
            // They let ordinary users mount, and imply these flags even for root.
            "user" | "users" => self.attributes |= not_suid_or_dev | Attr::MOUNT_ATTR_NOEXEC,
            "owner" | "group" => self.attributes |= not_suid_or_dev,
            _ if lowercase == "x-blockagent.format=never" => self.never_format = true,
            _ if matches!(lowercase.strip_prefix(ENCRYPTED_OPTION), Some("" | "=true")) => {
                self.encrypted = true
            }
            // A misspelt guard must not be ignored like any other `x-` option.
            _ if lowercase.starts_with("x-blockagent") => {
                let fix = "is unknown. The only ones of its kind are x-blockagent.format=never and \
                     x-blockagent.encrypted";
                return Err(OptionError::Malformed(option, fix));
            }
            name if lowercase.starts_with("x-") || is_listed(name, NO_EFFECT) => {}
            name if is_listed(name, FORBIDDEN) => return Err(OptionError::Forbidden(option)),
            name => match (flag(name), name.strip_prefix("no").and_then(flag)) {
                (Some(flag), _) => self.attributes.remove(flag),
                (_, Some(flag)) => self.attributes.insert(flag),
                _ => self.data.push(option),
            },
        }
        Ok(())
    }

    /// Whether this option for the filesystem was given.
    pub fn has(&self, option: &str) -> bool {
        self.data.iter().any(|it| it == option)
    }

    /// Fails for an entry of the config's `extra_mount_options` that is never allowed.
    pub fn check_list_entry(entry: &str) -> Result<(), OptionError> {
        split(entry)?.into_iter().try_for_each(|option| match is_listed(&option, FORBIDDEN) {
            true => Err(OptionError::Forbidden(option)),
            false => Ok(()),
        })
    }

    /// A form that is equal for any two lists that ask for the same mount. It leaves out `ro`.
    pub fn canonical(&self) -> Vec<String> {
        let names = [
            (Attr::MOUNT_ATTR_NOSUID, "nosuid"),
            (Attr::MOUNT_ATTR_NODEV, "nodev"),
            (Attr::MOUNT_ATTR_NOEXEC, "noexec"),
            (Attr::MOUNT_ATTR_NODIRATIME, "nodiratime"),
            (Attr::MOUNT_ATTR_NOSYMFOLLOW, "nosymfollow"),
            (Attr::MOUNT_ATTR_NOATIME, "noatime"),
            (Attr::MOUNT_ATTR_STRICTATIME, "strictatime"),
        ];
        let flags = self.flags();
        let set = names.into_iter().filter(|(flag, _)| flags.contains(*flag));
        let mut all: Vec<_> =
            set.map(|(_, name)| name.to_owned()).chain(self.data.clone()).collect();
        all.sort();
        all.dedup();
        all
    }

    pub(super) fn flags(&self) -> Attr {
        self.attributes | self.atime.unwrap_or(Attr::empty())
    }
}

/// Newer versions of mount(8) take `ro=vfs` and `noexec=recursive`. The kernel takes `ro` with any
/// value, so that must never reach it as an option for the filesystem.
fn without_scope(option: &str) -> &str {
    match option.split_once('=') {
        Some((name @ ("ro" | "rw"), _)) => name,
        Some((name, "recursive")) if !is_listed(option, FORBIDDEN) => name,
        _ => option,
    }
}

/// Whether mount(8) would leave an option out, because it is for a security module that is off.
pub(super) fn is_for_absent_security_module(option: &str) -> bool {
    let is_selinux = option == "seclabel" || is_listed(option, SELINUX_CONTEXTS);
    is_selinux && !Path::new("/sys/fs/selinux/enforce").exists()
        || option.starts_with("smackfs") && !Path::new("/sys/fs/smackfs").exists()
}

fn is_listed(option: &str, list: &[&str]) -> bool {
    list.iter().any(|entry| option == *entry || entry.ends_with('=') && option.starts_with(entry))
}

/// Splits at commas outside double quotes, and drops the quotes.
fn split(entry: &str) -> Result<Vec<String>, OptionError> {
    let malformed = |problem| OptionError::Malformed(entry.chars().take(80).collect(), problem);
    let mut quoted = false;
    let parts = entry.split(|c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    });
    let options: Vec<_> =
        parts.map(|part| part.trim().replace('"', "")).filter(|part| !part.is_empty()).collect();
    // Before Linux 5.17, ext4 joins its options with commas and splits them again.
    let smuggles = |option: &String| option.contains(',') && !is_listed(option, SELINUX_CONTEXTS);
    if quoted {
        Err(malformed("has an unclosed quote. Close it"))
    } else if options.iter().any(|option| option.len() > MAX_OPTION_BYTES) {
        Err(malformed("is longer than 255 bytes. Shorten it"))
    } else if options.iter().any(|option| option.contains(char::is_control)) {
        Err(malformed("holds a control character. Remove it"))
    } else if options.iter().any(smuggles) {
        Err(malformed("has a comma within quotes, which only an SELinux context may"))
    } else {
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(entries: &[&str]) -> Result<MountOptions, OptionError> {
        MountOptions::parse(&entries.iter().map(|&entry| entry.to_owned()).collect::<Vec<_>>())
    }

    #[test]
    fn options_are_read_as_mount_reads_them() {
        let options =
            parse(&["defaults, noexec,ro", "exec,nodev,,noatime", r#"context="s0:c1,c2",x-a"#])
                .unwrap();
        assert!(options.read_only && !options.never_format);
        assert_eq!(options.canonical(), ["context=s0:c1,c2", "noatime", "nodev"]);
        assert!(!parse(&["ro", "rw"]).unwrap().read_only);
        assert!(parse(&["X-blockagent.format=Never"]).unwrap().never_format);
        for option in ["x-blockagent.encrypted", "X-blockagent.Encrypted=True"] {
            assert!(parse(&[option]).unwrap().encrypted && !options.encrypted, "{option}");
        }
        assert!(parse(&["x-blockagent.encrypted=no"]).is_err());
    }

    #[test]
    fn dangerous_and_malformed_options_are_refused() {
        for option in ["journal_path=/dev/a", "logdev=x", "errors=panic", r#"errors="panic""#] {
            assert!(matches!(parse(&[option]), Err(OptionError::Forbidden(_))), "{option}");
        }
        for option in [r#"a=""#, "a\0b", "x-blockagent.fromat=never", r#"commit="1,errors=panic""#]
        {
            assert!(matches!(parse(&[option]), Err(OptionError::Malformed(..))), "{option}");
        }
        assert_eq!(parse(&["a"; 65]), Err(OptionError::TooMany));
    }

    #[test]
    fn an_option_of_mount_itself_never_reaches_the_filesystem() {
        let cases: [(&str, &[&str]); 8] = [
            ("norelatime,nostrictatime,silent,iversion,comment=a,X-a,rshared,loop,user=ada", &[]),
            ("noatime,norelatime", &["noatime"]),
            ("strictatime,nostrictatime", &[]),
            ("user", &["nodev", "noexec", "nosuid"]),
            ("users,exec", &["nodev", "nosuid"]),
            ("owner", &["nodev", "nosuid"]),
            ("noexec=recursive,rw=fs", &["noexec"]),
            ("debug,dax=never,noload", &["dax=never", "debug", "noload"]),
        ];
        for (given, kept) in cases {
            assert_eq!(parse(&[given]).unwrap().canonical(), kept, "{given}");
        }
        assert!(parse(&["ro=vfs"]).unwrap().read_only);
    }

    #[test]
    fn an_option_that_would_show_other_data_is_never_ignored() {
        for (option, fix) in [("X-mount.subdir=a", "subPath"), ("offset=512", "partition")] {
            assert!(parse(&[option]).unwrap_err().to_string().contains(fix), "{option}");
        }
        assert!(matches!(parse(&["logdev=recursive"]), Err(OptionError::Forbidden(_))));
    }
}
