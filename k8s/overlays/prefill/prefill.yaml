- op: replace
  path: /spec/serveConfigV2
  value: |
    applications:
      - name: headrace-default
        import_path: headrace.deploy.application:app
        route_prefix: /
        args:
          model: Qwen/Qwen3-8B
          backend: cuda
          replicas: 2
          max_replicas: 8
          prefill_replicas: 2
          gateways: 2
          routers: 2
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas
  value: 4 # a pod for each replica of either kind
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas
  value: 4
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas
  value: 10
