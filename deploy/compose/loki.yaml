# One Loki process that keeps a week of logs in its volume.
auth_enabled: false

server:
  http_listen_port: 3100
  log_level: warn
  # Loki copies a resource's attributes onto each record, so a request grows many times inside it.
  grpc_server_max_recv_msg_size: 67108864
  grpc_server_max_send_msg_size: 67108864

common:
  instance_addr: 127.0.0.1
  path_prefix: /loki
  replication_factor: 1
  ring:
    kvstore:
      store: inmemory
  storage:
    filesystem:
      chunks_directory: /loki/chunks
      rules_directory: /loki/rules

schema_config:
  configs:
    - from: "2024-01-01"
      schema: v13
      store: tsdb
      object_store: filesystem
      index:
        prefix: index_
        period: 24h

ingester:
  # A stream takes records up to half of this behind its newest. A service's workers share one,
  # and one of them may replay its spool while the others are up to date.
  max_chunk_age: 48h

querier:
  query_ingesters_within: 0s # always, since they hold records for that long

compactor:
  retention_enabled: true
  delete_request_store: filesystem

limits_config:
  retention_period: 168h
  # A request above a burst size gets 429 however often it is retried, and holds up the rest.
  ingestion_rate_mb: 16
  ingestion_burst_size_mb: 64
  per_stream_rate_limit: 16MB
  per_stream_rate_limit_burst: 64MB
  allow_structured_metadata: true
  # A stack trace is an attribute, and alone can reach the default limit.
  max_structured_metadata_size: 256KB
  max_structured_metadata_entries_count: 256
  otlp_config:
    resource_attributes:
      # The defaults index the instance and the pod, which makes a stream of every worker's start.
      ignore_defaults: true
      attributes_config:
        - action: index_label
          attributes: [service.name, k8s.namespace.name]

analytics:
  reporting_enabled: false
