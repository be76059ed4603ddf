apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shim
spec:
  template:
    spec:
      serviceAccountName: blockagent-local
      containers:
        - name: shim
          args:
            - --backend=local
            - --endpoint=unix:///csi/csi.sock
            - --registration-dir=/registration
            - --kubelet-registration-path=/run/blockagent-csi/local/csi.sock
            - --http-endpoint=:9809
            - --node-expand-only
          ports:
            - name: http
              containerPort: 9809
          volumeMounts:
            # Only the sidecars call Kubernetes, and a container with a mount here gets no token.
            - name: no-token
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
        - name: provisioner
          image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
          args:
            - --csi-address=/csi/csi.sock
            - --node-deployment
            - --strict-topology
            - --immediate-topology=false
            - --extra-create-metadata
            - --enable-capacity
            # The pod owns its node's capacity objects, so they go when the node does.
            - --capacity-ownerref-level=0
            # A restore or a clone may have to copy the volume.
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
          resources:
            requests:
              cpu: 10m
              memory: 48Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: csi
              mountPath: /csi
              readOnly: true
        - name: snapshotter
          image: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
          args:
            - --csi-address=/csi/csi.sock
            - --node-deployment
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: csi
              mountPath: /csi
              readOnly: true
      volumes:
        - name: csi
          hostPath:
            path: /run/blockagent-csi/local
            type: Directory
        - name: no-token
          emptyDir: {}
