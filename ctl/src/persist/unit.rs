//! The name and the text of the systemd service behind a persistent mount.
//!
//! It is named after the path, so that what depends on it still holds when another volume takes
//! that path. It is no mount unit, since only the agent knows the device, and only once it has staged it.

use serde::{Deserialize, Serialize};

use crate::output;

pub const NAME_PREFIX: &str = "blockagent-mount@";
/// systemd's limit.
pub const MAX_NAME_BYTES: usize = 255;
const RECORD_PREFIX: &str = "# blockctl: ";

/// What a unit mounts. The unit holds this as a comment, so that blockctl can find it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    pub socket: String,
    pub volume_id: String,
    pub path: String,
    pub is_block: bool,
}

impl Unit {
    /// `None` if blockctl did not write this text.
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text.lines().find_map(|line| line.strip_prefix(RECORD_PREFIX))?).ok()
    }

    /// As `systemd-escape --path --template=blockagent-mount@.service` gives it.
    pub fn name(&self) -> String {
        let escape = |(index, byte): (usize, u8)| match byte {
            b'/' => "-".to_owned(),
            b'.' if index > 0 => ".".to_owned(),
            b':' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
            _ => format!("\\x{byte:02x}"),
        };
        let bytes = self.path.trim_start_matches('/').bytes();
        format!("{NAME_PREFIX}{}.service", bytes.enumerate().map(escape).collect::<String>())
    }

    /// `program` is blockctl's path, and `flags` are those of its `mount`.
    pub fn text(&self, program: &str, flags: &[String]) -> String {
        let line = |verb, flags: &[String], path: Option<&str>| {
            let mut words = vec![program, "--socket", &self.socket, verb, "--from-unit"];
            words.extend(flags.iter().map(String::as_str));
            words.extend(["--", &self.volume_id].into_iter().chain(path));
            words.into_iter().map(exec_word).collect::<Vec<_>>().join(" ")
        };
        let start = line("mount", flags, Some(&self.path));
        // Only raw block can be at other paths too, which must stay.
        let stop = line("unmount", &[], self.is_block.then_some(&self.path));
        let record = output::json_line(&serde_json::json!(self));
        format!(
            "\
# Made by blockctl mount --persist, and removed by blockctl unmount.
{RECORD_PREFIX}{record}

[Unit]
Description=blockagent volume at %f
Documentation=man:blockctl(1)
# Not Requires: a restart of the agent must leave the mount, and what uses it, alone.
Wants=blockagent.service
After=blockagent.socket blockagent.service
RequiresMountsFor=%f
# Stops too if something else unmounts the volume.
StopPropagatedFrom=%i.mount

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart={start}
ExecStop={stop}

[Install]
WantedBy=multi-user.target
"
        )
    }
}

/// Text that an `Exec` line takes as one argument, expanding nothing in it.
fn exec_word(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-=,".contains(&byte);
    if !text.is_empty() && text.bytes().all(is_plain) {
        return text.to_owned();
    }
    let escape = |byte: u8| match char::from(byte) {
        c @ ('%' | '$') => format!("{c}{c}"),
        c @ ('"' | '\\') => format!("\\{c}"),
        c @ ' '..='~' => c.to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(path: &str) -> Unit {
        Unit { socket: "/s".into(), volume_id: "id".into(), path: path.into(), is_block: false }
    }

    #[test]
    fn a_unit_is_named_after_its_path() {
        let cases = [
            ("/mnt/blockagent/db.1", "mnt-blockagent-db.1"),
            ("/.a/b-c d", r"\x2ea-b\x2dc\x20d"),
            ("/é%@", r"\xc3\xa9\x25\x40"),
        ];
        for (path, instance) in cases {
            assert_eq!(unit(path).name(), format!("blockagent-mount@{instance}.service"));
        }
    }

    #[test]
    fn an_argument_stays_one_word_that_expands_to_nothing_else() {
        let cases = [
            ("--options=noatime,commit=5", "--options=noatime,commit=5"),
            ("", r#""""#),
            (";", r#"";""#),
            ("a b's", r#""a b's""#),
            ("%h ${HOME}", r#""%%h $${HOME}""#),
            ("\"\\", r#""\"\\""#),
            ("é\nUser=x", r#""\xc3\xa9\x0aUser=x""#),
        ];
        for (text, word) in cases {
            assert_eq!(exec_word(text), word);
        }
    }

    #[test]
    fn any_path_is_read_back_and_adds_no_line() {
        let (plain, awkward) = (unit("/a"), unit("/a\r\n[Service]\n\"%i\\"));
        let text = awkward.text("/bin/blockctl", &[]);
        assert_eq!(text.lines().count(), plain.text("/bin/blockctl", &[]).lines().count());
        assert_eq!(Unit::parse(&text), Some(awkward));
        assert_eq!(Unit::parse("[Unit]\n"), None);
    }
}
