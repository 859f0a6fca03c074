# Two replicas of two hosts each, behind a router that knows which adapters each replica runs.
image:
  repository: registry.example.com/loraplex
  tag: cpu
replicas: 2
hostsPerReplica: 2
auth:
  rankSecret: loraplex-ranks
model:
  id: Qwen/Qwen3-30B-A3B
hub:
  cacheVolume:
    persistentVolumeClaim: {claimName: hub-cache}
adapters:
  volume:
    persistentVolumeClaim: {claimName: adapters, readOnly: true}
flags:
  tensor_parallel: 2
  expert_parallel: true
resources:
  limits: {cpu: 32, memory: 64Gi}
inferencePool:
  enabled: true
  endpointPicker:
    name: loraplex-picker
