"""Turns events on and off while the agent runs."""

from tensortap import _agent, _lifecycle


def start() -> None:
    """Record events again after `stop`. `init` starts the profiler; before it this does nothing."""
    _lifecycle.set_profiling(True)


def stop(timeout: float = 5.0) -> bool:
    """Have events only run their body from now on, then flush. Returns what `flush` would.

    Events that are open are still recorded when they end. Logs, errors and tensors carry on.
    """
    _lifecycle.set_profiling(False)
    return _lifecycle.flush(timeout)


def started() -> bool:
    """Return whether events are being recorded."""
    return _agent.profiling is not None
