# One GPU a replica, with the model and adapters on volumes, keys, TLS, metrics and autoscaling.
image:
  repository: registry.example.com/loraplex
  tag: cuda
model:
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}
  path: llama-3.1-8b-instruct
  servedName: llama-3.1-8b
adapters:
  volume:
    persistentVolumeClaim: {claimName: adapters, readOnly: true}
  manifest:
    support: {path: acme/checkpoint-900, pin: true}
flags:
  device: cuda
  adapter_cache_bytes: 16GiB
resources:
  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
auth:
  apiKeysSecret: loraplex-api-keys
  adminKeysSecret: loraplex-admin-keys
tls:
  secret: loraplex-tls
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: applications}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
serviceMonitor:
  enabled: true
dashboard:
  enabled: true
autoscaling:
  enabled: true
  minReplicas: 2
  targets:
    "vllm:num_requests_running": 64
loadTest:
  enabled: true
  args: [--workload=gpu-64, --json]
