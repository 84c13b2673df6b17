# Holds the streams, and Ray's own state so that the cluster outlives its head.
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
        - name: redis
          image: redis:7.2
          command: [sh, -c]
          args:
            - |
              exec redis-server - <<END
              requirepass "$REDISCLI_AUTH"
              dir /data
              appendonly yes
              save ""
              maxmemory 1gb
              maxmemory-policy noeviction
              END
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: headrace, key: redis_password}}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -q PONG"]}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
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
    - {name: redis, port: 6379}
