"""Turns events on and off while the agent runs."""

from tensortap import _api
from tensortap._core import agent


def start() -> None:
    """Record events again after `stop`. `init` starts the profiler; before it this does nothing."""
    _api.set_profiling(True)


def stop(timeout: float = 5.0) -> bool:
    """Have events only run their body from now on, then flush. Returns what `flush` would.

    Events that are open are still recorded when they end. Logs, errors and tensors carry on.
    """
    _api.set_profiling(False)
    return _api.flush(timeout)


def started() -> bool:
    """Return whether events are being recorded."""
    return agent.profiling is not None
