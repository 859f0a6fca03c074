{{/* At most 40 characters, since LeaderWorkerSet adds indexes and a hash to it in a label. */}}
{{- define "loraplex.name" -}}
{{- $name := ternary .Release.Name (printf "%s-loraplex" .Release.Name) (contains "loraplex" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* Not the Service's name: the controller makes a headless Service with this one. */}}
{{- define "loraplex.groupName" -}}
{{ include "loraplex.name" . }}-group
{{- end }}

{{- define "loraplex.host" -}}
{{ include "loraplex.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* `helm upgrade --reuse-values` brings the defaults of a chart that may not have had this port. */}}
{{- define "loraplex.metricsPort" -}}
{{ .Values.ports.metrics | default 8002 }}
{{- end }}

{{- define "loraplex.releaseLabels" -}}
app.kubernetes.io/name: loraplex
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "loraplex.labels" -}}
{{ include "loraplex.releaseLabels" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* The pods that take requests: a Deployment's, or the leaders of the groups. */}}
{{- define "loraplex.serverLabels" -}}
{{ include "loraplex.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* Selects the pods that hold the model. */}}
{{- define "loraplex.rankSelector" -}}
matchLabels:
  {{- include "loraplex.releaseLabels" . | nindent 2 }}
matchExpressions:
  - key: app.kubernetes.io/component
    operator: In
    values: [server, worker]
{{- end }}
