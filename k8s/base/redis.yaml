# One Redis for the streams, and one for Ray's own state, so that the cluster outlives its head.
# They are apart because a full Redis would kill Ray, and because Ray keeps the settings there as a pickle.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headrace-redis
spec:
  serviceName: headrace-redis
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: headrace-redis
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - &redis
          name: streams
          image: redis:7.2
          command: [sh, -c]
          args:
            - |
              mkdir -p /data/$PORT
              exec redis-server - <<END
              port $PORT
              requirepass "$REDISCLI_AUTH"
              dir /data/$PORT
              appendonly yes
              save ""
              maxmemory 1gb
              maxmemory-policy noeviction
              END
          env:
            - {name: PORT, value: "6379"}
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: headrace, key: redis_password}}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli -p $PORT ping | grep -q PONG"]}
            periodSeconds: 2
          livenessProbe: # also passes while it loads its data
            exec: {command: [sh, -c, "redis-cli -p $PORT ping 2>&1 | grep -q -e PONG -e LOADING"]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
        - <<: *redis
          name: ray
          env:
            - {name: PORT, value: "6380"}
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: headrace, key: auth_token}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 8Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace-redis
spec:
  selector:
    app.kubernetes.io/name: headrace-redis
  ports:
    - {name: streams, port: 6379}
    - {name: ray, port: 6380}
