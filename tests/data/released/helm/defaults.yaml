image:
  repository: loraplex
  tag: cpu
  pullPolicy: IfNotPresent
  pullSecrets: []
fullnameOverride: ""
replicas: 1
hostsPerReplica: 1
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  volume: {}
  path: ""
  servedName: ""
adapters:
  volume: {}
  path: ""
  manifest: {}
hub:
  tokenSecret: ""
  cacheVolume: {}
flags:
  log_format: json
listenHost: 0.0.0.0
ports:
  grpc: 50051
  http: 8000
  probe: 8001
auth:
  apiKeysSecret: ""
  adminKeysSecret: ""
tls:
  secret: ""
  serverName: ""
  clientSecret: ""
shutdown:
  delaySeconds: 10
  graceSeconds: 60
probes:
  startup: {periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
  readiness: {periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 3}
  liveness: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 3}
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0
progressDeadlineSeconds: 1800
resources:
  limits:
    cpu: 2
    memory: 8Gi
service:
  type: ClusterIP
  annotations: {}
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  targets:
    "vllm:num_requests_waiting": 4
    "vllm:num_requests_running": 16
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
networkPolicy:
  clients: []
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
inferencePool:
  enabled: false
  endpointPicker:
    name: ""
    port: 9002
    failureMode: FailOpen
loadTest:
  enabled: false
  args: [--workload=cpu-16, --num_adapters=0, --json]
  deadlineSeconds: 1800
  resources:
    limits:
      cpu: 1
      memory: 512Mi
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
env: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
serviceAccountName: ""
priorityClassName: ""
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
