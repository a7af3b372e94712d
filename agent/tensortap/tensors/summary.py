"""Summarises healthy steps: totals over a window, and each layer's typical size in like steps.

The collector compares the typical sizes among replicas, and not the totals.
A window's totals follow the traffic. A sequence's first token can be hundreds of times larger
than the others, so they mostly measure its share, which prefix caches and answer lengths set.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensortap._base.clock import now_ns
from tensortap._core.step import Step
from tensortap.tensors.probes import record
from tensortap.tensors.probes.record import Records
from tensortap.tensors.report import Levels, StatsReporter
from tensortap.tensors.slots import Role, Slots
from tensortap.tensors.stats import Reading, read
from tensortap_proto import fleet_pb2

LEAST_STEPS = 8  # in a sample
_MOST_STEPS = 128  # that a sample keeps, evenly spread
_SAMPLES = 8
_MOST_LAYERS = 256
_LARGEST = 3e38  # fits the wire's float32
_COMPARED = (Role.LAYER, Role.OBSERVED)
_INPUTS = (Role.INPUT, Role.GIVEN, Role.PRENORM)
_WORDS = [record.COUNT, record.SQUARES, record.ROWS]


@dataclass(slots=True)
class _Sample:
    """Healthy steps of one kind, whose medians become one point of each layer's series."""

    first_requests: tuple[str, ...]
    last_requests: tuple[str, ...] = ()
    steps: int = 0
    stride: int = 1
    kept: list[NDArray[np.float64]] = field(default_factory=list)  # by slot: count and squares

    @property
    def complete(self) -> bool:
        """It outlasts the requests that it began with, so no one request fills three samples."""
        return self.steps >= LEAST_STEPS and set(self.first_requests).isdisjoint(self.last_requests)

    def add(self, step: Step, sums: NDArray[np.float64]) -> None:
        if self.steps % self.stride == 0:
            self.kept.append(sums.copy())
            if len(self.kept) == _MOST_STEPS:
                self.kept, self.stride = self.kept[::2], 2 * self.stride
        self.steps += 1
        self.last_requests = step.request_ids

    def medians(self) -> NDArray[np.float64]:
        """By slot; NaN for one that fired in too few of the steps."""
        sums = np.zeros((len(self.kept), max(map(len, self.kept)), 2))
        for row, kept in zip(sums, self.kept, strict=True):
            row[: len(kept)] = kept
        counts, fired = sums[..., 0], np.count_nonzero(sums[..., 0], axis=0)
        ordered = np.sort(np.where(counts, sums[..., 1] / np.maximum(counts, 1), np.inf), axis=0)
        middle = ordered[fired // 2, np.arange(len(fired))]
        return np.where(2 * fired >= len(sums), np.sqrt(middle), np.nan)


class History:
    """Gathers healthy steps into samples, each of one kind and of one or more windows."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._pending: dict[str, _Sample] = {}
        self._series: defaultdict[str, dict[str, tuple[float, ...]]] = defaultdict(dict)
        # Replaced, never changed, so that a heartbeat reads it without a lock.
        self._latest: tuple[str, dict[str, tuple[float, ...]]] = "", {}

    def add(self, stacked: Records, steps: Sequence[Step]) -> None:
        """`stacked` has a table for each step."""
        slots = self._slots.by_index[: stacked.shape[1]]
        first = next((slot.index for slot in slots if slot and slot.point.role in _COMPARED), None)
        if first is None:
            return
        words = stacked[:, :, _WORDS]
        sums = words.view(np.float64)[..., :2]
        sizes = zip(sums[:, first, 0].tolist(), words[:, first, 2].tolist(), strict=True)
        for step, own, (elements, rows) in zip(steps, sums, sizes, strict=True):
            if kind := _kind_of(step, elements, rows):
                if kind not in self._pending:
                    self._pending[kind] = _Sample(step.request_ids)
                self._pending[kind].add(step, own)

    def end_window(self, readings: Sequence[Reading]) -> Levels | None:
        """Finish the sample of the commonest kind, if it is complete."""
        kind = max(self._pending, key=lambda kind: self._pending[kind].steps, default=None)
        if kind is None or not self._pending[kind].complete:
            return None
        medians = self._pending[kind].medians().tolist()
        self._pending.clear()
        chosen = [one.slot for one in readings if one.slot.point.role in _COMPARED]
        if len(chosen) > _MOST_LAYERS:
            blocks = [slot for slot in chosen if slot.point.module == slot.point.block]
            chosen = (blocks or chosen)[:_MOST_LAYERS]
        rms = {
            slot.point.name: min(medians[slot.index], _LARGEST)
            for slot in chosen
            if slot.dtype.floating and slot.index < len(medians) and medians[slot.index] >= 0
        }
        # A layer that did not run starts again, so that all series end with the same samples.
        earlier = self._series[kind]
        self._series[kind] = {n: (*earlier.get(n, ()), rms[n])[-_SAMPLES:] for n in rms}
        self._latest = kind, self._series[kind]
        return Levels(kind, rms)

    def clear(self) -> None:
        self._pending.clear()
        self._series.clear()
        self._latest = "", {}

    def describe(self, model: fleet_pb2.Model) -> None:
        model.step_kind, layers = self._latest
        for name, series in layers.items():
            model.layers.add(name=name, rms=series)


def _kind_of(step: Step, elements: float, rows: int) -> str | None:
    """What two steps must share to be compared, or None for a step that is like no other.

    `elements` and `rows` are those of its first layer.
    """
    if not (step.typical and elements):
        return None
    if step.phase or step.row_ends:
        decodes = step.phase == "decode" if step.phase else step.row_ends[-1] == len(step.row_ends)
        return "decode" if decodes else None
    # Within a factor of two in length, the share of first tokens moves an rms by under 1.5.
    size = elements / max(min(rows, step.live_rows), 1)
    return f"up to {2 ** math.ceil(math.log2(max(size, 1))):,} values a row"


class Window:
    """Merges the records of healthy steps, and sends them as one span every `seconds`."""

    def __init__(self, slots: Slots, reporter: StatsReporter, seconds: float) -> None:
        self._slots, self._reporter, self._length_ns = slots, reporter, seconds * 1e9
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
        self._steps += sum(not step.continues for step in steps) or self._steps == 0
        self._end_ns = steps[-1].end_ns
        records = record.merged(stacked) if len(steps) > 1 else stacked[0]
        record.merge(self._total[: len(records), : records.shape[1]], records)
        self.history.add(stacked, steps)

    def discard(self, indexes: list[int]) -> None:
        """Forget slots, so that their next owners start clean."""
        self._total[indexes] = 0

    def send(self) -> None:
        if self._steps:
            hidden = _INPUTS if self.with_inner else (*_INPUTS, Role.INNER)
            shown = [s if s and s.point.role not in hidden else None for s in self._slots.by_index]
            if readings := read(self._total, shown):
                times, levels = (self._start_ns, self._end_ns), self.history.end_window(readings)
                self._reporter.healthy(readings, *times, steps=self._steps, levels=levels)
        self.reset()

    def reset(self) -> None:
        self._total = record.empty(self._slots.capacity)
        self._steps: int = 0
        self._start_ns = self._end_ns = 0
