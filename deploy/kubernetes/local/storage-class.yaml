apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: blockagent-local
provisioner: local.blockagent.io
# A volume never leaves its node, so the pod's needs choose the node first.
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  csi.storage.k8s.io/fstype: ext4
