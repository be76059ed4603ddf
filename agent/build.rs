//! Compiles the eBPF program. Without a clang that can, the agent is built with no latency tracing.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

const SOURCE: &str = "src/latency/latency.bpf.c";
/// clang-tidy finds these too.
const FLAGS: &str = "src/latency/compile_flags.txt";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-changed={FLAGS}");
    println!("cargo::rerun-if-env-changed=CLANG");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let object = out_dir.join("latency.bpf.o");

    if compile(&["-x", "c", "/dev/null"], &object).is_err() {
        println!(
            "cargo::warning=found no clang that compiles for BPF, so this agent will have NO \
             LATENCY HISTOGRAMS. Install clang, or name it in $CLANG, and build again"
        );
        // A file that never exists makes the next build look for clang again.
        println!("cargo::rerun-if-changed={}", out_dir.join("absent").display());
        return fs::write(object, []);
    }
    compile(&[&format!("@{FLAGS}"), SOURCE], &object)
}

#[expect(clippy::disallowed_methods, reason = "that rule is for the agent, not its build")]
fn compile(arguments: &[&str], object: &Path) -> io::Result<()> {
    let is_big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|endian| endian == "big");
    let mut clang = Command::new(env::var_os("CLANG").unwrap_or("clang".into()));
    clang.args(arguments).arg(if is_big_endian { "--target=bpfeb" } else { "--target=bpfel" });
    let status = clang.arg("-c").arg("-o").arg(object).stdout(Stdio::null()).status()?;
    status.success().then_some(()).ok_or_else(|| io::Error::other(format!("clang: {status}")))
}
