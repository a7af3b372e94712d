"""Which request, which layer, which GPU: always-on telemetry for inference workers."""

from tensortap._guard import counters
from tensortap._lifecycle import flush, init, shutdown
from tensortap.errors.capture import capture_exception
from tensortap.logs.logger import Logger, logger
from tensortap.profiler.api import begin, event
from tensortap.profiler.context import traceparent
from tensortap.profiler.event import Event
from tensortap_proto import __version__

__all__ = [
    "Event",
    "Logger",
    "__version__",
    "begin",
    "capture_exception",
    "counters",
    "event",
    "flush",
    "init",
    "logger",
    "shutdown",
    "traceparent",
]
