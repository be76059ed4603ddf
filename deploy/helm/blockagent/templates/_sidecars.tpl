{{/* What every sidecar has, given its values. */}}
{{- define "blockagent.sidecar" -}}
image: {{ quote .image }}
{{ include "blockagent.container" . }}
volumeMounts:
  - name: csi
    mountPath: /csi
    readOnly: true
{{- end }}

{{/* The containers beside the local driver's shim. */}}
{{- define "blockagent.nodeSidecars" -}}
- name: provisioner
  {{- include "blockagent.sidecar" .provisioner | nindent 2 }}
  args:
    - --csi-address=/csi/csi.sock
    - --node-deployment
    - --strict-topology
    - --immediate-topology=false
    - --extra-create-metadata
    - --enable-capacity
    - --capacity-ownerref-level=0
    - --timeout=60s
  env:
    - name: NODE_NAME
      valueFrom:
        fieldRef:
          fieldPath: spec.nodeName
    - name: NAMESPACE
      valueFrom:
        fieldRef:
          fieldPath: metadata.namespace
    - name: POD_NAME
      valueFrom:
        fieldRef:
          fieldPath: metadata.name
- name: snapshotter
  {{- include "blockagent.sidecar" .snapshotter | nindent 2 }}
  args:
    - --csi-address=/csi/csi.sock
    - --node-deployment
  env:
    - name: NODE_NAME
      valueFrom:
        fieldRef:
          fieldPath: spec.nodeName
{{- end }}
