"""Moved."""

from tensortap._watch import watch
from tensortap.tensors.watch import Watch

__all__ = ["Watch", "watch"]
