{{- if .Values.snapshotClass.enabled }}
{{- range without (include "blockagent.drivers" . | fromJsonArray) "disk" }}
---
{{ include "blockagent.file" (list $ (printf "kubernetes/extras/%s-snapshot-class.yaml" .)) }}
{{- else }}
  {{- fail "snapshotClass.enabled needs local.enabled or ebs.enabled: the disk driver has no snapshots." }}
{{- end }}
{{- end }}
