//! The blockagent API, and the code that its programs share: the Unix transport,
//! deadlines, connection limits, a small HTTP server, ids, and sizes and I/O limits as people write them.

#![forbid(unsafe_code)]

pub mod connections;
pub mod deadline;
pub mod http;
pub mod id;
pub mod limits;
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

    impl std::fmt::Debug for Passphrase {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct("Passphrase").finish_non_exhaustive()
        }
    }
}

/// Where the agent listens unless its config says otherwise.
pub const DEFAULT_SOCKET: &str = "/run/blockagent/agent.sock";

/// The pool of a request that names none.
pub const DEFAULT_POOL: &str = "default";

/// What an encrypted pool volume takes beyond its size.
pub const LUKS_HEADER_BYTES: u64 = 16 << 20;

/// The longest passphrase.
pub const MAX_PASSPHRASE_BYTES: usize = 8192;

/// The mount option, or the volume attribute, that asks for a disk to be encrypted.
pub const ENCRYPTED_OPTION: &str = "x-blockagent.encrypted";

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
    fn a_request_does_not_show_its_passphrase() {
        let passphrase = Some(crate::v1::Passphrase { value: vec![123; 4] });
        let shown = format!("{:?}", crate::v1::StageVolumeRequest { passphrase, ..<_>::default() });
        assert!(shown.contains("Passphrase { .. }") && !shown.contains("123"), "{shown}");
    }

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
