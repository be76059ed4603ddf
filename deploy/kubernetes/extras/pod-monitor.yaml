# Needs the Prometheus Operator. Scrapes the shims of both drivers.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: blockagent
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: blockagent
      app.kubernetes.io/component: shim
  podMetricsEndpoints:
    - port: http
      # A volume's namespace and pod are its workload's, not the shim's.
      honorLabels: true
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
