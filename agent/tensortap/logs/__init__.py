"""Settings of the logger, whose records become OTLP logs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensortap.logs.config import configure
    from tensortap.logs.standard import capture_logging

# Imported at first use, because the agent itself imports this package's records.
_LAZY = {"capture_logging": "standard", "configure": "config"}

__all__ = ["capture_logging", "configure"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
