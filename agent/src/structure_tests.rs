//! Holds the source to the structure that `docs/design.md` describes.

use std::fs;
use std::path::{Path, PathBuf};

use crate::filesystem::Filesystem;

/// From the top down. A folder or file may use only those that come after it.
const LAYERS: &[&str] = &[
    "daemon",
    "api",
    "metrics",
    "doctor",
    "ops",
    "volume",
    "backing",
    "encryption",
    "limits",
    "filesystem",
    "mount",
    "latency",
    "device",
    "tool",
    "store",
    "sys",
    "check",
    "threads",
    "id",
    "crash",
    "property",
    "lock",
];

/// What the code of a backing or of a filesystem is likely to be called.
const STORAGE_WORDS: &[&str] = &["kind", "disk", "disks", "ebs", "image", "images", "loops", "lvm"];
const FILESYSTEM_WORDS: &[&str] = &["ext", "btrfs", "e2fsck", "mke2fs", "resize2fs"];

struct SourceFile {
    /// Relative to `src/`.
    path: PathBuf,
    text: String,
}

impl SourceFile {
    fn layer(&self) -> &str {
        self.path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs")
    }

    /// Without its comments and its tests.
    fn code(&self) -> String {
        let name = self.path.file_name().unwrap().to_str().unwrap();
        let is_test = name.ends_with("_tests.rs") || name.starts_with("sample_");
        let code = self.text.split("#[cfg(test)]\nmod tests").next().filter(|_| !is_test);
        let lines = code.unwrap_or_default().lines();
        Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n")
    }
}

fn sources() -> Vec<SourceFile> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut files, mut pending) = (Vec::new(), vec![src.clone()]);
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            files.push(SourceFile { path: path.strip_prefix(&src).unwrap().into(), text });
        }
    }
    files.retain(|file| !["lib", "main", "structure_tests"].contains(&file.layer()));
    files
}

/// The first name of each path that starts at the crate's root, in braces or not.
fn used_layers(text: &str) -> Vec<String> {
    let mut used = Vec::new();
    for path in text.split("crate::").skip(1) {
        let (mut depth, mut starts) = (0, vec![path]);
        for (at, symbol) in path.char_indices().take_while(|_| path.starts_with('{')) {
            depth += i32::from(symbol == '{') - i32::from(symbol == '}');
            match (symbol, depth) {
                ('{' | ',', 1) => starts.push(path[at + 1..].trim_start()),
                (_, 0) => break,
                _ => {}
            }
        }
        let is_name = |symbol: &char| symbol.is_alphanumeric() || *symbol == '_';
        used.extend(starts.iter().map(|it| it.chars().take_while(is_name).collect::<String>()));
    }
    used.retain(|name| !name.is_empty());
    used
}

/// In lower case, with snake case and camel case taken apart.
fn words(text: &str) -> Vec<String> {
    let (mut spaced, mut last) = (String::new(), ' ');
    for symbol in text.chars() {
        spaced.extend((symbol.is_uppercase() && last.is_lowercase()).then_some(' '));
        spaced.push(if symbol.is_alphanumeric() { symbol.to_ascii_lowercase() } else { ' ' });
        last = symbol;
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

fn names_a_filesystem(word: &str) -> bool {
    FILESYSTEM_WORDS.contains(&word) || Filesystem::named(word).is_some()
}

#[test]
fn the_readers_of_the_source_find_what_they_should() {
    let text = "use crate::{a, b::{c, d},\n e};\nfn f() { crate::g::h(crate::i) }";
    assert_eq!(used_layers(text), ["a", "b", "e", "g", "i"]);
    assert_eq!(
        words("is_ext(Kind::WaitForDisk, XFS)"),
        ["is", "ext", "kind", "wait", "for", "disk", "xfs"]
    );
    assert!(sources().iter().any(|file| file.path == Path::new("ops/stage.rs")));
}

#[test]
fn each_folder_uses_only_those_below_it() {
    let rank = |layer: &str| {
        let rank = LAYERS.iter().position(|it| *it == layer);
        rank.unwrap_or_else(|| panic!("{layer} has no place in LAYERS"))
    };
    for file in sources() {
        let (path, own) = (file.path.display(), rank(file.layer()));
        for used in used_layers(&file.text) {
            assert!(rank(&used) >= own, "{path} uses {used}, which is above it");
        }
        // These would reach the crate's root without naming it.
        let is_top =
            file.path.iter().count() == 1 || file.path == Path::new(file.layer()).join("mod.rs");
        let escapes =
            file.text.contains("super::super::") || is_top && file.code().contains("super::");
        assert!(!escapes, "{path} must name other folders by a path that starts with crate::");
    }
}

#[test]
fn no_operation_names_a_kind_of_volume_or_a_filesystem() {
    for file in sources().iter().filter(|file| file.layer() == "ops") {
        let is_banned =
            |word: &String| STORAGE_WORDS.contains(&&**word) || names_a_filesystem(word);
        assert_eq!(words(&file.text).into_iter().find(is_banned), None, "{}", file.path.display());
    }
}

#[test]
fn only_startup_and_the_match_on_kind_name_a_backing() {
    for file in sources().iter().filter(|file| file.layer() != "backing") {
        let names_one = ["backing::disk", "backing::images", "backing::lvm"]
            .iter()
            .any(|it| file.text.contains(it));
        assert_eq!(
            names_one,
            file.path == Path::new("daemon/startup.rs"),
            "{}",
            file.path.display()
        );
    }
    for file in sources().iter().filter(|file| file.layer() == "volume") {
        let code = file.code().replace("ErrorKind::", "");
        assert!(!code.contains("Kind::"), "{}", file.path.display());
    }
}

#[test]
fn only_its_own_file_and_the_list_name_a_filesystems_code() {
    for file in sources().iter().filter(|file| file.layer() == "filesystem") {
        let own = file.path.iter().nth(1).unwrap().to_str().unwrap().trim_end_matches(".rs");
        let code = file.code();
        let modules = code.split("::").filter_map(|before| words(before).pop());
        let named = modules.into_iter().find(|module| names_a_filesystem(module) && module != own);
        assert!(own == "mod" || named.is_none(), "{} uses {named:?}", file.path.display());
    }
}
