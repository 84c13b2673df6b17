# One model cache for all the workers, so that a new pod downloads nothing.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
        value:
          name: models
          persistentVolumeClaim: {claimName: headrace-models}
      - op: add # or each pod would first change the owner of every file
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/securityContext/fsGroupChangePolicy
        value: OnRootMismatch
