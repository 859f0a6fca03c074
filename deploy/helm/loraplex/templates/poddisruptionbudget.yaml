{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "loraplex.name" . }}
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  # Workers count too, since evicting one takes its whole group down.
  selector:
    {{- include "loraplex.rankSelector" . | nindent 4 }}
{{- end }}
