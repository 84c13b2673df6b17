apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rayjob.yaml
images:
  - name: headrace
    newName: registry.example/headrace
    newTag: cpu
