apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace
spec:
  minAvailable: 1 # Ray's pods have no scale subresource, which a share or maxUnavailable would need
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: headrace
      ray.io/node-type: worker
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headrace
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: headrace}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}] # behind the API key
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: headrace}
    - ports: [{port: 8265}, {port: 10001}] # behind Ray's token
      from:
        - podSelector:
            matchLabels: {headrace/ray-access: "true"}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: headrace-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: headrace-redis}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}, {port: 6380}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: headrace}
        - podSelector:
            matchLabels: {ray.io/node-type: redis-cleanup}
