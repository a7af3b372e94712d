"""Sums up the stalls of one window's steps, by cause."""

from collections import defaultdict
from typing import Self

from tensortap._core.stalls import StepStalls
from tensortap_proto.fleet_pb2 import StepWindow
from tensortap_proto.stalls import log_factors

_MOST_LOST = 0.999  # of a step, which has some work of its own
_LEAST_SENT = 0.001  # of a window's time


class StallSums:
    """The time that a window's steps lost to each cause, as `StepWindow` and `Stall` define it."""

    def __init__(self) -> None:
        self.preemptions = 0
        self._seconds = 0.0
        self._lost: dict[str, float] = defaultdict(float)
        self._logs: dict[str, float] = defaultdict(float)

    def add(self, stalls: StepStalls, seconds: float, *, on_device: bool) -> None:
        """`seconds` is the step's time, by the host or by its device."""
        self._seconds += seconds
        lost = (all_ns := sum(stalls.lost_ns.values())) / 1e9
        if on_device:  # As far as the host was ahead, its stalls may have cost the device nothing.
            lost -= max(seconds - stalls.wall_ns / 1e9, 0)
        if (lost := min(lost, seconds * _MOST_LOST)) > 0:
            parts = {cause: lost * ns / all_ns for cause, ns in stalls.lost_ns.items() if ns}
            for cause, log in log_factors(seconds, parts).items():
                self._lost[cause] += parts[cause]
                self._logs[cause] += log * (seconds - lost)

    def merge(self, other: Self) -> None:
        self.preemptions += other.preemptions
        self._seconds += other._seconds
        for cause, lost in other._lost.items():
            self._lost[cause] += lost
            self._logs[cause] += other._logs[cause]

    def describe(self, window: StepWindow) -> None:
        window.examined_seconds, window.preemptions = self._seconds, self.preemptions
        for cause, lost in self._lost.items():
            if lost > _LEAST_SENT * self._seconds:
                window.stalls.add(cause=cause, seconds=lost, log_seconds=self._logs[cause])
