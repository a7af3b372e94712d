"""Healthy steps, folded into one summary."""

from collections.abc import Sequence

from tensortap.profiler.clock import now_ns
from tensortap.tensors.history import History
from tensortap.tensors.kernels import record
from tensortap.tensors.kernels.record import Records
from tensortap.tensors.readings import read
from tensortap.tensors.report import Report
from tensortap.tensors.slots import Role, Slots
from tensortap.tensors.step import Step


class Window:
    def __init__(self, slots: Slots, report: Report, seconds: float) -> None:
        self._slots, self._report, self._length_ns = slots, report, seconds * 1e9
        self.history = History(slots)
        self.with_inner = False  # whether the probes inside layers are sent too
        self.reset()

    @property
    def due(self) -> bool:
        return self._steps > 0 and now_ns() - self._start_ns >= self._length_ns

    def add(self, stacked: Records, steps: Sequence[Step]) -> None:
        """`stacked` has a table for each step."""
        if self._steps == 0:
            self._start_ns = steps[0].start_ns
        self._steps += len(steps)
        self._end_ns = steps[-1].end_ns
        records = record.merged(stacked) if len(steps) > 1 else stacked[0]
        record.merge(self._total[: len(records)], records)
        self.history.add(stacked, steps)

    def discard(self, indexes: list[int]) -> None:
        """Forget slots, so that their next owners start clean."""
        self._total[indexes] = 0

    def send(self) -> None:
        if self._steps:
            hidden = (Role.INPUT,) if self.with_inner else (Role.INPUT, Role.INNER)
            shown = [s if s and s.point.role not in hidden else None for s in self._slots.by_index]
            if readings := read(self._total, shown):
                times, levels = (self._start_ns, self._end_ns), self.history.end_window(readings)
                self._report.healthy(readings, *times, steps=self._steps, levels=levels)
        self.reset()

    def reset(self) -> None:
        self._total = record.empty(self._slots.capacity)
        self._steps: int = 0
        self._start_ns = self._end_ns = 0
