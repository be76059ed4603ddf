{{- if .Values.local.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: blockagent-local-resizer
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "blockagent.labels" "local" | nindent 4 }}
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "blockagent.labels" "local" | nindent 6 }}
      app.kubernetes.io/component: resizer
  template:
    metadata:
      labels:
        {{- include "blockagent.labels" "local" | nindent 8 }}
        app.kubernetes.io/component: resizer
    spec:
      serviceAccountName: blockagent-local-resizer
      tolerations:
        {{- include "blockagent.deploymentTolerations" .Values.tolerations | nindent 8 }}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "blockagent.labels" "local" | nindent 18 }}
                  app.kubernetes.io/component: shim
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "blockagent.labels" "local" | nindent 18 }}
                  app.kubernetes.io/component: resizer
      {{- include "blockagent.pod" . | nindent 6 }}
      containers:
        - name: resizer
          {{- include "blockagent.sidecar" .Values.sidecars.resizer | nindent 10 }}
          args:
            - --csi-address=/csi/csi.sock
            - --handle-volume-inuse-error=false
      volumes:
        - name: csi
          hostPath:
            path: /run/blockagent-csi/local
            type: Directory
{{- end }}
