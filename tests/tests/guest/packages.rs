//! What the packages and `make install` hold. These need no guest.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use blockagent_tests::guest::package;
use blockagent_tests::process::{built_program, command};
use blockagent_tests::{Output, SHIM_UID, assert_mentions, cases, data, run};
use tempfile::{TempDir, tempdir};

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const PROGRAMS: [&str; 3] = ["blockagent", "blockagent-csi", "blockctl"];

/// Each file's mode and path.
fn wanted_files(zsh_folder: &str) -> BTreeSet<String> {
    let data = [
        "/usr/share/blockagent/config.toml",
        "/usr/lib/systemd/system/blockagent.service",
        "/usr/lib/systemd/system/blockagent.socket",
        "/usr/lib/systemd/system/blockagent-csi@.service",
        "/usr/lib/sysusers.d/blockagent.conf",
        "/usr/lib/tmpfiles.d/blockagent.conf",
        "/usr/lib/udev/rules.d/12-blockagent.rules",
        "/usr/share/man/man1/blockctl.1.gz",
        "/usr/share/man/man5/blockagent.toml.5.gz",
        "/usr/share/man/man8/blockagent.8.gz",
        "/usr/share/man/man8/blockagent-csi.8.gz",
        "/usr/share/bash-completion/completions/blockctl",
        "/usr/share/fish/vendor_completions.d/blockctl.fish",
        &format!("/usr/share/zsh/{zsh_folder}/_blockctl"),
        "/usr/share/doc/blockagent/copyright",
    ];
    let programs = PROGRAMS.map(|name| format!("-rwxr-xr-x root/root /usr/bin/{name}"));
    data.map(|path| format!("-rw-r--r-- root/root {path}")).into_iter().chain(programs).collect()
}

#[test]
fn the_debian_package_holds_the_programs_and_all_that_goes_with_them() {
    let dir = tempdir().unwrap();
    let deb = package("deb", dir.path());
    let listing = run("dpkg-deb --contents", &deb);
    let files = listing.lines().filter(|line| !line.starts_with('d')).map(|line| {
        let words: Vec<_> = line.split_whitespace().collect();
        format!("{} {} {}", words[0], words[1], &words[5][1..])
    });
    assert_eq!(files.collect::<BTreeSet<_>>(), wanted_files("vendor-completions"));
    let version = concat!("Version: ", env!("CARGO_PKG_VERSION"));
    let fields = [version, "libc6 (>= 2.", "e2fsprogs", "xfsprogs"];
    assert_mentions(&run("dpkg-deb --info", &deb), &fields);
}

#[test]
fn the_rpm_holds_the_same_and_owns_no_volume() {
    let dir = tempdir().unwrap();
    let rpm = package("rpm", dir.path());
    let query =
        |options: &[&str]| Output::of(command("rpm").arg("-qp").args(options).arg(&rpm)).success();
    let listing =
        query(&["--qf", "[%{FILEMODES:perms} %{FILEUSERNAME}/%{FILEGROUPNAME} %{FILENAMES}\n]"]);
    let files = listing.lines().filter(|line| !line.starts_with('d')).map(String::from);
    let mut wanted = wanted_files("site-functions");
    wanted.insert("-rw-r--r-- root/root /etc/blockagent/config.toml".into());
    assert_eq!(files.collect::<BTreeSet<_>>(), wanted);
    assert!(!listing.contains("/var/"), "{listing}");
    assert_eq!(query(&["--configfiles"]), "/etc/blockagent/config.toml\n");
    assert_mentions(&query(&["--requires"]), &["libblkid.so.1", "libudev.so.1", "xfsprogs"]);

    for scriptlet in ["PREIN", "POSTIN", "PREUN", "POSTUN"] {
        let script = dir.path().join(scriptlet);
        fs::write(&script, query(&["--qf", &format!("%{{{scriptlet}}}")])).unwrap();
        assert_mentions(&fs::read_to_string(&script).unwrap(), &["if ["]);
        run("shellcheck --shell=sh", &script);
    }
}

