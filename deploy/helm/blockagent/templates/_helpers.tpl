{{/* The enabled drivers, as a JSON list. */}}
{{- define "blockagent.drivers" -}}
  {{- $drivers := list -}}
  {{- range list "local" "ebs" "disk" -}}
    {{- if (get $.Values .).enabled -}}
      {{- $drivers = append $drivers . -}}
    {{- end -}}
  {{- end -}}
  {{- if not $drivers -}}
    {{- fail "No driver is enabled. Set local.enabled, ebs.enabled or disk.enabled to true." -}}
  {{- end -}}
  {{- toJson $drivers -}}
{{- end }}

{{/* The labels of a driver's objects. They are in selectors, which cannot change. */}}
{{- define "blockagent.labels" -}}
app.kubernetes.io/name: blockagent
app.kubernetes.io/instance: blockagent-{{ . }}
{{- end }}

{{/* A map with its values as text. toString would turn 1000000 into 1e+06. */}}
{{- define "blockagent.textMap" -}}
  {{- $texts := dict -}}
  {{- range $key, $value := . -}}
    {{- $_ := set $texts $key (ternary $value (toJson $value) (kindIs "string" $value)) -}}
  {{- end -}}
  {{- toJson $texts -}}
{{- end }}

{{/* Linux, and a list of node selectors. Where two have the same key, the later wins. */}}
{{- define "blockagent.nodeSelector" -}}
  {{- $selector := dict "kubernetes.io/os" "linux" -}}
  {{- range . -}}
    {{- range $key, $value := . -}}
      {{- $_ := set $selector $key $value -}}
    {{- end -}}
  {{- end -}}
  {{- include "blockagent.textMap" $selector -}}
{{- end }}

{{/* A Deployment's tolerations. The first that fits a taint counts, so its pod leaves a dead node. */}}
{{- define "blockagent.deploymentTolerations" -}}
- key: node.kubernetes.io/not-ready
  operator: Exists
  effect: NoExecute
  tolerationSeconds: 30
- key: node.kubernetes.io/unreachable
  operator: Exists
  effect: NoExecute
  tolerationSeconds: 30
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* What every pod has. */}}
{{- define "blockagent.pod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 19788
  runAsGroup: 19788
  seccompProfile:
    type: RuntimeDefault
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* What every container has, given the values that hold its resources. */}}
{{- define "blockagent.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- with .resources }}
resources: {{ toJson . }}
{{- end }}
{{- end }}

{{/* What the shims' and the controller's containers have besides. */}}
{{- define "blockagent.ownContainer" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ quote . }}
{{- end }}
readinessProbe:
  httpGet:
    path: /healthz
    port: http
  timeoutSeconds: 10
livenessProbe:
  tcpSocket:
    port: http
  timeoutSeconds: 10
  failureThreshold: 6
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Given the chart and a path in files/, that file's text. */}}
{{- define "blockagent.file" -}}
  {{- $path := printf "files/%s" (last .) -}}
  {{- $text := (first .).Files.Get $path -}}
  {{- /* Where git cannot make a link, it writes the link's target into a plain file. */ -}}
  {{- if or (not $text) (hasPrefix "../" $text) -}}
    {{- fail (printf "The chart lacks %s. The entries in files/ are symbolic links into deploy/: use a whole checkout with core.symlinks on, or the result of helm package." $path) -}}
  {{- end -}}
  {{- $text -}}
{{- end }}
