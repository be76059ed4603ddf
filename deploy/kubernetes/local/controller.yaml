# Sends restores and clones to their source's node, and cleans up after lost nodes. It calls only
# the API server, so its node needs no agent.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: blockagent-controller
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: blockagent-controller
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        # It is most needed when a node dies, so it leaves one sooner than the usual five minutes.
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 30
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 30
        # For a cluster in which every other node is tainted for storage.
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
          effect: NoSchedule
        - key: CriticalAddonsOnly
          operator: Exists
      securityContext:
        runAsNonRoot: true
        runAsUser: 19788
        runAsGroup: 19788
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: controller
          image: blockagent-csi:0.1.0
          command: [/blockagent-controller]
          args:
            - --http-endpoint=:9810
            - --node-loss-grace-period=1h
          ports:
            - name: http
              containerPort: 9810
          # /healthz fails until it has read the cluster, which a restart would only begin again.
          readinessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 10
          livenessProbe:
            tcpSocket:
              port: http
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: blockagent-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: blockagent-controller
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csistoragecapacities]
    verbs: [list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots, volumesnapshotcontents]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: blockagent-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: blockagent-controller
subjects:
  - kind: ServiceAccount
    name: blockagent-controller
    namespace: kube-system
