"""Which request, which layer, which GPU: always-on telemetry for inference workers."""

import importlib
from typing import TYPE_CHECKING, Any

from tensortap._api import flush, init, shutdown
from tensortap._base.context import traceparent
from tensortap._base.guard import counters
from tensortap.errors.capture import capture_exception
from tensortap.errors.status import ErrorRecorder, Status, StatusError
from tensortap.logs.logger import Logger, logger
from tensortap.profiler.api import begin, event
from tensortap.profiler.event import Event
from tensortap_proto import __version__

if TYPE_CHECKING:
    from tensortap.tensors.anomaly import Anomaly
    from tensortap.tensors.observe import observe, stats
    from tensortap.tensors.stats import Stats
    from tensortap.tensors.watching import Watch, watch

# These need NumPy, so they are imported at first use.
_LAZY = {
    "Anomaly": "tensors.anomaly",
    "Stats": "tensors.stats",
    "Watch": "tensors.watching",
    "observe": "tensors.observe",
    "stats": "tensors.observe",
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
