//! The blockagent API, and the code that its programs share: the Unix transport,
//! deadlines, connection limits, a small HTTP server, ids, and human-readable sizes.

#![forbid(unsafe_code)]

pub mod connections;
pub mod deadline;
pub mod http;
pub mod id;
pub mod size;
pub mod transport;

#[deprecated(note = "moved to `transport`")]
pub mod silence {
    #[deprecated(note = "renamed to `transport::TransportError`")]
    pub type Silence = crate::transport::TransportError;
}

/// The messages, client and server generated from `proto/agent.proto`.
pub mod v1 {
    #![allow(unused_qualifications)]
    tonic::include_proto!("blockagent.v1");
}

/// Where the agent listens unless its config says otherwise.
pub const DEFAULT_SOCKET: &str = "/run/blockagent/agent.sock";

/// The pool of a request that names none.
pub const DEFAULT_POOL: &str = "default";

/// The CSI driver of pool volumes.
pub const LOCAL_DRIVER: &str = "local.blockagent.io";

/// That driver's topology key, and so a label on each of its nodes.
pub const LOCAL_TOPOLOGY_KEY: &str = "local.blockagent.io/node";

/// A client of the agent.
pub type Client = v1::agent_client::AgentClient<tonic::transport::Channel>;

/// A client that connects at its first call, and again after the agent restarts.
pub fn client(socket: &std::path::Path) -> Client {
    // A list of every volume outgrows tonic's default of 4 MiB.
    Client::new(transport::channel(socket)).max_decoding_message_size(64 << 20)
}

#[cfg(test)]
mod tests {
    use tonic::Status;

    use crate::transport::{self, AuthorityRewriter, TransportError};

    #[test]
    fn the_released_names_still_work() {
        #[expect(deprecated)]
        let lost = crate::silence::Silence::Lost;
        assert_eq!(lost, TransportError::Lost);
        #[expect(deprecated)]
        let found = TransportError::of(&Status::unknown("transport error"));
        assert_eq!(found, Some(lost));
        #[expect(deprecated)]
        let _: AuthorityRewriter<()> = transport::AnyAuthority::new(());
    }
}
