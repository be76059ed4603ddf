apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: shim
spec:
  template:
    spec:
      serviceAccountName: blockagent-ebs
      # Label a node only once ebs-csi-node has left it: both would register the same driver.
      nodeSelector:
        blockagent.io/ebs: "true"
      containers:
        - name: shim
          args:
            - --backend=ebs
            - --endpoint=unix:///csi/csi.sock
            - --registration-dir=/registration
            - --kubelet-registration-path=/run/blockagent-csi/ebs/csi.sock
            - --http-endpoint=:9808
          ports:
            - name: http
              containerPort: 9808
          lifecycle:
            preStop:
              exec:
                command: [/blockagent-csi, pre-stop-hook]
      volumes:
        - name: csi
          hostPath:
            path: /run/blockagent-csi/ebs
            type: Directory
