# One GPU a replica, with volumes, tenants, uploads, TLS, metrics, traces and autoscaling.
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
uploads:
  volume:
    persistentVolumeClaim: {claimName: uploads}
flags:
  device: cuda
  adapter_cache_bytes: 16GiB
resources:
  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
auth:
  apiKeysSecret: loraplex-api-keys
  adminKeysSecret: loraplex-admin-keys
  tenantsSecret: loraplex-tenants
tls:
  secret: loraplex-tls
tracing:
  endpoint: http://collector.monitoring.svc:4318
networkPolicy:
  clients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: applications}
  metricsClients:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}
  collectors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
serviceMonitor:
  enabled: true
  useMetricsPort: true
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
