{{/* The text of collector.toml. */}}
{{- define "tensortap.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- if and .Values.ingress.host (not $config.public_url) -}}
{{- $scheme := empty .Values.ingress.tlsSecret | ternary "http" "https" -}}
{{- $_ := set $config "public_url" (printf "%s://%s" $scheme .Values.ingress.host) -}}
{{- end -}}
{{- toToml $config -}}
{{- end -}}

{{/* Refuses values that would be ignored, or would fail only in the cluster. */}}
{{- define "tensortap.check" -}}
{{- range $key, $_ := .Values.config -}}
{{- if regexMatch "^(grpc|http|data_dir|backlog_dir|tls_.*|(redis|.*_token)(_file)?)$" $key -}}
{{- fail (printf "config.%s: the chart sets addresses, Redis, tokens and TLS, and its folders; see the values `secret`, `tls` and `backlogClaim`" $key) -}}
{{- end -}}
{{- end -}}
{{- if and .Values.config .Values.configSecret -}}
{{- fail "config and configSecret: give only one" -}}
{{- end -}}
{{- if and .Values.tls.mutual (not .Values.tls.secret) -}}
{{- fail "tls.mutual needs tls.secret" -}}
{{- end -}}
{{- if not .Values.tls.allowPlaintext -}}
{{- if not .Values.tls.secret -}}
{{- fail "tokens would cross the network in plain text: set tls.secret, or choose that with tls.allowPlaintext=true" -}}
{{- end -}}
{{- if and .Values.ingress.host (not .Values.ingress.tlsSecret) -}}
{{- fail "the ingress would take tokens in plain text: set ingress.tlsSecret, or choose that with tls.allowPlaintext=true" -}}
{{- end -}}
{{- end -}}
{{- if .Values.autoscaling.enabled -}}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) -}}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" -}}
{{- end -}}
{{- if not (dig "resources" "requests" "cpu" "" .Values.AsMap) -}}
{{- fail "autoscaling needs resources.requests.cpu" -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The kubelet has no client certificate, so with mutual TLS it can only connect. */}}
{{- define "tensortap.probe" -}}
{{- if .tls.mutual -}}
tcpSocket:
  port: http
{{- else -}}
httpGet:
  path: {{ .path }}
  port: http
  scheme: {{ empty .tls.secret | ternary "HTTP" "HTTPS" }}
{{- end }}
timeoutSeconds: 5
{{- end -}}
