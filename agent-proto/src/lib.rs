//! The blockagent API, and the little that its three programs share: the Unix transport,
//! deadlines, connection limits, a small HTTP server, and sizes as people type them.

#![forbid(unsafe_code)]

pub mod connections;
pub mod deadline;
pub mod http;
pub mod silence;
pub mod size;
pub mod transport;

/// The messages, client and server generated from `proto/agent.proto`.
pub mod v1 {
    #![allow(unused_qualifications)]
    tonic::include_proto!("blockagent.v1");
}

/// Where the agent listens unless its config says otherwise.
pub const DEFAULT_SOCKET: &str = "/run/blockagent/agent.sock";

/// A client of the agent.
pub type Client = v1::agent_client::AgentClient<tonic::transport::Channel>;

/// A client that connects at its first call, and again after the agent restarts.
pub fn client(socket: &std::path::Path) -> Client {
    // A list of every volume outgrows tonic's default of 4 MiB.
    Client::new(transport::channel(socket)).max_decoding_message_size(64 << 20)
}
