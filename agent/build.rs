//! Compiles the eBPF programs. Without a clang that can, the agent is built with no tracing.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

const DIR: &str = "src/latency";
const NAMES: [&str; 2] = ["latency", "writes"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={DIR}");
    println!("cargo::rerun-if-env-changed=CLANG");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let object = |name| out_dir.join(format!("{name}.bpf.o"));

    if compile(&["-x", "c", "/dev/null"], &object(NAMES[0])).is_err() {
        println!(
            "cargo::warning=found no clang that compiles for BPF, so this agent will have NO \
             LATENCY HISTOGRAMS and NO LIVE SNAPSHOTS. Install clang, or name it in $CLANG, and \
             build again"
        );
        // A file that never exists makes the next build look for clang again.
        println!("cargo::rerun-if-changed={}", out_dir.join("absent").display());
        return NAMES.into_iter().try_for_each(|name| fs::write(object(name), []));
    }
    // clang-tidy finds these too.
    let flags = format!("@{DIR}/compile_flags.txt");
    NAMES
        .into_iter()
        .try_for_each(|name| compile(&[&flags, &format!("{DIR}/{name}.bpf.c")], &object(name)))
}

#[expect(clippy::disallowed_methods, reason = "that rule is for the agent, not its build")]
fn compile(arguments: &[&str], object: &Path) -> io::Result<()> {
    let is_big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|endian| endian == "big");
    let mut clang = Command::new(env::var_os("CLANG").unwrap_or("clang".into()));
    clang.args(arguments).arg(if is_big_endian { "--target=bpfeb" } else { "--target=bpfel" });
    let status = clang.arg("-c").arg("-o").arg(object).stdout(Stdio::null()).status()?;
    status.success().then_some(()).ok_or_else(|| io::Error::other(format!("clang: {status}")))
}
