{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "loraplex.name" . }}
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    {{- if gt (int .Values.hostsPerReplica) 1 }}
    # Its scale subresource selects only the leaders, which hold the queues.
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "loraplex.groupName" . }}
    {{- else }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "loraplex.name" . }}
    {{- end }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    {{- range $name, $average := .Values.autoscaling.targets }}
    {{- if $average }}
    - type: Pods
      pods:
        metric:
          name: {{ quote $name }}
        target:
          type: AverageValue
          averageValue: {{ quote $average }}
    {{- end }}
    {{- end }}
  {{- with .Values.autoscaling.behavior }}
  behavior:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
