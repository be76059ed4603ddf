apiVersion: v1
kind: ServiceAccount
metadata:
  name: shim
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shim
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: shim
  updateStrategy:
    # No surge: two shims cannot share a socket. Mounted volumes do not need one.
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/component: shim
    spec:
      serviceAccountName: shim
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      securityContext:
        runAsNonRoot: true
        # The agent's config allows this uid, and the package gives it the socket folders.
        runAsUser: 19788
        runAsGroup: 19788
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: shim
          image: blockagent-csi:0.1.0
          env:
            - name: CSI_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # /healthz also fails while the agent is down, which restarting the shim would not mend.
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
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
            limits:
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: agent
              mountPath: /run/blockagent
              readOnly: true
            - name: csi
              mountPath: /csi
            - name: registration
              mountPath: /registration
      # The package makes these folders. With DirectoryOrCreate, kubelet would make them root's.
      volumes:
        - name: agent
          hostPath:
            path: /run/blockagent
            type: Directory
        - name: registration
          hostPath:
            path: /var/lib/kubelet/plugins_registry/blockagent
            type: Directory
