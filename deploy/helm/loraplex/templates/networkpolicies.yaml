{{- $grouped := gt (int .Values.hostsPerReplica) 1 }}
{{- if or $grouped .Values.networkPolicy.clients .Values.networkPolicy.metricsClients }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "loraplex.name" . }}-clients
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
spec:
  # Not the workers: they leave these ports free, so a rank might be given one.
  podSelector:
    matchLabels:
      {{- include "loraplex.serverLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ .Values.ports.grpc }}
        - port: {{ .Values.ports.http }}
      {{- with .Values.networkPolicy.clients }}
      from:
        - podSelector:
            matchLabels:
              {{- include "loraplex.releaseLabels" $ | nindent 14 }}
              app.kubernetes.io/component: load-test
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with .Values.networkPolicy.metricsClients }}
    - ports:
        - port: {{ include "loraplex.metricsPort" $ }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- if $grouped }}
---
# Ranks talk on ports that the system picks, without encryption. Only they may reach those.
# The kubelet's probes come from the pod's own node, which no policy shuts out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "loraplex.name" . }}-ranks
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
spec:
  podSelector:
    {{- include "loraplex.rankSelector" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            {{- include "loraplex.rankSelector" . | nindent 12 }}
{{- end }}
{{- with .Values.networkPolicy.collectors }}
{{- $url := required "tracing.endpoint: networkPolicy.collectors needs it" ($.Values.tracing).endpoint | urlParse }}
{{- $port := regexFind ":[0-9]+$" $url.host | trimPrefix ":" | default (eq $url.scheme "https" | ternary "443" "80") }}
---
# A pod that one egress policy selects may reach only what some policy lists.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "loraplex.name" $ }}-egress
  labels:
    {{- include "loraplex.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "loraplex.serverLabels" $ | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - ports:
        - port: {{ $port }}
      to:
        {{- toYaml . | nindent 8 }}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- if or (not $.Values.model.volume) ($.Values.flags).allow_hub_adapters }}
    - ports:
        - port: 443
    {{- end }}
    {{- if $grouped }}
    - to:
        - podSelector:
            {{- include "loraplex.rankSelector" $ | nindent 12 }}
    {{- end }}
{{- end }}
