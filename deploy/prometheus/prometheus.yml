global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # List each collector, not their load balancer. With tokens, add the read token:
  #   authorization: {credentials_file: /etc/prometheus/read-token}
  - job_name: tensortap
    static_configs:
      - targets: ["collector:4318"]

storage:
  tsdb:
    # OTLP metrics come late and out of order after an outage.
    out_of_order_time_window: 30m
