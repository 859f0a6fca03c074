{{- define "loraplex.serviceTargets" -}}
selector:
  {{- include "loraplex.serverLabels" . | nindent 2 }}
ports:
  - name: grpc
    port: {{ .Values.ports.grpc }}
    targetPort: grpc
    appProtocol: {{ empty .Values.tls.secret | ternary "kubernetes.io/h2c" "https" }}
  - name: http
    port: {{ .Values.ports.http }}
    targetPort: http
    appProtocol: {{ empty .Values.tls.secret | ternary "http" "https" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "loraplex.name" . }}
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- include "loraplex.serviceTargets" . | nindent 2 }}
---
# A gRPC client keeps one connection to an address. This name gives it one for each replica.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "loraplex.name" . }}-replicas
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
spec:
  clusterIP: None
  {{- include "loraplex.serviceTargets" . | nindent 2 }}
