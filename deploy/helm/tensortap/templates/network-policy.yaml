{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tensortap.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tensortap.selector" . | nindent 6 }}
  policyTypes:
    - Ingress
    {{- if $policy.egress }}
    - Egress
    {{- end }}
  {{- /* A rule with an empty `from` would let everyone in. */}}
  {{- if or $policy.senders $policy.readers }}
  ingress:
    {{- with $policy.senders }}
    - ports: [{port: 4317}, {port: 4318}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with $policy.readers }}
    - ports: [{port: 4318}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- end }}
  {{- with $policy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
