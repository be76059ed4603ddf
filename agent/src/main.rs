//! blockagent: the daemon that owns a node's block-device operations.

fn main() -> std::process::ExitCode {
    blockagent::main()
}
