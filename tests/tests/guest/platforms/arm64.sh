#!/bin/sh
# Usage: arm64.sh TARGET_DIR
# Cross-builds the packaged programs and the guest's own, in TARGET_DIR/arm64.
set -eu
target=aarch64-unknown-linux-gnu
# For conda-forge, whose library for arm64 lags behind its compiler, and behind our rust-version.
conda_rust=1.94
mkdir -p "$1/arm64"
work=$(realpath "$1/arm64")
sysroot=$work/sysroot
cd "$(dirname "$0")/../../../.."

# Debian's arm64 libraries are only unpacked, so this machine's dpkg needs no second architecture.
if [ ! -e "$sysroot" ]; then
    rm -rf "$sysroot.tmp"
    # shellcheck disable=SC2016 # These are apt's fields, not the shell's.
    apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' \
        'Origin: Debian' 'Component: main' 'Identifier: Packages' | sort -u |
        mmdebstrap --mode=chrootless --variant=extract --architectures=arm64 \
            --skip=check/chrootless,check/qemu --include=libblkid-dev,libudev-dev \
            "$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" "$sysroot.tmp" -
    # The C library is linked from the cross compiler's copy, since this one has absolute paths.
    rm "$sysroot.tmp"/usr/lib/aarch64-linux-gnu/*.a "$sysroot.tmp/usr/lib/aarch64-linux-gnu/libc.so"
    mv "$sysroot.tmp" "$sysroot"
fi

if [ ! -d "$(rustc --print target-libdir --target $target)" ]; then
    if ! programs=$(tests/conda-forge.sh rust-arm64-$conda_rust \
        rust=$conda_rust rust-std-$target=$conda_rust); then
        echo "The arm64 test needs Rust's library for it. Run: rustup target add $target" >&2
        echo "Or install micromamba, which then gets a toolchain from conda-forge." >&2
        exit 1
    fi
    export RUSTC="$programs/rustc"
fi
"${RUSTC:-rustc}" --version

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export PKG_CONFIG_SYSROOT_DIR="$sysroot"
export PKG_CONFIG_LIBDIR="$sysroot/usr/lib/aarch64-linux-gnu/pkgconfig"
export BINDGEN_EXTRA_CLANG_ARGS="--sysroot='$sysroot'"
cargo build --locked --ignore-rust-version --target $target --target-dir "$work" --bins \
    --package blockagent --package blockagent-csi --package blockctl --package blockagent-tests
