# Each volume of this class has these limits, which all the pods that use it share.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: blockagent-limited
provisioner: local.blockagent.io
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  readIops: "3000"
  writeIops: "3000"
  readBandwidth: 125Mi
  writeBandwidth: 125Mi
  csi.storage.k8s.io/fstype: ext4
