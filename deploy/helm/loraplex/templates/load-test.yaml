{{- define "loraplex.loadTestInputs" -}}
{{- with .Values.loadTest.keySecret | default .Values.auth.apiKeysSecret }}
api-keys: {{- include "loraplex.secretSource" (list . "keys") | nindent 2 }}
{{- end }}
{{- with .Values.tls.secret }}
server-ca: {{- include "loraplex.secretSource" (list . "ca.crt") | nindent 2 }}
{{- end }}
{{- with .Values.tls.clientSecret }}
tls: {{- include "loraplex.secretSource" (list . "tls.crt" "tls.key") | nindent 2 }}
{{- end }}
{{- end }}
{{- if .Values.loadTest.enabled }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "loraplex.name" . }}-load-test
  labels:
    {{- include "loraplex.labels" . | nindent 4 }}
  annotations:
    # Not part of an install, when no pod would be ready. It stays, with its log, until the next run.
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 0
  activeDeadlineSeconds: {{ .Values.loadTest.deadlineSeconds }}
  template:
    metadata:
      labels:
        {{- include "loraplex.releaseLabels" . | nindent 8 }}
        app.kubernetes.io/component: load-test
    spec:
      {{- include "loraplex.podBasics" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: bench
          {{- include "loraplex.containerBasics" . | nindent 10 }}
          args:
            - bench
            - --grpc_address={{ include "loraplex.host" . }}:{{ .Values.ports.grpc }}
            {{- if or .Values.loadTest.keySecret .Values.auth.apiKeysSecret }}
            - --api_key_file=/mnt/api-keys/keys
            {{- end }}
            {{- if .Values.tls.secret }}
            - --tls_ca_file=/mnt/server-ca/ca.crt
            {{- end }}
            {{- if .Values.tls.clientSecret }}
            - --tls_cert_file=/mnt/tls/tls.crt
            - --tls_key_file=/mnt/tls/tls.key
            {{- end }}
            {{- range .Values.loadTest.args }}
            - {{ quote . }}
            {{- end }}
          resources:
            {{- toYaml .Values.loadTest.resources | nindent 12 }}
          {{- with include "loraplex.loadTestInputs" . | fromYaml }}
          volumeMounts:
            {{- range $name, $_ := . }}
            - {name: {{ $name }}, mountPath: /mnt/{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $name, $source := . }}
        - name: {{ $name }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
          {{- end }}
{{- end }}
