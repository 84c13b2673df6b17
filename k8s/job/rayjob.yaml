# Answers in.jsonl on the claim `headrace-jobs` with the served model. A retry goes on where the last try was.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: headrace-fanout
spec:
  entrypoint: >-
    headrace fanout /data/in.jsonl -o /data/out.jsonl --max-tokens 256 --url http://headrace-serve-svc:8000
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: headrace}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: ray
              image: headrace
              env:
                - name: HEADRACE_API_KEY
                  valueFrom: {secretKeyRef: {name: headrace, key: api_key}}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "1", memory: 4Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: headrace-jobs}
