{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "loraplex.name" . }}-dashboard
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  loraplex.json: |
    {{- .Files.Get "dashboards/loraplex.json" | nindent 4 }}
{{- end }}
