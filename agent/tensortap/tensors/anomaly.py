"""Moved."""

from tensortap.tensors.detect import Anomaly

__all__ = ["Anomaly"]
