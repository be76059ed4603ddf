# A claim with a filesystem, and a pod that adds a line to it. For EBS, use the class blockagent-ebs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: notes
spec:
  storageClassName: blockagent-local
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: notes
  labels:
    app: notes
spec:
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsUser: 1000
    fsGroup: 1000
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -ec, 'echo "hello at $(date)" >>/data/notes; cat /data/notes; sleep 1d']
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: notes
