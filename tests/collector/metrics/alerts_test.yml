# For `promtool test rules`. Each rule is quiet in health, and fires on its own trouble.
rule_files: [../../../deploy/prometheus/alerts.yml]
tests:
  - name: health, with the lease moving from one collector to another
    interval: 1m
    input_series:
      - {series: 'up{job="tensortap"}', values: 1x30}
      - {series: tensortap_ready, values: 1x30}
      - {series: 'tensortap_store_bytes{instance="a"}', values: 80x15 stale}
      - {series: 'tensortap_store_bytes{instance="b"}', values: _x16 80x14}
      - {series: 'tensortap_store_limit_bytes{instance="b"}', values: _x16 100x14}
      - {series: 'tensortap_event_errors_total{event="e", instance="a"}', values: 0+1x15 stale}
      - {series: 'tensortap_event_errors_total{event="e", instance="b"}', values: _x16 16+1x14}
      - {series: 'tensortap_event_duration_seconds_count{event="e"}', values: 0+100x30}
      - {series: 'tensortap_destination_items{state="backlog"}', values: 5x30}
      - {series: 'tensortap_destination_items{state="exported"}', values: 0+9x30}
      - {series: 'tensortap_destination_items{state="lost", instance="a"}', values: 3x15 stale}
      - {series: 'tensortap_destination_items{state="lost", instance="b"}', values: _x16 3x14}
      - {series: 'tensortap_store_index_errors_total{instance="a"}', values: 2x15 stale}
      - {series: 'tensortap_store_index_errors_total{instance="b"}', values: _x16 2x14}
      - {series: tensortap_worker_dropped_records, values: 7x30}
      - {series: tensortap_gpu_temperature_celsius, values: 70x30}
      - {series: 'tensortap_gpu_throttled_ratio{reason="power_cap"}', values: 1x30}
      - {series: 'tensortap_gpu_throttled_ratio{reason="thermal"}', values: 0.25x30}
      - {series: tensortap_gpu_ecc_uncorrected_errors, values: 0x30}
      - {series: tensortap_gpu_last_xid_timestamp_seconds, values: 0x30}
      - {series: 'tensortap_issue_last_seen_timestamp_seconds{kind="tensor"}', values: 0x30}
      - {series: 'tensortap_issue_last_seen_timestamp_seconds{kind="error", status="open"}', values: 0+60x30}
      - {series: 'tensortap_receive_requests_total{outcome="accepted"}', values: 0+9x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 17m, exp_samples: []}
      - {expr: ALERTS, eval_time: 25m, exp_samples: []}

  - name: trouble
    interval: 1m
    input_series:
      - {series: 'up{job="tensortap"}', values: 0x20}
      - {series: tensortap_ready, values: 0x20}
      - {series: tensortap_store_bytes, values: 89x20}
      - {series: tensortap_store_limit_bytes, values: 100x20}
      - {series: 'tensortap_event_errors_total{event="e"}', values: 0+10x20}
      - {series: 'tensortap_event_duration_seconds_count{event="e"}', values: 0+100x20}
      - {series: 'tensortap_destination_items{state="backlog"}', values: 5x20}
      - {series: 'tensortap_destination_items{state="exported"}', values: 9x20}
      - {series: 'tensortap_destination_items{state="lost"}', values: 0+1x20}
      - {series: tensortap_store_index_errors_total, values: 0+1x20}
      - {series: tensortap_worker_dropped_records, values: 0+1x20}
      - {series: tensortap_gpu_temperature_celsius, values: 90x20}
      - {series: 'tensortap_gpu_throttled_ratio{reason="hardware_thermal"}', values: 1x20}
      - {series: tensortap_replica_culprit, values: 1x20}
      - {series: 'tensortap_replica_reason{reason="slow"}', values: 1x20}
      - {series: 'tensortap_replica_reason{reason="stuck"}', values: 1x20}
      - {series: tensortap_gpu_ecc_uncorrected_errors, values: 1x20}
      - {series: tensortap_gpu_last_xid_timestamp_seconds, values: 1000x20}
      - {series: 'tensortap_issue_last_seen_timestamp_seconds{kind="tensor"}', values: 1000x20}
      - {series: 'tensortap_issue_last_seen_timestamp_seconds{kind="weights"}', values: 0x20}
      - {series: 'tensortap_issue_last_seen_timestamp_seconds{kind="crash"}', values: 1000x20}
      - {series: 'tensortap_issue_last_seen_timestamp_seconds{kind="error", status="regressed"}', values: 0x20}
      - {series: 'tensortap_receive_requests_total{outcome="full"}', values: 0+9x20}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 20}]  # all but the next

  - name: silence
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{alertname="TensortapFleetUnreported"}', value: 1}]

  - name: one culprit is drained, also while the lease moves
    interval: 1m
    input_series:
      - series: 'tensortap_replica_culprit{replica="r", reason="slow", host="h", pod="p", gpu="g", instance="a"}'
        values: 1x1 stale
      - series: 'tensortap_replica_culprit{replica="r", reason="slow", host="h", pod="p", gpu="g", instance="b"}'
        values: _x2 1x5
    alert_rule_test:
      - {alertname: TensortapDrain, eval_time: 1m, exp_alerts: []}
      - alertname: TensortapDrain
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, replica: r, reason: slow, host: h, pod: p, gpu: g}
            exp_annotations:
              summary: "Drain p on h: slow"
              description: "See `tensortap replicas r`."

  - name: a slowdown that spreads to a whole version is one alert, and drains nothing
    interval: 1m
    input_series:
      - {series: 'tensortap_replica_culprit{service="s", replica="a"}', values: 1 0x5}
      - {series: 'tensortap_replica_reason{service="s", replica="a", reason="slow"}', values: 1x6}
      - {series: 'tensortap_replica_reason{service="s", replica="b", reason="slow_version"}', values: _ 1x5}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{alertname="TensortapReplicasSlow"}', value: 1}]
