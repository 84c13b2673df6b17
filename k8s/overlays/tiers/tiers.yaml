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
          gateways: 2
          routers: 2
          kv_offloading_size: 128
          kv_offloading_dir: /blocks
          kv_offloading_dir_size: 480
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value: # the host tier's 128 GiB are pinned, so they count from the start
    requests: {cpu: "5", memory: 160Gi, nvidia.com/gpu: 1}
    limits: {cpu: "5", memory: 160Gi, nvidia.com/gpu: 1}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams/object-store-memory
  value: "4294967296" # by default Ray would set 30% of the pod's memory aside
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
  value: {name: blocks, mountPath: /blocks}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
  value:
    name: blocks # it outlives a replica's restart. To outlive the pod too, use a hostPath or a claim
    emptyDir: {sizeLimit: 500Gi}
