"""OTLP and heartbeats in, over gRPC and HTTP. Only `ingest` and `heartbeats` know the store."""
