"""The logger, whose records become OTLP logs, and its settings."""

from tensortap._base.imports import LazyExports
from tensortap.logs.config import configure

__all__ = ["capture_logging", "configure"]

exports = LazyExports(globals())
__getattr__ = exports.get
