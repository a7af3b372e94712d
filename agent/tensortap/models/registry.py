"""Moved to `_core.models`."""

from tensortap._core.models import (
    DuplicateModelError,
    Model,
    UnknownModelError,
    is_module,
    is_session,
    labels,
    registry,
    uncompiled,
)

__all__ = [
    "DuplicateModelError",
    "Model",
    "UnknownModelError",
    "is_module",
    "is_session",
    "labels",
    "registry",
    "uncompiled",
]
