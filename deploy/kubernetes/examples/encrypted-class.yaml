# Each claim's namespace needs a Secret named volume-passphrase, with the key passphrase.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: blockagent-encrypted
provisioner: local.blockagent.io
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  encrypted: "true"
  csi.storage.k8s.io/node-stage-secret-name: volume-passphrase
  csi.storage.k8s.io/node-stage-secret-namespace: ${pvc.namespace}
  csi.storage.k8s.io/fstype: ext4
