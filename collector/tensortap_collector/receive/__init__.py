"""OTLP and heartbeats in, over gRPC and HTTP. The relay shares all that does not use the store."""
