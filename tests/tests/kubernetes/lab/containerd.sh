#!/bin/sh
# Runs in the guest. Starts containerd, and gives it images with the names that the manifests use.
set -eu
mkdir -p /etc/cni/net.d /run/images
# Pods use the host's network, but a node is not ready without a CNI config.
echo '{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "loopback"}]}' \
    >/etc/cni/net.d/lab.conflist
cat >/etc/containerd/config.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "busybox:1.37"
[timeouts]
"io.containerd.timeout.shim.cleanup" = "5m"
"io.containerd.timeout.shim.load" = "5m"
"io.containerd.timeout.shim.shutdown" = "5m"
"io.containerd.timeout.task.state" = "5m"
END
systemctl start containerd
cd /run/images

# import NAME CONFIG: makes an image of the folder root.
import() {
    tar -cf layer.tar -C root .
    digest=$(sha256sum layer.tar | cut -d ' ' -f 1)
    printf '{"os": "linux", "architecture": "amd64", "config": %s,
        "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' "$2" "$digest" >config.json
    printf '[{"Config": "config.json", "RepoTags": ["%s"], "Layers": ["layer.tar"]}]' "$1" \
        >manifest.json
    tar -c manifest.json config.json layer.tar | ctr --namespace k8s.io images import -
    rm -r root layer.tar
}

mkdir -p root/bin root/tmp
cp /bin/busybox root/bin/
chroot root /bin/busybox --install -s /bin
import busybox:1.37 '{"Cmd": ["sleep", "1d"], "Env": ["PATH=/bin"]}'

# Laid out as the Containerfile does, except that this build needs its libraries.
mkdir root
cp /usr/bin/blockagent-csi root/
ldd root/blockagent-csi | grep -o '/[^ ]*' | xargs cp --parents --dereference -t root
import "blockagent-csi:$(root/blockagent-csi --version | cut -d ' ' -f 2)" \
    '{"Entrypoint": ["/blockagent-csi"], "User": "19788:19788"}'
