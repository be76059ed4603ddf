//! Mount options, as mount(8) would take them, checked against a list.

use rustix::mount::MountAttrFlags as Attr;

const MAX_OPTIONS: usize = 64;
/// fsconfig's limit on a key or a value.
const MAX_OPTION_BYTES: usize = 255;

/// Every filesystem takes these. In all lists, `key=` allows any value.
const GENERIC: &[&str] = &[
    "sync",
    "async",
    "dirsync",
    "lazytime",
    "nolazytime",
    "context=",
    "fscontext=",
    "defcontext=",
    "rootcontext=",
];

/// These name another device or path, or panic the host. No config can allow them.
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
    #[error(
        "the mount option {option:?} is not on the list for {filesystem}. Remove it, or add it to \
         filesystem.extra_mount_options.{filesystem} in the agent's config"
    )]
    Unlisted { option: String, filesystem: &'static str },
    #[error("the kernel rejects the mount option {option:?}: {reason}. Correct or remove it")]
    Rejected { option: String, reason: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountOptions {
    pub read_only: bool,
    /// `x-blockagent.format=never` was given.
    pub never_format: bool,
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
        match option.as_str() {
            "ro" | "rw" => self.read_only = option == "ro",
            "noatime" => self.atime = Some(Attr::MOUNT_ATTR_NOATIME),
            "strictatime" => self.atime = Some(Attr::MOUNT_ATTR_STRICTATIME),
            "relatime" | "atime" => self.atime = Some(Attr::MOUNT_ATTR_RELATIME),
            // These mean something only in fstab.
            "defaults" | "auto" | "noauto" | "nofail" | "_netdev" | "nouser" => {}
            _ if lowercase == "x-blockagent.format=never" => self.never_format = true,
            // A misspelt guard must not be ignored like any other `x-` option.
            _ if lowercase.starts_with("x-blockagent") => {
                let fix = "is unknown. The only one of its kind is x-blockagent.format=never";
                return Err(OptionError::Malformed(option, fix));
            }
            name if name.starts_with("x-") => {}
            name if is_listed(name, FORBIDDEN) => return Err(OptionError::Forbidden(option)),
            name => match (flag(name), name.strip_prefix("no").and_then(flag)) {
                (Some(flag), _) => self.attributes.remove(flag),
                (_, Some(flag)) => self.attributes.insert(flag),
                _ => self.data.push(option),
            },
        }
        Ok(())
    }

    /// Fails unless every option for the filesystem is generic or in `allowed`.
    pub fn check(&self, filesystem: &'static str, allowed: &[&str]) -> Result<(), OptionError> {
        match self.data.iter().find(|o| !is_listed(o, GENERIC) && !is_listed(o, allowed)) {
            Some(option) => Err(OptionError::Unlisted { option: option.clone(), filesystem }),
            None => Ok(()),
        }
    }

    /// Fails for an option that the config may not add to the allowed ones.
    pub fn check_list_entry(entry: &str) -> Result<(), OptionError> {
        Self::parse(&[entry.to_owned()]).map(drop)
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
    let smuggles = |option: &String| option.contains(',') && !is_listed(option, GENERIC);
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
    fn a_list_allows_a_flag_a_value_or_any_value() {
        let allowed = ["discard", "data=ordered", "commit="];
        let check = |option| parse(&[option]).unwrap().check("ext4", &allowed).is_ok();
        assert!(check("discard,data=ordered,commit=5,lazytime"));
        for option in ["discard=1", "data=journal", "commit", "bind", "remount"] {
            assert!(!check(option), "{option}");
        }
    }
}
