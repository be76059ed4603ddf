# Needs the Prometheus Operator. Scrapes the shims of every driver, and the controller.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: blockagent
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: blockagent
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: [shim, controller]
  podMetricsEndpoints:
    - port: http
      # A volume's namespace and pod are its workload's, not the shim's.
      honorLabels: true
      relabelings:
        # Only for a shim. In the controller's metrics, `node` is the node that they are about.
        - sourceLabels:
            - __meta_kubernetes_pod_label_app_kubernetes_io_component
            - __meta_kubernetes_pod_node_name
          regex: shim;(.+)
          targetLabel: node
