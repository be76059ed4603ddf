//! `blockagent-controller`.

use clap::Parser;

#[derive(Parser)]
#[command(name = "blockagent-controller", version)]
struct Flags {
    #[arg(long)]
    http_endpoint: Option<String>,
    #[arg(long)]
    node_loss_grace_period: Option<String>,
}

fn main() {
    Flags::parse();
    std::thread::park();
}
