"""Finished spans that wait for their GPU to say how long its work took."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from tensortap._base.guard import count, guard

PATIENCE = 5.0  # seconds until a span goes without its device time
_FLUSH_POLL = 0.001


class Timer(Protocol):
    """Times the work that a stream is given. Dropping one calls no device, so any thread may."""

    stream: Hashable  # The timers of one stream finish in order.

    def stop(self) -> bool:
        """Mark the end of the work, and return whether there will be a reading."""

    def read(self) -> int | None:
        """Return nanoseconds, or None if they are not known yet. Never waits."""


class _Waiting(NamedTuple):
    timer: Timer
    due: float
    deliver: Callable[[int | None], None]


class Timings:
    """Holds spans until their timers can be read, in order for each stream.

    Only `poll` and `drain` reach a device, and never on the background thread.
    `changed` is called when `waiting` changes, after which `tick` must be called.
    """

    def __init__(self, changed: Callable[[], None]) -> None:
        self.waiting = False
        self._lock = threading.RLock()  # Reentrant, since a signal handler may flush.
        self._changed = changed
        self._streams: dict[Hashable, deque[_Waiting]] = {}
        self._thread = threading.local()

    def add(self, timer: Timer, deliver: Callable[[int | None], None]) -> None:
        self._thread.uses_device = True
        with self._lock:
            waiting = _Waiting(timer, time.monotonic() + PATIENCE, deliver)
            self._streams.setdefault(timer.stream, deque()).append(waiting)
            self._note_change()

    def poll(self) -> None:
        """Deliver what is ready, if the caller is a thread that gives the GPU work."""
        if self.waiting and hasattr(self._thread, "uses_device"):
            self._deliver(ask=True)

    def tick(self) -> bool:
        """Give up on what has waited too long, and return whether anything still waits."""
        self._deliver(ask=False, give_up_by=time.monotonic())
        return self.waiting

    def drain(self, deadline: float) -> None:
        """Deliver all that waits now: with its time, if that comes by the deadline."""
        latest = time.monotonic() + PATIENCE
        while self._deliver(ask=True) <= latest and time.monotonic() < deadline:
            time.sleep(_FLUSH_POLL)
        self._deliver(ask=False, give_up_by=latest)

    def _deliver(self, *, ask: bool, give_up_by: float = -math.inf) -> float:
        """Returns the earliest `due` of what is left."""
        earliest = math.inf
        with self._lock:
            for stream, queue in tuple(self._streams.items()):
                while queue:
                    first, elapsed_ns = queue.popleft(), None
                    with guard:
                        elapsed_ns = first.timer.read() if ask else None
                    if elapsed_ns is None:
                        if first.due > give_up_by:
                            queue.appendleft(first)
                            earliest = min(earliest, first.due)
                            break
                        count("device_times.unread")
                    first.deliver(elapsed_ns)
                else:
                    self._streams.pop(stream, None)
            self._note_change()
        return earliest

    def _note_change(self) -> None:
        if self.waiting != bool(self._streams):
            self.waiting = not self.waiting
            self._changed()
