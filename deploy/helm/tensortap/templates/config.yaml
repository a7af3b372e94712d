{{- if not .Values.configSecret }}
# A Secret, since a destination's headers can hold credentials.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tensortap.name" . }}-config
  {{- omit (include "tensortap.metadata" . | fromYaml) "name" | toYaml | nindent 2 }}
data:
  collector.toml: {{ include "tensortap.config" . | b64enc | quote }}
{{- end }}
