global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # List each collector, not their load balancer. The alert rules expect this job's name.
  # With tokens and TLS, add:
  #   authorization: {credentials_file: /etc/prometheus/read-token}
  #   scheme: https
  #   tls_config: {ca_file: /etc/prometheus/ca.pem}
  # If the scrape adds a `service` label of its own, set honor_labels.
  - job_name: tensortap
    static_configs:
      - targets: ["collector:4318"]

storage:
  tsdb:
    # OTLP metrics come late and out of order after an outage.
    out_of_order_time_window: 30m
