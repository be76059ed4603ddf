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
