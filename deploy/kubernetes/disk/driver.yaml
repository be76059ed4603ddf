apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: disk.blockagent.io
spec:
  attachRequired: false
  # So that the agent can say which pod uses a volume.
  podInfoOnMount: true
  fsGroupPolicy: File
  # Where SELinux is on, kubelet labels a volume with a mount option instead of file by file.
  seLinuxMount: true
