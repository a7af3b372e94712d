"""OTLP out: each destination reads the store at its own pace, at least once."""
