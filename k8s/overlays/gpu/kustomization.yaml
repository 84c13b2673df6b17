apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/shared-models
images:
  - name: headrace
    newName: registry.example/headrace
    newTag: cuda
patches:
  - target: {kind: RayService}
    path: gpu.yaml
