# AWS's controller provisions these. Its existing classes work too.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: blockagent-ebs
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  type: gp3
  encrypted: "true"
  csi.storage.k8s.io/fstype: ext4
