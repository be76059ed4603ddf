{{- /* CSIDrivers, roles and their accounts. No value changes them, so they are read from the
       kustomize folders, and given the labels and the namespace that kustomize would give them. */}}
{{- $files := dict
  "local" (list "driver.yaml" "rbac.yaml" "resizer.yaml" "controller.yaml")
  "ebs" (list "rbac.yaml")
  "disk" (list "driver.yaml")
}}
{{- range $driver := include "blockagent.drivers" . | fromJsonArray }}
  {{- range $file := get $files $driver }}
    {{- range include "blockagent.file" (list $ (printf "kubernetes/%s/%s" $driver $file)) | splitList "\n---\n" }}
      {{- $object := fromYaml . }}
      {{- $_ := set $object.metadata "labels" (include "blockagent.labels" $driver | fromYaml) }}
      {{- if has $object.kind (list "ServiceAccount" "Role" "RoleBinding") }}
        {{- $_ := set $object.metadata "namespace" $.Release.Namespace }}
      {{- end }}
      {{- range $object.subjects }}
        {{- $_ := set . "namespace" $.Release.Namespace }}
      {{- end }}
      {{- /* Without its CSIDriver, Kubernetes tries to attach the volumes that pods are using. */}}
      {{- if eq $object.kind "CSIDriver" }}
        {{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
      {{- end }}
      {{- if ne $object.kind "Deployment" }}
---
{{ toYaml $object }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
