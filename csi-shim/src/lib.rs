//! The CSI bindings, apart from the shim itself so that tests can call it as kubelet does.

#![forbid(unsafe_code)]

/// The messages, clients and servers generated from `proto/csi.proto`.
pub mod csi {
    #![allow(unused_qualifications)]
    tonic::include_proto!("csi.v1");

    // These two carry a passphrase among their secrets.

    impl std::fmt::Debug for NodeStageVolumeRequest {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            let mut shown = f.debug_struct("NodeStageVolumeRequest");
            shown.field("volume_id", &self.volume_id).finish_non_exhaustive()
        }
    }

    impl std::fmt::Debug for NodePublishVolumeRequest {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            let mut shown = f.debug_struct("NodePublishVolumeRequest");
            shown.field("volume_id", &self.volume_id).finish_non_exhaustive()
        }
    }
}

/// The same for `proto/registration.proto`.
pub mod registration {
    #![allow(unused_qualifications)]
    tonic::include_proto!("pluginregistration");
}
