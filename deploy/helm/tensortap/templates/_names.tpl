{{- define "tensortap.name" -}}
{{- contains "tensortap" .Release.Name | ternary .Release.Name (printf "%s-tensortap" .Release.Name) -}}
{{- end -}}

{{- define "tensortap.selector" -}}
app.kubernetes.io/name: tensortap
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tensortap.metadata" -}}
name: {{ include "tensortap.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tensortap.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}
