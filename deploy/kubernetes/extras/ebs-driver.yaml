# Only for a cluster that lacks it. AWS's chart and add-on bring their own, and if this were in
# ../ebs, removing blockagent would delete theirs.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: ebs.csi.aws.com
spec:
  attachRequired: true
  podInfoOnMount: true
  fsGroupPolicy: File
  # Where SELinux is on, kubelet labels a volume with a mount option instead of file by file.
  seLinuxMount: true
  # Kubelet asks for the attach limit again this often. Before Kubernetes 1.33, remove this line.
  nodeAllocatableUpdatePeriodSeconds: 10
