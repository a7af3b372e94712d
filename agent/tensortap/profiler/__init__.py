"""Events, which become spans: `start` and `stop` them, or `capture` what PyTorch does in detail."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensortap.integrations.pytorch.profiler import capture
    from tensortap.profiler.switch import start, started, stop

# Imported at first use: `capture` needs torch, and the switch needs the agent, which imports us.
_LAZY = {
    "capture": "integrations.pytorch.profiler",
    "start": "profiler.switch",
    "started": "profiler.switch",
    "stop": "profiler.switch",
}

__all__ = ["capture", "start", "started", "stop"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tensortap.profiler' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tensortap.{_LAZY[name]}"), name)
    return value
