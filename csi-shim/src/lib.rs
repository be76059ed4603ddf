//! The CSI bindings, apart from the shim itself so that tests can call it as kubelet does.

#![forbid(unsafe_code)]

/// The messages, clients and servers generated from `proto/csi.proto`.
pub mod csi {
    #![allow(unused_qualifications)]
    tonic::include_proto!("csi.v1");
}

/// The same for `proto/registration.proto`.
pub mod registration {
    #![allow(unused_qualifications)]
    tonic::include_proto!("pluginregistration");
}
