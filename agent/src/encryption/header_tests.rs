use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;

use tempfile::NamedTempFile;

use super::*;

/// A file that cryptsetup has formatted with these options.
fn formatted(options: &str) -> NamedTempFile {
    let (file, mut key) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
    file.as_file().set_len(32 << 20).unwrap();
    key.write_all(b"key").unwrap();
    let mut command = Command::new("cryptsetup");
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").args(["luksFormat", "--batch-mode"]);
    command.args(options.split(' ')).args([file.path(), key.path()]);
    assert!(crate::sys::forks::spawn(command, &[]).unwrap().wait().unwrap().success());
    file
}

fn found(file: &NamedTempFile) -> Found {
    find(&DirectFile::reader(file.as_file()).unwrap()).unwrap()
}

#[test]
fn both_versions_are_read_as_cryptsetup_writes_them() {
    let header = |data_offset, sector_size, derivation_bytes| {
        Found::Header(Header { data_offset, sector_size, derivation_bytes, ..Header::default() })
    };
    let pbkdf2 = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000";
    let cases = [
        (format!("--type luks1 {pbkdf2}"), header(2 << 20, 512, 0)),
        (
            format!("{pbkdf2} --luks2-metadata-size 64k --offset 8192 --sector-size 512"),
            header(4 << 20, 512, 0),
        ),
        (
            "--pbkdf-memory 1024 --pbkdf-force-iterations 4 --sector-size 4096".into(),
            header(16 << 20, 4096, 1 << 20),
        ),
    ];
    for (options, expected) in cases {
        assert_eq!(found(&formatted(&options)), expected, "{options}");
    }
}

#[test]
fn a_torn_copy_is_passed_over_and_any_worse_damage_is_named() {
    let file = formatted("--pbkdf pbkdf2 --pbkdf-force-iterations 1000 --subsystem blockagent-new");
    let damage = |offset| file.as_file().write_all_at(b"x", offset).unwrap();
    damage(208);
    assert!(matches!(found(&file), Found::Header(header) if header.is_new()));
    damage(16384 + 5000);
    assert_eq!(found(&file), Found::Damaged("neither of its copies is intact"));
    damage(0);
    assert_eq!(found(&file), Found::Damaged("only its backup copy is left"));
    damage(16384);
    assert_eq!(found(&file), Found::Nothing);
    for size in [0, 512] {
        file.as_file().set_len(size).unwrap();
        assert_eq!(found(&file), Found::Nothing);
    }
}
