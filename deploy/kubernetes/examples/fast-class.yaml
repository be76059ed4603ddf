# For nodes whose agent has a table [pools.fast] in its config. The others report no capacity for it.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: blockagent-fast
provisioner: local.blockagent.io
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  pool: fast
  csi.storage.k8s.io/fstype: ext4
