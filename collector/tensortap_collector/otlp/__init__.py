"""OTLP requests as data: batches, a cheap view of their columns, and OTLP/JSON."""
