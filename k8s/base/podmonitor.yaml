# Any pod answers for the whole cluster, so only the head is asked.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: headrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: headrace
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: headrace, key: api_key}
