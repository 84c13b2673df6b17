- op: replace
  path: /spec/serveConfigV2
  value: |
    applications:
      - name: headrace-default
        import_path: headrace.deploy.application:app
        route_prefix: /
        args:
          model: Qwen/Qwen3-32B
          backend: cuda
          tensor_parallel: 2
          replicas: 2
          max_replicas: 8
          gateways: 2
          routers: 2
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value: # a replica's ranks share a pod. KubeRay gives it a /dev/shm in memory, which NCCL needs
    requests: {cpu: "9", memory: 96Gi, nvidia.com/gpu: 2}
    limits: {cpu: "9", memory: 96Gi, nvidia.com/gpu: 2}
