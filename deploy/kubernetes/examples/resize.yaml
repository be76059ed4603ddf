# Grows the claim of filesystem.yaml while its pod runs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: notes
spec:
  storageClassName: blockagent-local
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 2Gi
