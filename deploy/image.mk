# make image   builds the container image, as the OCI archive target/image/blockagent-csi.tar

HOST_TARGET = $(shell rustc --print host-tuple)
TEST_PACKAGES += umoci

.PHONY: image

# The programs are static, so the image needs no base. With --target, cargo keeps that flag from the
# procedural macros, which cannot be static.
image: build-deps
	$(call install_packages,umoci)
	RUSTFLAGS="$$RUSTFLAGS -C target-feature=+crt-static" cargo build --locked --profile image \
	    --target $(HOST_TARGET) --package blockagent-csi --package blockagent-controller
	deploy/image.sh "$(TARGET_DIR)/$(HOST_TARGET)/image" "$(TARGET_DIR)/image/blockagent-csi.tar"
