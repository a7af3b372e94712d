# To install, run this in the repository's root. The certificate must name tensortap.tensortap.svc.
#   docker build -f deploy/Dockerfile -t REGISTRY/tensortap:0.1.0 .
#   docker push REGISTRY/tensortap:0.1.0
#   umask 077; secrets=$(mktemp -d)
#   for name in ingest read admin; do openssl rand -hex 32 > "$secrets/$name-token"; done
#   $EDITOR "$secrets/redis-url"    # docs/deploying.md has its forms
#   kubectl create namespace tensortap
#   kubectl -n tensortap create secret generic tensortap --from-file="$secrets"
#   kubectl -n tensortap create secret tls tensortap-tls --cert=server.pem --key=server.key
#   helm install tensortap deploy/helm/tensortap -n tensortap \
#       --set image.repository=REGISTRY/tensortap --set tls.secret=tensortap-tls
#
# The chart brings no Redis, alert rules or dashboards.
# For the Prometheus Operator, deploy/prometheus/alerts.yml is the spec of a PrometheusRule. The
# dashboards' panel of error logs needs a Loki data source with the uid `loki`.
#
# While Redis is away or full, the pods are unready and are not restarted. Relays and workers then
# use their spools, and `kubectl port-forward` still reaches the console.

image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret of yours with the keys redis-url, ingest-token, read-token and admin-token, and
# optionally webhook. Restart the collectors after changing it.
secret: tensortap

# The collector's settings, as in its TOML file. The chart sets the addresses, Redis, tokens and TLS.
# A change restarts the pods.
config: {}
#  retention_bytes: 4GiB
#  jaeger_url: https://jaeger.example.com
#  export:
#    - {name: jaeger, endpoint: "grpc://jaeger.observability.svc:4317", signals: [traces]}

# Instead of config: a Secret of yours with the key collector.toml, to keep export headers out of values.
configSecret: ""

# A ReadWriteMany claim of yours, for the backlog of a destination that is down. Without one, it is
# in an emptyDir, and is lost with its pod. All pods mount the claim, which must support file locks.
backlogClaim: ""

tls:
  # A kubernetes.io/tls Secret, for both ports. A renewed certificate needs no restart.
  # It must name the Service, such as tensortap.tensortap.svc.
  secret: ""
  # Also require a client certificate from an authority in that Secret's ca.crt. The kubelet has
  # none, so its probes then only check the port: pods stay ready, and tell senders to retry.
  mutual: false
  # Without a secret, or with an ingress that has no tlsSecret, tokens cross the network in plain
  # text. The chart installs that only if this is true, as where a service mesh encrypts.
  allowPlaintext: false

replicas: 2 # unless autoscaling is enabled
# Of the collectors only. Redis has to keep up with them.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 70
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# A collector uses one core at most, so it needs no CPU limit.
resources:
  requests:
    cpu: "1"
    memory: 512Mi
  limits:
    memory: 1Gi

service:
  type: ClusterIP
  annotations: {}

# For the console and the API. Add the controller's pods to networkPolicy.readers.
# It also sets public_url. With tls.secret, annotate it for an HTTPS back end.
ingress:
  host: "" # none without a host
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  # Who may reach both ports.
  senders:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          tensortap-sender: "true"
  # Who may reach the HTTP port, such as Prometheus. By default, this namespace's pods.
  readers:
    - podSelector: {}
  # With rules here, the collectors reach only these and DNS: list Redis, destinations and webhooks.
  egress: []

# Has the Prometheus Operator scrape each pod with the read token, as the job `tensortap`.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
  tlsConfig: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile:
    type: RuntimeDefault
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
extraEnv: []
# For the certificates of Redis or of destinations.
extraVolumes: []
extraVolumeMounts: []
