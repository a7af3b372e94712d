"""The logger, whose records become OTLP logs."""
