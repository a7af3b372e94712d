"""Each layer's typical size in steps of one kind, which the collector compares among replicas.

A window's totals follow the traffic. A sequence's first token can be hundreds of times larger
than the others, so they mostly measure its share, which prefix caches and answer lengths set.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensortap.tensors.probes import record
from tensortap.tensors.probes.record import Records
from tensortap.tensors.readings import Reading
from tensortap.tensors.slots import Role, Slots
from tensortap.tensors.step import Step
from tensortap_proto import fleet_pb2

LEAST_STEPS = 8  # in a sample
_MOST_STEPS = 128  # that a sample keeps, evenly spread
_SAMPLES = 8
_MOST_LAYERS = 256
_LARGEST = 3e38  # fits the wire's float32
_COMPARED = (Role.LAYER, Role.OBSERVED)
_WORDS = [record.COUNT, record.SQUARES, record.ROWS]


class Levels(NamedTuple):
    """The median rms of each layer in one sample, in execution order."""

    step_kind: str
    rms: Mapping[str, float]


@dataclass(slots=True)
class _Sample:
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
