apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
patches:
  - target: {kind: RayService}
    path: tensor-parallel.yaml
