# The comment beside an alert's name is its entry in docs/reference/metrics.md.
# The fleet's series move between collectors with a lease, so each rule on them drops `instance`,
# and an alert lives through the move.
groups:
  # On times and not on counters, whose first increase Prometheus cannot see.
  - name: tensortap-issues
    rules:
      - alert: TensortapTensorAnomaly  # A tensor issue occurred in the last 10 minutes.
        expr: >-
          time() - max by (service, kind, issue, title, url)
          (tensortap_issue_last_seen_timestamp_seconds{kind="tensor"}) < 600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.title }}"
          description: "A layer gave NaN, Inf or runaway values. See `tensortap issues`, id {{ $labels.issue }}."
          url: "{{ $labels.url }}"
      # With no time limit, since a replica that stays wrong is reported only once.
      - alert: TensortapReplicaDiffers  # An issue about a replica's weights, canary, answers or layers is open.
        expr: >-
          max by (service, kind, issue, title, url)
          (tensortap_issue_last_seen_timestamp_seconds{kind=~"weights|canary|output|divergence"})
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.title }}"
          description: "A replica gives wrong results. See `tensortap issues`, id {{ $labels.issue }}."
          url: "{{ $labels.url }}"
      - alert: TensortapWorkerFailed  # A worker crashed, stuck or vanished in the last 10 minutes.
        expr: >-
          time() - max by (service, kind, issue, title, url)
          (tensortap_issue_last_seen_timestamp_seconds{kind=~"crash|stuck|vanished"}) < 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.title }}"
          description: "A worker stopped working. See `tensortap issues`, id {{ $labels.issue }}."
          url: "{{ $labels.url }}"
      - alert: TensortapIssueRegressed  # A resolved error came back in the last hour.
        expr: >-
          time() - max by (service, kind, issue, title, url)
          (tensortap_issue_last_seen_timestamp_seconds{kind="error", status="regressed"}) < 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $labels.title }}"
          description: "A resolved error is back. See `tensortap issues`, id {{ $labels.issue }}."
          url: "{{ $labels.url }}"

  - name: tensortap-replicas
    rules:
      # The only one to drain by. The wait lets trouble that spreads show as shared first.
      - alert: TensortapDrain  # A culprit is marked to drain.
        expr: >-
          max by (service, replica, reason, host, pod, gpu, gpu_index)
          (tensortap_replica_culprit) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Drain {{ or $labels.pod $labels.replica }} on {{ $labels.host }}: {{ $labels.reason }}"
          description: "See `tensortap replicas {{ $labels.replica }}`."
      - alert: TensortapReplicasSlow  # A service has a slow replica.
        expr: >-
          count by (service)
          (max by (service, replica) (tensortap_replica_reason{reason=~"slow|slow_version"}))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Slow replicas of {{ $labels.service }}: {{ $value }}"
          description: "`tensortap issues --kind slow` says why."
      - alert: TensortapReplicasHung  # A service has a hung replica.
        expr: >-
          count by (service) (max by (service, replica) (tensortap_replica_reason{reason="stuck"}))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Hung replicas of {{ $labels.service }}: {{ $value }}"
          description: "`tensortap issues --kind stuck` has the rank and its stack."

  - name: tensortap-fleet
    rules:
      - alert: TensortapHighErrorRatio  # Over 5% of an event fail.
        expr: >-
          sum by (service, model, event) (rate(tensortap_event_errors_total[5m]))
          / sum by (service, model, event) (rate(tensortap_event_duration_seconds_count[5m]))
          > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }}: {{ $value | humanizePercentage }} of {{ $labels.event }} fail"
          description: "See `tensortap issues`."
      - alert: TensortapGpuXid  # A GPU had an Xid in the last 10 minutes.
        expr: >-
          time() - max by (host, gpu, xid) (tensortap_gpu_last_xid_timestamp_seconds) < 600
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} reported Xid {{ $labels.xid }}"
          description: "The host's kernel log has the driver's message."
      - alert: TensortapGpuUncorrectedEcc  # A GPU has an uncorrected ECC error.
        expr: >-
          max by (host, gpu) (tensortap_gpu_ecc_uncorrected_errors) > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} has uncorrected ECC errors"
          description: "Its results may be wrong. Drain it."
      - alert: TensortapGpuHot  # A GPU is over 85 °C.
        expr: >-
          max by (host, gpu) (tensortap_gpu_temperature_celsius) > 85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} is at {{ $value }} °C"
          description: "Check its cooling."
      # Not the power cap, at which every busy GPU sits.
      - alert: TensortapGpuThrottled  # A GPU is throttled for heat or by its hardware.
        expr: >-
          max by (host, gpu)
          (tensortap_gpu_throttled_ratio{reason=~"thermal|hardware_.*|power_brake"}) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} is throttled"
          description: "Check its cooling and its power supply."
      - alert: TensortapWorkersDropping  # Workers lost records.
        expr: >-
          sum by (service) (tensortap_worker_dropped_records)
          > sum by (service) (tensortap_worker_dropped_records offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.service }} are losing telemetry"
          description: "`tensortap workers` shows which."

  - name: tensortap-pipeline
    rules:
      - alert: TensortapCollectorDown  # A collector of the job `tensortap` cannot be scraped.
        expr: >-
          up{job="tensortap"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Collector {{ $labels.instance }} cannot be scraped"
          description: "It is down, or the scrape lacks the read token."
      - alert: TensortapCollectorNotReady  # A collector cannot keep batches.
        expr: >-
          min by (job, instance) (tensortap_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Collector {{ $labels.instance }} cannot keep batches"
          description: "Its /readyz says why."
      - alert: TensortapFleetUnreported  # No collector reports the fleet's metrics.
        expr: >-
          absent(tensortap_store_bytes)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No collector reports the fleet's metrics"
          description: "The alerts on issues, workers and GPUs cannot fire. Check the collectors and Redis."
      - alert: TensortapPushingBack  # Senders are told to retry.
        expr: >-
          sum by (outcome) (rate(
          tensortap_receive_requests_total{outcome=~"overloaded|rate_limited|full|unavailable"}[5m]
          )) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Senders are told to retry: {{ $labels.outcome }}"
          description: "Workers spool meanwhile, and lose records once their spools are full."
      - alert: TensortapStoreFilling  # The store is over 85% of its budget.
        expr: >-
          max(tensortap_store_bytes / tensortap_store_limit_bytes) > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The store is at {{ $value | humanizePercentage }} of its budget"
          description: "Trimming waits for a destination, and batches are refused from 90%. See `tensortap status`."
      - alert: TensortapIndexErrors  # A batch could not be indexed in the last 15 minutes.
        expr: >-
          max(increase(tensortap_store_index_errors_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Batches are stored, but queries and issue counts miss a part of them"
          description: "A key in Redis is damaged. The collector's log has the error."
      - alert: TensortapExportStalled  # A destination's backlog does not move.
        expr: >-
          max by (destination) (tensortap_destination_items{state="backlog"}) > 0
          and max by (destination) (tensortap_destination_items{state="exported"})
          == max by (destination) (tensortap_destination_items{state="exported"} offset 5m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} has taken nothing for 10 minutes"
          description: "The exporting collector's log has its answer."
      - alert: TensortapExportLosing  # Items for a destination were parked, lost or dropped.
        expr: >-
          max by (destination, state) (tensortap_destination_items{state=~"parked|lost|dropped"})
          > max by (destination, state) (tensortap_destination_items offset 10m)
        labels: {severity: warning}
        annotations:
          summary: "Items for {{ $labels.destination }} were {{ $labels.state }}"
          description: "See `tensortap status` and `tensortap parked`."
