# The whole system on one machine: docker compose -f deploy/compose/compose.yaml up --build
# The console is then on port 4318, and Grafana on port 3000.
# Nothing here asks for a password, so every port is published on loopback only.
#
# Three distilgpt2 workers serve a request every two seconds. After 30 requests one gets a flipped
# bit, one a NaN and one a bad tokenizer.
#   up --build grafana          leaves out the workers, so that you can send from your own
#   DEMO_MODEL=random           downloads no model
#   DEMO_HEALTHY_REQUESTS=-1    keeps the workers healthy
#   down --volumes              deletes the data
name: tensortap

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-worker: &worker
  <<: *service
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
    target: demo
  init: true
  entrypoint: [bash, /etc/tensortap/demo-worker.sh]
  volumes:
    - ./demo-worker.sh:/etc/tensortap/demo-worker.sh:ro
    - demo:/var/lib/tensortap # the downloaded model and the spool
  depends_on:
    collector:
      condition: service_healthy

x-worker-environment: &worker-environment
  DEMO_MODEL: ${DEMO_MODEL:-distilbert/distilgpt2}
  DEMO_HEALTHY_REQUESTS: ${DEMO_HEALTHY_REQUESTS:-30}
  OTEL_SERVICE_NAME: llm
  OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4317
  TENSORTAP_SPOOL_DIR: /var/lib/tensortap/spool

services:
  redis:
    <<: *service
    image: redis:7.4-alpine
    user: redis
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory
      - 1gb
      - --maxmemory-policy
      - noeviction
    volumes:
      - redis:/data
    healthcheck:
      # redis-cli exits with 0 on an error reply, as while Redis loads its file.
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30

  collector:
    <<: *service
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      target: collector
    command: [collector, --config=/etc/tensortap/collector.toml]
    read_only: true
    tmpfs: [/tmp]
    volumes:
      - ./collector.toml:/etc/tensortap/collector.toml:ro
      - backlog:/var/lib/tensortap
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    healthcheck:
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:4318/readyz"]
      interval: 5s
      timeout: 5s
      retries: 12
    stop_grace_period: 30s
    depends_on:
      redis:
        condition: service_healthy

  jaeger:
    <<: *service
    # It holds up to 100,000 traces in memory, so stop the workers when you are not looking.
    # Later versions lack the routes that Grafana's data source calls.
    image: jaegertracing/jaeger:2.20.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports:
      - 127.0.0.1:16686:16686

  loki:
    <<: *service
    image: grafana/loki:3.7.6
    command: [-config.file=/etc/loki/tensortap.yaml]
    volumes:
      - ./loki.yaml:/etc/loki/tensortap.yaml:ro
      - loki:/loki

  prometheus:
    <<: *service
    image: prom/prometheus:v3.14.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    <<: *service
    image: grafana/grafana:13.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor # the least that may open Explore
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      # The data sources are plugins, which each start would replace with their latest versions.
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [collector, jaeger, loki, prometheus]

  worker-1:
    <<: *worker
    hostname: worker-1
    command: [bit]
    environment:
      <<: *worker-environment
      OTEL_RESOURCE_ATTRIBUTES: service.instance.id=worker-1

  worker-2:
    <<: *worker
    hostname: worker-2
    command: [weight]
    environment:
      <<: *worker-environment
      OTEL_RESOURCE_ATTRIBUTES: service.instance.id=worker-2

  worker-3:
    <<: *worker
    hostname: worker-3
    command: [tokenizer]
    environment:
      <<: *worker-environment
      OTEL_RESOURCE_ATTRIBUTES: service.instance.id=worker-3

volumes:
  backlog:
  demo:
  grafana:
  loki:
  prometheus:
  redis:
