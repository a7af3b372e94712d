{{- include "tensortap.check" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tensortap.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
  selector:
    matchLabels:
      {{- include "tensortap.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "tensortap.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "tensortap.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named tensortap would otherwise add TENSORTAP_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tensortap.selector" . | nindent 14 }}
      containers:
        - name: collector
          {{- $repository := required "image.repository: build deploy/Dockerfile, push it, and name it here" .Values.image.repository }}
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - collector
            - --config=/etc/tensortap/config/collector.toml
            - --grpc=0.0.0.0:4317
            - --http=0.0.0.0:4318
            {{- if .Values.tls.secret }}
            - --tls-cert-file=/etc/tensortap/tls/tls.crt
            - --tls-key-file=/etc/tensortap/tls/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca-file=/etc/tensortap/tls/ca.crt
            {{- end }}
          env:
            - name: TENSORTAP_BACKLOG_DIR
              value: /var/lib/tensortap/backlog
            - name: TENSORTAP_REDIS_FILE
              value: /etc/tensortap/secrets/redis-url
            {{- range list "ingest" "read" "admin" }}
            - name: TENSORTAP_{{ upper . }}_TOKEN_FILE
              value: /etc/tensortap/secrets/{{ . }}-token
            {{- end }}
            - name: TENSORTAP_WEBHOOK
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.secret | quote }}
                  key: webhook
                  optional: true
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: grpc
              containerPort: 4317
            - name: http
              containerPort: 4318
          startupProbe:
            {{- include "tensortap.probe" (dict "tls" .Values.tls "path" "/healthz") | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 60
          # Liveness ignores Redis: a restart would not bring it back.
          livenessProbe:
            {{- include "tensortap.probe" (dict "tls" .Values.tls "path" "/healthz") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          readinessProbe:
            {{- include "tensortap.probe" (dict "tls" .Values.tls "path" "/readyz") | nindent 12 }}
            periodSeconds: 5
          lifecycle:
            # Goes on serving until the Service has stopped sending it connections.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/tensortap/config, readOnly: true}
            - {name: secrets, mountPath: /etc/tensortap/secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: backlog, mountPath: /var/lib/tensortap}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/tensortap/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          secret:
            secretName: {{ .Values.configSecret | default (printf "%s-config" (include "tensortap.name" .)) | quote }}
            defaultMode: 288 # 0440
        - name: secrets
          secret:
            secretName: {{ .Values.secret | quote }}
            defaultMode: 288
            # Listed, so that the pod's events name a key that is missing.
            items:
              {{- range list "redis-url" "ingest-token" "read-token" "admin-token" }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        - name: tmp
          emptyDir: {}
        - name: backlog
          {{- with .Values.backlogClaim }}
          persistentVolumeClaim:
            claimName: {{ . | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret:
            secretName: {{ . | quote }}
            defaultMode: 288
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
