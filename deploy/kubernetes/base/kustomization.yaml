# What the drivers share. Apply ../disk, ../ebs or ../local, not this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - shim.yaml
