//! Generates the Rust code for CSI and for kubelet's plugin registration, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .build_transport(false)
        // A call that the shim does not offer then answers UNIMPLEMENTED, as CSI asks.
        .generate_default_stubs(true)
        .skip_debug([".csi.v1.NodeStageVolumeRequest", ".csi.v1.NodePublishVolumeRequest"])
        .compile_fds(protox::compile(["csi.proto", "registration.proto"], ["proto"])?)?;
    Ok(())
}
