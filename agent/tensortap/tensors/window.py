"""Healthy steps, folded into one summary."""

import os

from tensortap.profiler.clock import now_ns
from tensortap.tensors.kernels import record
from tensortap.tensors.kernels.record import Records
from tensortap.tensors.readings import read
from tensortap.tensors.report import Report
from tensortap.tensors.slots import Slots
from tensortap.tensors.step import Step

# Right after a model's step the caches are cold, so folding many steps at once is much cheaper.
_BATCH = 32


class Window:
    def __init__(self, slots: Slots, report: Report, seconds: float) -> None:
        self._slots, self._report, self._length_ns = slots, report, seconds * 1e9
        self._reset()

    @property
    def due(self) -> bool:
        return self._steps > 0 and now_ns() - self._start_ns >= self._length_ns

    def add(self, records: Records, step: Step) -> None:
        if self._steps == 0:
            self._start_ns, self._process = step.start_ns, os.getpid()
        self._steps += 1
        self._end_ns = step.end_ns
        self._unfolded.append(records)
        if len(self._unfolded) >= _BATCH:
            self._fold()

    def discard(self, indexes: list[int]) -> None:
        """Forget slots, so that their next owners start clean."""
        self._fold()
        self._total[indexes] = 0

    def send(self) -> None:
        # A forked child must not repeat what its parent will send.
        if self._steps and self._process == os.getpid():
            self._fold()
            standing = [s if s and not s.temporary else None for s in self._slots.by_index]
            if readings := read(self._total, standing):
                self._report.healthy(readings, self._start_ns, self._end_ns, steps=self._steps)
        self._reset()

    def _fold(self) -> None:
        for records in self._unfolded:
            record.merge(self._total[: len(records)], records)
        self._unfolded.clear()

    def _reset(self) -> None:
        self._total = record.empty(self._slots.capacity)
        self._unfolded: list[Records] = []
        self._steps: int = 0
        self._start_ns = self._end_ns = self._process = 0
