apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shim
spec:
  template:
    spec:
      serviceAccountName: blockagent-disk
      # Nothing in this pod calls Kubernetes.
      automountServiceAccountToken: false
      containers:
        - name: shim
          args:
            - --backend=disk
            - --endpoint=unix:///csi/csi.sock
            - --registration-dir=/registration
            - --kubelet-registration-path=/run/blockagent-csi/disk/csi.sock
            - --http-endpoint=:9807
          ports:
            - name: http
              containerPort: 9807
      volumes:
        - name: csi
          hostPath:
            path: /run/blockagent-csi/disk
            type: Directory
