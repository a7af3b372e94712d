"""Which request, which layer, which GPU: always-on telemetry for inference workers."""

from typing import TYPE_CHECKING

from tensortap import errors, logs, models, profiler
from tensortap._api import flush, init, shutdown
from tensortap._base.context import traceparent
from tensortap._base.guard import counters
from tensortap._base.imports import LazyExports
from tensortap.errors.capture import capture_exception
from tensortap.errors.status import ErrorRecorder, Status, StatusError
from tensortap.logs.logger import Logger, logger
from tensortap.profiler.api import begin, event
from tensortap.profiler.event import Event
from tensortap_proto import __version__

if TYPE_CHECKING:
    from tensortap._watch import observe, watch
    from tensortap.tensors.anomaly import Anomaly
    from tensortap.tensors.observe import stats
    from tensortap.tensors.stats import Stats
    from tensortap.tensors.watch import Watch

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
    "errors",
    "event",
    "flush",
    "init",
    "logger",
    "logs",
    "models",
    "observe",
    "profiler",
    "shutdown",
    "stats",
    "traceparent",
    "watch",
]

# These need NumPy, so they are imported at first use.
_exports = LazyExports(globals())
_exports.bind("tensortap._watch", "observe", "watch")
_exports.bind("tensortap.tensors.anomaly", "Anomaly")
_exports.bind("tensortap.tensors.observe", "stats")
_exports.bind("tensortap.tensors.stats", "Stats")
_exports.bind("tensortap.tensors.watch", "Watch")
__getattr__ = _exports.get

# The lower layers cannot import the integrations behind these names of theirs.
logs.exports.bind("tensortap.integrations.process.logging", "capture_logging")
profiler.exports.bind("tensortap.integrations.pytorch.profiler", "capture")
