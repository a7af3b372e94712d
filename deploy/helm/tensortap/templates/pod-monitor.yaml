{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- merge (include "tensortap.metadata" . | fromYaml) (dict "labels" .Values.podMonitor.labels) | toYaml | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "tensortap.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      # The series' own labels, such as `service`, are about workers and not about this pod.
      honorLabels: true
      interval: {{ .Values.podMonitor.interval }}
      scheme: {{ empty .Values.tls.secret | ternary "http" "https" }}
      authorization:
        credentials:
          name: {{ .Values.secret | quote }}
          key: read-token
      {{- with .Values.podMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
