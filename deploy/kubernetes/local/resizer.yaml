# The resizer has no per-node mode, so one serves the cluster. It asks the shim on its node only
# what the driver offers, and then updates objects; each volume is grown through its own kubelet.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: blockagent-local-resizer
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/component: resizer
  template:
    metadata:
      labels:
        app.kubernetes.io/component: resizer
    spec:
      serviceAccountName: blockagent-local-resizer
      # It needs a shim's node, so it tolerates what the shim does. The first toleration that fits a
      # taint counts, so it is still evicted from a dead node.
      tolerations:
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 30
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 30
        - operator: Exists
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: shim
                  app.kubernetes.io/instance: blockagent-local
        # No taint keeps its replacement off a dead or draining node. The evicted pod does, for as
        # long as it is terminating there.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: resizer
                  app.kubernetes.io/instance: blockagent-local
      securityContext:
        runAsNonRoot: true
        runAsUser: 19788
        runAsGroup: 19788
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: resizer
          image: registry.k8s.io/sig-storage/csi-resizer:v2.2.1
          args:
            - --csi-address=/csi/csi.sock
            # It never calls ControllerExpandVolume, so it need not watch every pod.
            - --handle-volume-inuse-error=false
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: csi
              mountPath: /csi
              readOnly: true
      volumes:
        - name: csi
          hostPath:
            path: /run/blockagent-csi/local
            type: Directory
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: blockagent-local-resizer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: blockagent-local-resizer
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: blockagent-local-resizer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: blockagent-local-resizer
subjects:
  - kind: ServiceAccount
    name: blockagent-local-resizer
    namespace: kube-system
