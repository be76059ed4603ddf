{{- $provisioners := dict "local" "local.blockagent.io" "ebs" "ebs.csi.aws.com" }}
{{- $names := list }}
{{- range $driver := include "blockagent.drivers" . | fromJsonArray }}
{{- range $class := (get $.Values $driver).storageClasses }}
{{- if has .name $names }}
  {{- fail (printf "%s.storageClasses: the name %s is used twice. Give each class its own." $driver .name) }}
{{- end }}
{{- $names = append $names .name }}
{{- /* Nothing else would report a mistake in this annotation before a node is lost. */}}
{{- range $key, $value := .annotations }}
  {{- $isOptIn := and (eq $driver "local") (eq $key "local.blockagent.io/on-node-loss") (eq (toString $value) "delete") }}
  {{- if and (regexMatch "blockagent\\.io/|on-node-loss" $key) (not $isOptIn) }}
    {{- fail (printf "%s.storageClasses: %s has the annotation %s: %v. The only one of blockagent's is local.blockagent.io/on-node-loss: delete, for a local class." $driver $class.name $key $value) }}
  {{- end }}
{{- end }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  labels:
    {{- include "blockagent.labels" $driver | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ include "blockagent.textMap" . }}
  {{- end }}
provisioner: {{ get $provisioners $driver }}
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
{{- with .reclaimPolicy }}
reclaimPolicy: {{ quote . }}
{{- end }}
{{- with .mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- with .parameters }}
parameters: {{ include "blockagent.textMap" . }}
{{- end }}
{{- end }}
{{- end }}
