"""Tells whether a thread that slept was waiting for the GIL, and which thread held it.

Python does not say. But a thread that waits for the GIL wakes once in each switch interval, and
the agent's thread, which needs the GIL too, waits along with it.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from tensortap._base import scheduling

_TICK_NS = 500_000_000  # how often the pipeline's thread is due
_LATE_NS = 50_000_000
_NAP = 0.0005  # long enough for a waiting thread to take the GIL
# On a busy host that thread may get no CPU so soon, and any thread may lose its CPU with the GIL.
_NAPS, _SLOW_NAPS = 4, 2
_BELIEVED_NS = 10 * 10**9  # for which contention counts once it has been seen
_MAX_THREADS = 64


class Wait(NamedTuple):
    """Within two times, a thread slept for `ns` in a way that could have been for the GIL."""

    start_ns: int
    end_ns: int
    ns: float


def most_waited_ns(slept_ns: float, sleeps: int) -> float:
    """The most of `slept_ns` that can have been for the GIL: a switch interval for each sleep."""
    return min(slept_ns, sleeps * (sys.getswitchinterval() * 1.1e9))


class GilContention:
    """Tracks which threads have lately waited for the GIL, by their native ids. Not thread-safe."""

    def __init__(self) -> None:
        self.holder: threading.Thread | None = None  # the busiest, while there is contention
        self._woke: scheduling.ThreadTimes | None = None
        self._late: deque[tuple[int, int]] = deque(maxlen=8)  # when the agent's thread was overdue
        self._suspect: int | None = None
        self._seen_ns: dict[int, int] = {}  # when each thread was last seen to be kept waiting
        self._busy_ns: dict[int, int] = {}

    def tick(self) -> None:
        """Look for contention. The agent's thread calls this as soon as it wakes."""
        before, now = self._woke, scheduling.own_times()
        self._woke, suspect, self._suspect = now, self._suspect, None
        worked_ns = now.cpu_ns - before.cpu_ns if before else 0
        if before and (late_ns := _slept_ns(before, now) - max(_TICK_NS, worked_ns)) > _LATE_NS:
            self._late.append((now.time_ns - late_ns, now.time_ns))
        if suspect is not None and _is_often_held(suspect):
            self._seen_ns[suspect] = now.time_ns
        recent = now.time_ns - _BELIEVED_NS
        self._seen_ns = {thread: at for thread, at in self._seen_ns.items() if at > recent}
        if not self._seen_ns:
            self.holder, self._busy_ns = None, {}

    def is_contended(self, thread: int, waits: Sequence[Wait]) -> bool:
        """Whether another thread has lately kept this one from the GIL. The next tick looks too."""
        self._suspect = thread
        # The agent's thread only runs between long holds, so those show in its being late.
        for start_ns, end_ns in self._late:
            for wait in waits:
                shared_ns = min(end_ns, wait.end_ns) - max(start_ns, wait.start_ns)
                if min(shared_ns, wait.ns) > (end_ns - start_ns) / 2:
                    self._seen_ns[thread] = end_ns
        return thread in self._seen_ns

    def busy_ns(self) -> dict[int, int]:
        """For how long each of Python's threads has wanted a CPU, since this was last asked."""
        threads = {one.native_id: one for one in threading.enumerate()[:_MAX_THREADS]}
        before = self._busy_ns
        self._busy_ns = {one: sum(scheduling.scheduled_ns(one)) for one in threads if one}
        busy = {one: max(ns - before.get(one, ns), 0) for one, ns in self._busy_ns.items()}
        others = [one for one in busy if busy[one] and one not in self._seen_ns]
        self.holder = threads[max(others, key=busy.__getitem__)] if others else None
        return busy


def _slept_ns(before: scheduling.ThreadTimes, after: scheduling.ThreadTimes) -> int:
    return after.time_ns - before.time_ns - (after.queued_ns - before.queued_ns)


def _is_often_held(thread: int) -> bool:
    slow = (nap for nap in range(_NAPS) if _is_held_by_other_than(thread))
    return len(list(islice(slow, _SLOW_NAPS))) == _SLOW_NAPS


def _is_held_by_other_than(thread: int) -> bool:
    """Give up the GIL, and see whether it is slow to come back while `thread` does not run."""
    ran_ns, before = scheduling.cpu_ns(thread), scheduling.own_times()
    time.sleep(_NAP)
    after, ran_ns = scheduling.own_times(), scheduling.cpu_ns(thread) - ran_ns
    waited_ns = _slept_ns(before, after) - _NAP * 1e9
    is_slow = after.sleeps - before.sleeps > 1 and waited_ns > sys.getswitchinterval() * 0.8e9
    return is_slow and ran_ns < waited_ns / 4
