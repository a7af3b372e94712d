"""What the agent does about its own troubles: it swallows them, counts them and says so once."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from types import TracebackType

_MAX_WARNINGS = 1000

_log = logging.getLogger("tensortap")
_lock = threading.RLock()  # Reentrant, since a signal handler may log while it is held.
_counts: dict[str, int] = {}
_warned: set[Hashable] = set()

# The running agent sets this, to send warnings to the collector too.
forward_warning: Callable[[str], None] | None = None


class _Guard:
    """Keeps the agent's own exceptions out of the worker. Tests fail on what it `swallowed`."""

    def __init__(self) -> None:
        self.swallowed: deque[str] = deque(maxlen=16)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        count("internal_errors")
        try:
            # Text, because the exception would keep its frames, and so their tensors, alive.
            text = logging.Formatter().formatException((type(error), error, traceback))
            self.swallowed.append(text)
            key = ("internal", type(error).__name__)
            warn_once(key, f"tensortap ignored an error of its own:\n{text}")
        except Exception:  # noqa: BLE001 - the stack may be full, or the error unprintable
            pass
        return True


guard = _Guard()


def count(name: str, n: int = 1) -> None:
    """Add to one of the `counters`."""
    with _lock:
        _counts[name] = _counts.get(name, 0) + n


def counters() -> dict[str, int]:
    """Return how much this process has dropped or skipped, by cause. Zeros are left out."""
    with _lock:
        return dict(_counts)


def warn_once(key: Hashable, message: str, *, forward: bool = True) -> None:
    """Warn the first time for each `key`, locally and, if `forward`, at the collector."""
    with _lock:
        if key in _warned or len(_warned) >= _MAX_WARNINGS:
            return
        _warned.add(key)
    try:
        _log.warning("%s", message)
    except Exception:  # noqa: BLE001 - the application's handlers and filters may raise anything
        count("logs.unprinted")
    if forward and (send := forward_warning):
        send(message)


def report_dropped(counter: str, records: int, why: str) -> None:
    """Count records that could not be delivered. The warning could not be either."""
    count(counter, records)
    warn_once(counter, f"tensortap dropped {records} records ({counter}): {why}", forward=False)


def reset() -> None:
    """Forget counts, warnings and swallowed errors: in a forked child, and between tests."""
    global _lock
    _lock = threading.RLock()
    _counts.clear()
    _warned.clear()
    guard.swallowed.clear()


os.register_at_fork(after_in_child=reset)
