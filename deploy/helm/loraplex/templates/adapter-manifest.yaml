# Mounted even when empty, so that the first entry restarts no pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "loraplex.name" . }}-adapters
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
data:
  adapters.json: |
    {{- dict "version" 1 "adapters" (.Values.adapters.manifest | default dict) | toPrettyJson | nindent 4 }}
