"""Which request, which layer, which GPU: always-on telemetry for inference workers."""

import importlib
from typing import TYPE_CHECKING, Any

from tensortap import models
from tensortap._guard import counters
from tensortap._lifecycle import flush, init, shutdown
from tensortap.errors.capture import capture_exception
from tensortap.errors.recorder import ErrorRecorder
from tensortap.errors.status import Status, StatusError
from tensortap.logs.logger import Logger, logger
from tensortap.profiler.api import begin, event
from tensortap.profiler.context import traceparent
from tensortap.profiler.event import Event
from tensortap_proto import __version__

if TYPE_CHECKING:
    from tensortap.tensors.anomaly import Anomaly
    from tensortap.tensors.single import observe, stats
    from tensortap.tensors.statistics import Stats
    from tensortap.tensors.watching import Watch, watch

# These need NumPy, so they are imported at first use.
_LAZY = {
    "Anomaly": "tensors.anomaly",
    "Stats": "tensors.statistics",
    "Watch": "tensors.watching",
    "observe": "tensors.single",
    "stats": "tensors.single",
    "watch": "tensors.watching",
}

__all__ = [
    "Anomaly",
    "ErrorRecorder",
    "Event",
    "Logger",
    "Stats",
    "Status",
    "StatusError",
    "Watch",
    "__version__",
    "begin",
    "capture_exception",
    "counters",
    "event",
    "flush",
    "init",
    "logger",
    "models",
    "observe",
    "shutdown",
    "stats",
    "traceparent",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tensortap' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tensortap.{_LAZY[name]}"), name)
    return value
