{{- if .Values.inferencePool.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "loraplex.name" . }}
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "loraplex.serverLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ .Values.ports.http }}
  {{- with .Values.inferencePool.endpointPicker }}
  endpointPickerRef:
    name: {{ quote .name }}
    port:
      number: {{ .port }}
    failureMode: {{ .failureMode }}
  {{- end }}
{{- end }}
