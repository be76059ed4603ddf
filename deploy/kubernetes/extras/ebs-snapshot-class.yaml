# Needs the snapshot types and controller. AWS's controller takes the snapshots.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: blockagent-ebs
driver: ebs.csi.aws.com
deletionPolicy: Delete
