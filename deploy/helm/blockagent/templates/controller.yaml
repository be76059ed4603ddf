{{- if .Values.local.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: blockagent-controller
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
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        {{- include "blockagent.labels" "local" | nindent 8 }}
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: blockagent-controller
      nodeSelector: {{ include "blockagent.nodeSelector" (list .Values.controller.nodeSelector) }}
      tolerations:
        {{- include "blockagent.deploymentTolerations" .Values.controller.tolerations | nindent 8 }}
      {{- include "blockagent.pod" . | nindent 6 }}
      containers:
        - name: controller
          {{- include "blockagent.ownContainer" . | nindent 10 }}
          {{- include "blockagent.container" .Values.controller | nindent 10 }}
          command: [/blockagent-controller]
          args:
            - --http-endpoint=:9810
            - {{ printf "--node-loss-grace-period=%s" .Values.controller.nodeLossGracePeriod | quote }}
          ports:
            - name: http
              containerPort: 9810
{{- end }}