cases!(no_program_needs_a_newer_library_than_amazon_linux_2023_has:
    glibc = ("GLIBC_", [2, 34]), libblkid = ("BLKID_", [2, 37]), libudev = ("LIBUDEV_", [252, 0]));
fn no_program_needs_a_newer_library_than_amazon_linux_2023_has((prefix, most): (&str, [u32; 2])) {
    let headers = PROGRAMS.map(|name| run("objdump -p", &built_program(name))).concat();
    let versions = headers.split_whitespace().filter_map(|word| word.strip_prefix(prefix));
    let numbers = |text: &str| text.split(['.', '_']).map(|it| it.parse().unwrap()).collect();
    let newest: Vec<u32> = versions.map(numbers).max().unwrap();
    assert!(newest[..] <= most[..], "{prefix}{newest:?}");
}

pub fn install(prefix: &str, into: &Path) -> Output {
    let mut script = command(format!("{REPOSITORY}/packaging/install.sh"));
    Output::of(script.arg(built_program("blockagent").parent().unwrap()).arg(prefix).arg(into))
}

pub fn installed(prefix: &str) -> TempDir {
    let dir = TempDir::with_prefix("with a space").unwrap();
    install(prefix, dir.path()).success();
    dir
}

#[test]
fn an_install_follows_its_prefix_and_keeps_an_edited_config() {
    let dir = installed("/opt/storage");
    let unit = dir.path().join("opt/storage/lib/systemd/system/blockagent.service");
    assert_mentions(&fs::read_to_string(unit).unwrap(), &["ExecStart=/opt/storage/bin/blockagent"]);

    let config = dir.path().join("etc/blockagent/config.toml");
    Output::of(command(built_program("blockagent")).args(["--check", "--config"]).arg(&config))
        .success();
    assert_mentions(&fs::read_to_string(&config).unwrap(), &["\novercommit = 1\n"]);
    fs::write(&config, "# mine").unwrap();
    install("/opt/storage", dir.path()).success();
    assert_eq!(fs::read_to_string(config).unwrap(), "# mine");
    install("opt/my storage", dir.path()).failure(&["PREFIX"]);
}

#[test]
fn the_manuals_and_completions_describe_the_programs() {
    let dir = installed("/usr");
    let share = dir.path().join("usr/share");
    let manuals = [
        ("man8/blockagent.8.gz", r"\-\-config"),
        ("man8/blockagent-csi.8.gz", r"\-\-backend"),
        ("man5/blockagent.toml.5.gz", "memory_limit"),
        ("man1/blockctl.1.gz", "snapshot"),
    ];
    for (page, word) in manuals {
        assert_mentions(&run("zcat", &share.join("man").join(page)), &[".TH", word]);
    }
    let completions = share.join("bash-completion/completions/blockctl");
    let mut bash = command("bash");
    bash.args(["-c", "source \"$0\"; COMP_WORDS=(blockctl doc); COMP_CWORD=1; _blockctl blockctl doc blockctl; echo $COMPREPLY"]);
    assert_eq!(Output::of(bash.arg(completions)).success(), "doctor\n");
}

#[test]
fn the_shim_has_one_uid_in_the_packages_and_the_manifests() {
    let repository = Path::new(REPOSITORY);
    let files = ["systemd", "packaging", "deploy"].map(|dir| data::tree(&repository.join(dir)));
    // The examples are workloads, which have users of their own.
    let is_example = |path: &Path| path.parent().unwrap().ends_with("examples");
    let files = files.iter().flatten().filter(|path| !is_example(path));
    let text: String = files.flat_map(fs::read_to_string).collect();
    let marks = ["allowed_uids = ", "u blockagent-csi ", "getent passwd ", "runAsUser: "];
    let lines: Vec<_> =
        text.lines().filter(|line| marks.iter().any(|it| line.contains(it))).collect();
    assert!(lines.len() >= 3, "{lines:?}");
    for line in lines {
        assert!(line.contains(&SHIM_UID.to_string()), "{line}");
    }
}
