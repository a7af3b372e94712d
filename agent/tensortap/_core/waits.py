"""Measures how long a rank waits in its collectives, in a few of its timed steps.

Ranks that exchange tensors end a step together, so only their waits tell them apart. A wait is a
duration by the rank's own clock, so it matters neither whether it spins nor whether clocks agree.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensortap._base.clock import now_ns
from tensortap._base.guard import guard
from tensortap._core.timings import Timer

# The nanoseconds without measuring that each measured call pays for. A GPU's events cost more.
_HOST_GAP, _GPU_GAP = 500_000, 5_000_000
_MAX_CALLS = 1024  # of a step
_MAX_STRETCH = 100  # so that one stall cannot outweigh all other steps


@dataclass(slots=True)
class Waits:
    """The collectives of one step."""

    start_timer: Callable[[], Timer | None] | None  # None where the host does the work
    group: Sequence[int] = ()  # the ranks that they were with
    calls: int = 0
    _host_ns: int = 0
    _timers: tuple[Timer, ...] = ()
    _is_whole: bool = True  # all were measured, and with one group
    _in_call: bool = False

    def measure(self, group: Sequence[int], call: Callable[[], Any]) -> Any:
        """Run a collective, or the wait for one, and return its result."""
        if self._in_call:  # One communicator falls back on another.
            return call()
        self._is_whole &= self.calls < _MAX_CALLS and self.group in ((), group)
        if not self._is_whole:
            return call()
        self.group, timer = group, None
        self.calls += 1
        if self.start_timer:
            with guard:
                timer = self.start_timer()
        self._in_call, start_ns = True, now_ns()
        try:
            return call()
        finally:
            self._in_call = False
            self._host_ns += now_ns() - start_ns
            if self.start_timer:
                self._is_whole = False
                with guard:
                    if timer and timer.stop():
                        self._timers += (timer,)
                        self._is_whole = True

    @property
    def gap_ns(self) -> int:
        """For how long no other step is to be measured."""
        return self.calls * (_GPU_GAP if self.start_timer else _HOST_GAP)

    def stretch(self, step_seconds: float) -> float | None:
        """The logarithm of the step's time over its time outside collectives, if that is known.

        For the model's thread, once the device has finished the step.
        """
        if not (self.calls and self._is_whole and step_seconds > 0):
            return None
        waited_ns = 0 if self.start_timer else self._host_ns
        for timer in self._timers:
            if (elapsed_ns := timer.read()) is None:  # It is on another stream.
                return None
            waited_ns += elapsed_ns
        return -math.log(max(1 - waited_ns / 1e9 / step_seconds, 1 / _MAX_STRETCH))
