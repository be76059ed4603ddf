{{- define "blockagent.monitoringMetadata" -}}
namespace: {{ quote (first .).Release.Namespace }}
{{- with (last .).labels }}
labels: {{ include "blockagent.textMap" . }}
{{- end }}
{{- end }}

{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: blockagent
  {{- include "blockagent.monitoringMetadata" (list . .Values.podMonitor) | nindent 2 }}
spec:
  {{- (include "blockagent.file" (list . "kubernetes/extras/pod-monitor.yaml") | fromYaml).spec | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: blockagent
  {{- include "blockagent.monitoringMetadata" (list . .Values.alerts) | nindent 2 }}
spec:
  {{- include "blockagent.file" (list . "alerts.yml") | nindent 2 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: blockagent-dashboard
  {{- include "blockagent.monitoringMetadata" (list . .Values.dashboard) | nindent 2 }}
data:
  blockagent.json: {{ include "blockagent.file" (list . "dashboard.json") | toJson }}
{{- end }}
