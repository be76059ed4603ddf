apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kube-system
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: blockagent
      app.kubernetes.io/instance: blockagent-local
resources:
  - ../base
  - controller.yaml
  - driver.yaml
  - rbac.yaml
  - resizer.yaml
  - storage-class.yaml
patches:
  - path: shim.yaml
  - target:
      name: shim
    patch: |
      - {op: replace, path: /metadata/name, value: blockagent-local}
