# docs/helm.md describes each value, and values.schema.json refuses any other.

# The image of the shims and the controller.
image:
  repository: blockagent-csi
  # Empty is the chart's appVersion.
  tag: ""
  # Empty leaves it to Kubernetes.
  pullPolicy: ""
imagePullSecrets: []

# Kubelet's root directory. The agent's mount_roots and tmpfiles config must name the same one.
kubeletDir: /var/lib/kubelet

# These three are for the shims of every driver. The resizer gets the same tolerations.
nodeSelector: {}
tolerations:
  - operator: Exists
resources:
  requests:
    cpu: 10m
    memory: 16Mi
  limits:
    memory: 128Mi

# Volumes from each node's pools.
local:
  enabled: true
  nodeSelector: {}
  extraArgs: []
  storageClasses:
    - name: blockagent-local
      parameters:
        csi.storage.k8s.io/fstype: ext4

# In place of ebs-csi-node. Read docs/ebs.md first.
ebs:
  enabled: false
  # Label a node only once ebs-csi-node has left it: both would register the same driver.
  nodeSelector:
    blockagent.io/ebs: "true"
  extraArgs: []
  storageClasses:
    - name: blockagent-ebs
      parameters:
        type: gp3
        encrypted: "true"
        csi.storage.k8s.io/fstype: ext4

# Whole disks, for PersistentVolumes that you write.
disk:
  enabled: false
  nodeSelector: {}
  extraArgs: []

# Part of the local driver. Its node needs no agent.
controller:
  nodeLossGracePeriod: 1h
  nodeSelector: {}
  tolerations:
    - key: node-role.kubernetes.io/control-plane
      operator: Exists
      effect: NoSchedule
    - key: CriticalAddonsOnly
      operator: Exists
  resources:
    requests:
      cpu: 10m
      memory: 32Mi
    limits:
      memory: 256Mi

# Part of the local driver. Their flags and roles are written for these versions.
sidecars:
  provisioner:
    image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
    resources:
      requests:
        cpu: 10m
        memory: 48Mi
  snapshotter:
    image: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
    resources:
      requests:
        cpu: 10m
        memory: 32Mi
  resizer:
    image: registry.k8s.io/sig-storage/csi-resizer:v2.2.1
    resources:
      requests:
        cpu: 10m
        memory: 32Mi

# Needs the snapshot types.
snapshotClass:
  enabled: false

# These two need the Prometheus Operator, which may select them by their labels.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap, which Grafana's dashboard sidecar finds by this label.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
