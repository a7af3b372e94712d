"""OTLP in, over gRPC and HTTP. Only `ingest` knows that batches go to the store."""
