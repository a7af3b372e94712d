"""Events, which become spans: `start` and `stop` them, or `capture` what PyTorch does in detail."""

from tensortap._base.imports import LazyExports
from tensortap._core import agent as _agents

__all__ = ["capture", "start", "started", "stop"]

exports = LazyExports(globals())
__getattr__ = exports.get


def start() -> None:
    """Record events again after `stop`. `init` starts the profiler; before it this does nothing."""
    _agents.set_profiling(True)


def stop(timeout: float = 5.0) -> bool:
    """Have events only run their body from now on, then flush. Returns what `flush` would.

    Events that are open are still recorded when they end. Logs, errors and tensors carry on.
    """
    _agents.set_profiling(False)
    return _agents.flush(timeout)


def started() -> bool:
    """Return whether events are being recorded."""
    return _agents.profiling is not None
