"""Moved to `_core.models`."""

from tensortap._core.models import (
    DuplicateModelError,
    Key,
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
    "Key",
    "Model",
    "UnknownModelError",
    "is_module",
    "is_session",
    "labels",
    "registry",
    "uncompiled",
]
