# A snapshot of the claim of filesystem.yaml. Needs ../extras/local-snapshot-class.yaml.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata:
  name: notes
spec:
  volumeSnapshotClassName: blockagent-local
  source:
    persistentVolumeClaimName: notes
