apiVersion: v1
kind: Service
metadata:
  {{- include "tensortap.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "tensortap.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: 4317
      targetPort: grpc
      appProtocol: {{ empty .Values.tls.secret | ternary "grpc" "tls" }}
    - name: http
      port: 4318
      targetPort: http
      appProtocol: {{ empty .Values.tls.secret | ternary "http" "https" }}
