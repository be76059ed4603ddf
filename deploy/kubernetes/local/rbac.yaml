# For the sidecars on each node. The shim itself needs nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: blockagent-local
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # The provisioner. With --node-deployment it reads neither Nodes nor CSINodes.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, watch, update]
  # The snapshotter.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [get, list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch, update, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents/status]
    verbs: [update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: blockagent-local
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: blockagent-local
subjects:
  - kind: ServiceAccount
    name: blockagent-local
    namespace: kube-system
---
# The provisioner publishes its node's capacity, with its own pod as the owner.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: blockagent-local
rules:
  - apiGroups: [storage.k8s.io]
    resources: [csistoragecapacities]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: blockagent-local
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: blockagent-local
subjects:
  - kind: ServiceAccount
    name: blockagent-local
    namespace: kube-system
