# Inference pods with a relay beside each. Needs Kubernetes 1.29 or later, for native sidecars.
# Change the two images and the worker's command. The upstream is the chart's release `tensortap`
# in the namespace `tensortap`, and the Secret must be in this Deployment's namespace:
#   kubectl -n inference create secret generic tensortap --from-file=ingest-token --from-file=ca.crt=ca.pem
#   kubectl -n inference apply -f deploy/kubernetes/gpu-worker.yaml
#
# - For vLLM or SGLang, set TENSORTAP_VLLM=1 or TENSORTAP_SGLANG=1 instead of using `tensortap run`.
# - For collectors in plain text, use grpc://, and remove ca.crt and TENSORTAP_UPSTREAM_CA_FILE.
# - A relay that cannot start, as with a missing Secret or image, keeps the worker from starting.
#   While one restarts, the pod is unready.
# - The relay listens on loopback, so Prometheus cannot scrape it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 3 # the fewest among which a corrupt replica can be told from the others
  selector:
    matchLabels:
      app.kubernetes.io/name: llm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llm
        tensortap-sender: "true" # the chart's network policy lets these in
      annotations:
        kubectl.kubernetes.io/default-container: worker
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The worker stops first, and the relay then needs up to 20 s of what is left.
      terminationGracePeriodSeconds: 60
      securityContext:
        # Any user will do, but both containers need the same one: the spool's files are private.
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule

      initContainers:
        - name: relay
          image: registry.example.com/tensortap:VERSION
          restartPolicy: Always # a sidecar: it starts before the worker, and stops after it
          args:
            - relay
            - --upstream=grpcs://tensortap.tensortap.svc:4317
            - --grpc=127.0.0.1:4317
            - --http=127.0.0.1:4318
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: TENSORTAP_RELAY_NAME
              value: $(POD_NAMESPACE)/$(POD_NAME)
            - name: TENSORTAP_SPOOL_DIR
              value: /var/spool/tensortap
            - name: TENSORTAP_UPSTREAM_TOKEN_FILE
              value: /etc/tensortap/secrets/ingest-token
            - name: TENSORTAP_UPSTREAM_CA_FILE
              value: /etc/tensortap/secrets/ca.crt
          # The kubelet's own HTTP probes cannot reach loopback. There is no readiness probe,
          # since it would take the worker out of service.
          startupProbe:
            exec: &alive
              command: [curl, -fsS, --noproxy, "*", "http://127.0.0.1:4318/healthz"]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec: *alive
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spool, mountPath: /var/spool/tensortap}
            - {name: token, mountPath: /etc/tensortap/secrets, readOnly: true}

      containers:
        - name: worker
          image: registry.example.com/llm:VERSION # yours, with tensortap[gpu] installed
          command: [tensortap, run, --watch, --, python, serve.py]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: OTEL_SERVICE_NAME
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['app.kubernetes.io/name']"}}
            # host.name is the node, so that an issue blames a machine and not a pod twice.
            # service.instance.id is left out: each process of the pod needs its own.
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: >-
                host.name=$(NODE_NAME),
                k8s.node.name=$(NODE_NAME),
                k8s.namespace.name=$(POD_NAMESPACE),
                k8s.pod.name=$(POD_NAME),
                k8s.pod.uid=$(POD_UID)
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://127.0.0.1:4317
            - name: TENSORTAP_SPOOL_DIR
              value: /var/spool/tensortap
            # Triton and torch need a home and a user name, which the image may lack for this user.
            - name: HOME
              value: /home/worker
            - name: USER
              value: worker
          resources:
            limits:
              nvidia.com/gpu: "1"
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spool, mountPath: /var/spool/tensortap}
            - {name: home, mountPath: /home/worker}

      volumes:
        # No sizeLimit, which would evict the pod. The spool bounds itself: allow 256 MB for each
        # worker process, and 512 MB for the relay. What is still undelivered is lost with the pod.
        - name: spool
          emptyDir: {}
        - name: home
          emptyDir: {}
        - name: token
          secret:
            secretName: tensortap
            defaultMode: 288 # 0440
            items:
              - {key: ingest-token, path: ingest-token}
              - {key: ca.crt, path: ca.crt}
