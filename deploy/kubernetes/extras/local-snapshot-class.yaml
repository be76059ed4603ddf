# Needs the snapshot types, and their controller run with --enable-distributed-snapshotting.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: blockagent-local
driver: local.blockagent.io
deletionPolicy: Delete
