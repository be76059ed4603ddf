#!/bin/sh
# Runs in the guest. Starts containerd, with a pod network, the project's image and busybox.
set -eu
mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/lab.conflist <<'END'
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >/etc/containerd/config.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "busybox:1.37"
cni.bin_dir = "/extra"
[timeouts]
"io.containerd.timeout.shim.cleanup" = "5m"
"io.containerd.timeout.shim.load" = "5m"
"io.containerd.timeout.shim.shutdown" = "5m"
"io.containerd.timeout.task.state" = "5m"
END
systemctl start containerd

ctr --namespace k8s.io images import /extra/blockagent-csi.tar
/extra/import.sh busybox:1.37 /bin/busybox '{"Cmd": ["sleep", "1d"], "Env": ["PATH=/bin"]}'
