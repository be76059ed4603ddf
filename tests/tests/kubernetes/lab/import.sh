#!/bin/sh
# Usage: import.sh NAME PROGRAM CONFIG
# Runs in the guest. Gives containerd an image that has one static program, in /bin.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

mkdir -p root/bin root/tmp
cp "$2" root/bin/
[ ! -e root/bin/busybox ] || chroot root /bin/busybox --install -s /bin
tar -cf layer.tar -C root .
digest=$(sha256sum layer.tar | cut -d ' ' -f 1)
printf '{"os": "linux", "architecture": "amd64", "config": %s,
    "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' "$3" "$digest" >config.json
printf '[{"Config": "config.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]}]' "$1" >manifest.json
tar -c manifest.json config.json layer.tar | ctr --namespace k8s.io images import -
