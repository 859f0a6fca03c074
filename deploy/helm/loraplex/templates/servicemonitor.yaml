{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "loraplex.name" . }}
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # Only one of the two Services has these, so each pod is scraped once.
  selector:
    matchLabels:
      {{- include "loraplex.serverLabels" . | nindent 6 }}
  endpoints:
    {{- if .Values.serviceMonitor.useMetricsPort }}
    {{- if not .Values.networkPolicy.metricsClients }}
    {{- fail "networkPolicy.metricsClients: list Prometheus there for serviceMonitor.useMetricsPort" }}
    {{- end }}
    # A port of the pods that no Service offers.
    - targetPort: metrics
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
    {{- else }}
    {{- if and .Values.auth.tenantsSecret (not .Values.serviceMonitor.keySecret) }}
    {{- fail "serviceMonitor: with tenants a scrape needs useMetricsPort or keySecret" }}
    {{- end }}
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with .Values.serviceMonitor.keySecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: key}
      {{- end }}
      {{- with .Values.tls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ $.Values.tls.serverName | default (include "loraplex.host" $) | quote }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        {{- with $.Values.tls.clientSecret }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
    {{- end }}
{{- end }}
