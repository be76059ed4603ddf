#!/bin/sh
# Packs static programs into an OCI archive, laid out as the Containerfile does.
# The same programs give the same archive.
set -eu
[ $# = 2 ] || { echo "usage: $0 FOLDER-OF-PROGRAMS ARCHIVE" >&2; exit 2; }
programs=$1
archive=$2

version=$("$programs/blockagent-csi" --version)
# In full, as kubelet asks for it: containerd imports a name just as it is written.
name=docker.io/library/blockagent-csi:${version##* }
epoch=1970-01-01T00:00:00Z

mkdir -p "$(dirname "$archive")"
work=$(mktemp -d "$archive.XXXXXX")
trap 'rm -rf "$work"' EXIT

mkdir -m 755 "$work/root"
install -m 755 "$programs/blockagent-csi" "$programs/blockagent-controller" "$work/root"
install -m 644 "$(dirname "$0")/../LICENSE" "$work/root"

pack() {
    tar --create --sort=name --owner=0 --group=0 --numeric-owner --mtime=@0 "$@"
}

(
    cd "$work"
    pack --file layer.tar --directory root LICENSE blockagent-controller blockagent-csi
    umoci init --layout oci
    umoci new --image "oci:$name"
    umoci raw add-layer --image "oci:$name" --history.created $epoch layer.tar
    umoci config --image "oci:$name" --no-history --created $epoch \
        --config.entrypoint /blockagent-csi --config.user 19788:19788
    umoci gc --layout oci
    pack --file image.tar --directory oci --mode=u=rwX,go=rX oci-layout index.json blobs
)
mv "$work/image.tar" "$archive"
echo "$archive"
