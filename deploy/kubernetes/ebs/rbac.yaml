apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: blockagent-ebs
rules:
  # The instance id, the zone and the attach limit. Patch only removes the start-up taint; without
  # one, leave it out.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [get]
  # For pre-stop-hook.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: blockagent-ebs
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: blockagent-ebs
subjects:
  - kind: ServiceAccount
    name: blockagent-ebs
    namespace: kube-system
