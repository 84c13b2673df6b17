apiVersion: ray.io/v1
kind: RayService
metadata:
  name: headrace
spec:
  rayClusterDeletionDelaySeconds: 300 # for an upgrade's old cluster to finish its replies
  serveConfigV2: |
    applications:
      - name: headrace-default
        import_path: headrace.deploy.application:app
        route_prefix: /
        args:
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          replicas: 2
          max_replicas: 8
          threads: 4
          gateways: 2
          routers: 2
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token, secretName: headrace}
    gcsFaultToleranceOptions:
      redisAddress: headrace-redis:6380
      redisPassword:
        valueFrom: {secretKeyRef: {name: headrace, key: auth_token}}
    headGroupSpec:
      labels: {headrace/role: head} # keeps the router and the gateways off it
      rayStartParams:
        num-cpus: "0" # and the replicas
      template:
        metadata:
          labels: &labels
            app.kubernetes.io/part-of: headrace # KubeRay's own services select by app.kubernetes.io/name
        spec:
          terminationGracePeriodSeconds: 60
          securityContext: &pod
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            # KubeRay adds the probes: of the raylet and the GCS, and on workers of Serve's proxy.
            - name: ray
              image: headrace
              env: &environment
                - name: HEADRACE_API_KEY
                  valueFrom: {secretKeyRef: {name: headrace, key: api_key}}
                - name: HEADRACE_API_KEYS
                  valueFrom: {secretKeyRef: {name: headrace, key: api_keys, optional: true}}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: headrace, key: hf_token, optional: true}}
                - name: STREAMS_PASSWORD
                  valueFrom: {secretKeyRef: {name: headrace, key: redis_password}}
                - name: HEADRACE_REDIS_URL
                  value: redis://:$(STREAMS_PASSWORD)@headrace-redis:6379
                - name: HEADRACE_REQUEST_LOG # what `kubectl logs` shows
                  value: /proc/1/fd/1
                - name: RAY_SERVE_ENABLE_HA_PROXY
                  value: "1"
                - name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S # open replies outlive a reload by this long
                  value: "600"
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: client, containerPort: 10001}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              securityContext: &container
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams:
          num-cpus: "4" # one core is left for the gateway and the router
        template:
          metadata:
            labels: *labels
          spec:
            terminationGracePeriodSeconds: 150
            securityContext: *pod
            containers:
              - name: ray
                image: headrace
                env: *environment
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: "5", memory: 12Gi}
                  limits: {cpu: "5", memory: 12Gi}
                securityContext: *container
                lifecycle:
                  preStop:
                    exec: {command: [python, -m, headrace.deploy.draining, "120"]}
                volumeMounts:
                  - {name: models, mountPath: /models}
            volumes:
              - name: models # components/shared-models replaces it
                emptyDir: {sizeLimit: 100Gi}
