{{- if eq (int .Values.hostsPerReplica) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "loraplex.name" . }}
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ .Values.progressDeadlineSeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels:
      {{- include "loraplex.serverLabels" . | nindent 6 }}
  template:
    {{- include "loraplex.pod" (dict "root" . "component" "server") | nindent 4 }}
{{- end }}
