{{- range $driver := include "blockagent.drivers" . | fromJsonArray }}
{{- $values := get $.Values $driver }}
{{- $port := get (dict "local" 9809 "ebs" 9808 "disk" 9807) $driver }}
{{- $args := list
  (printf "--backend=%s" $driver)
  "--endpoint=unix:///csi/csi.sock"
  "--registration-dir=/registration"
  (printf "--kubelet-registration-path=/run/blockagent-csi/%s/csi.sock" $driver)
  (printf "--http-endpoint=:%d" $port)
}}
{{- if eq $driver "local" }}
  {{- $args = append $args "--node-expand-only" }}
{{- end }}
{{- range $extra := $values.extraArgs }}
  {{- range $args }}
    {{- if eq (splitList "=" . | first) (splitList "=" $extra | first) }}
      {{- fail (printf "%s.extraArgs has %s, but the chart sets %s. Leave it out." $driver $extra .) }}
    {{- end }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: blockagent-{{ $driver }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "blockagent.labels" $driver | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: blockagent-{{ $driver }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "blockagent.labels" $driver | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "blockagent.labels" $driver | nindent 6 }}
      app.kubernetes.io/component: shim
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- include "blockagent.labels" $driver | nindent 8 }}
        app.kubernetes.io/component: shim
      {{- if and (eq $driver "local") $.Values.snapshotClass.enabled }}
      {{- /* The provisioner looks for the snapshot types only when it starts. The class cannot be made
             without them, so adding this with the class restarts it at the right time. */}}
      annotations:
        local.blockagent.io/snapshot-class: blockagent-local
      {{- end }}
    spec:
      serviceAccountName: blockagent-{{ $driver }}
      {{- if eq $driver "disk" }}
      automountServiceAccountToken: false
      {{- end }}
      priorityClassName: system-node-critical
      nodeSelector: {{ include "blockagent.nodeSelector" (list $.Values.nodeSelector $values.nodeSelector) }}
      {{- with $.Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- include "blockagent.pod" $ | nindent 6 }}
      containers:
        - name: shim
          {{- include "blockagent.ownContainer" $ | nindent 10 }}
          {{- include "blockagent.container" $.Values | nindent 10 }}
          args:
            {{- range concat $args ($values.extraArgs | default list) }}
            - {{ toJson . }}
            {{- end }}
          env:
            - name: CSI_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: {{ $port }}
          {{- if eq $driver "ebs" }}
          lifecycle:
            preStop:
              exec:
                command: [/blockagent-csi, pre-stop-hook]
          {{- end }}
          volumeMounts:
            {{- if eq $driver "local" }}
            - name: no-token
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
            {{- end }}
            - name: agent
              mountPath: /run/blockagent
              readOnly: true
            - name: csi
              mountPath: /csi
            - name: registration
              mountPath: /registration
        {{- if eq $driver "local" }}
        {{- include "blockagent.nodeSidecars" $.Values.sidecars | nindent 8 }}
        {{- end }}
      volumes:
        - name: csi
          hostPath:
            path: /run/blockagent-csi/{{ $driver }}
            type: Directory
        {{- if eq $driver "local" }}
        - name: no-token
          emptyDir: {}
        {{- end }}
        - name: agent
          hostPath:
            path: /run/blockagent
            type: Directory
        - name: registration
          hostPath:
            path: {{ printf "%s/plugins_registry/blockagent" $.Values.kubeletDir | clean | quote }}
            type: Directory
{{- end }}
