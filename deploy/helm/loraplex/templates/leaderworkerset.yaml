{{- if gt (int .Values.hostsPerReplica) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "loraplex.groupName" . }}
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # The leader is not ready until its workers have joined.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ .Values.hostsPerReplica }}
    # A group that loses a rank is never repaired in place.
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "loraplex.pod" (dict "root" . "component" "server") | nindent 6 }}
    workerTemplate:
      {{- include "loraplex.pod" (dict "root" . "component" "worker") | nindent 6 }}
{{- end }}
