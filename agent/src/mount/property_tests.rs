use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{MountOptions, table};
use crate::device::DeviceNumber;

#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "ro", "rw", "noatime", "relatime", "strictatime", "nodev", "dev", "noexec", "exec", "nosuid",
    "defaults", "discard", "commit=5", "x-note=1", "lazytime",
];
#[rustfmt::skip]
const PIECES: &[&str] = &[
    ",", ",", "\"", " ", "=", "\n", "\0", "é", "no", "x-", "errors=", "panic", "journal_path=",
    "logdev=", "commit=", "context=", "discard", "/dev/a",
];

fn parse(text: &str) -> Result<MountOptions, super::OptionError> {
    MountOptions::parse(&[text.to_owned()])
}

/// As the kernel writes a path in the mount table.
fn escape(path: &[u8]) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![byte],
    };
    path.iter().flat_map(escape).collect()
}

fn awkward_bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![select(&b" \t\n\\-:0134"[..]), any::<u8>()], 1..60)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..crate::property::seeded() })]

    #[test]
    fn no_spelling_gets_a_dangerous_option_to_the_kernel(pieces in vec(select(PIECES), 0..6)) {
        let Ok(options) = parse(&pieces.concat()) else { return Ok(()) };
        // The kernel takes a context whole, and may split anything else at its commas.
        let split = options.data.iter().filter(|option| !option.starts_with("context="));
        for option in split.flat_map(|option| option.split(',')) {
            let names_a_device = option.starts_with("journal_path=") || option.starts_with("logdev=");
            prop_assert!(option != "errors=panic" && !names_a_device, "{option}");
            prop_assert!(!option.contains(char::is_control));
        }
    }

    #[test]
    fn options_mean_the_same_joined_apart_or_in_their_one_spelling(words in vec(select(HARMLESS), 0..12)) {
        let apart: Vec<_> = words.iter().map(|word| word.to_string()).collect();
        let options = MountOptions::parse(&apart).unwrap();
        prop_assert_eq!(&parse(&words.join(",")).unwrap(), &options);
        prop_assert_eq!(parse(&options.canonical().join(",")).unwrap().canonical(), options.canonical());
        let last = words.iter().rfind(|word| matches!(**word, "ro" | "rw"));
        prop_assert_eq!(options.read_only, last == Some(&"ro"));
    }

    #[test]
    fn a_mount_is_read_back_whatever_its_paths_and_its_neighbours(
        (major, minor, read_only) in any::<(u32, u32, bool)>(),
        (root, path, rubbish) in (awkward_bytes(), awkward_bytes(), awkward_bytes()),
        tags in select(&["", " shared:1", " shared:1 master:2"][..]),
    ) {
        let head = format!("\n9 1 {major}:{minor} ");
        let tail = format!(" {},noatime{tags} - xfs /dev/a rw\n", if read_only { "ro" } else { "rw" });
        let text: [&[u8]; 6] = [&rubbish, head.as_bytes(), &escape(&root), b" ", &escape(&path), tail.as_bytes()];
        let [root, path] = [&root, &path].map(|bytes| OsString::from_vec(bytes.clone()).into());
        let device = DeviceNumber { major, minor };
        let entry = table::Entry { device, root, path, read_only, filesystem: "xfs".into() };
        prop_assert_eq!(table::parse(&text.concat()).pop(), Some(entry));
    }
}
