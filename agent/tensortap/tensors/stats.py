"""One tensor's statistics, decoded from the record that its probes filled.

Counts and extremes are exact. `l2norm` is within 1e-5 of its float64 value, and so is `mean`,
relative to the mean magnitude.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensortap.tensors.probes import record
from tensortap.tensors.probes.layout import DType
from tensortap.tensors.probes.record import Records
from tensortap.tensors.slots import Slot
from tensortap_proto.attributes import TENSOR_STATISTICS

NAMES = (*TENSOR_STATISTICS, "avg")


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """The statistics of one tensor.

    `min`, `max`, `mean`, `l2norm` and `absmax` cover the finite elements, and are None when there
    are none. `count` covers all. Padding rows count only in `padding_nonfinite`.

    `stats["mean"]` looks a statistic up by name.
    """

    min: float | None
    max: float | None
    mean: float | None
    l2norm: float | None
    absmax: float | None
    count: int
    nan: int
    posinf: int
    neginf: int
    zeros: int
    padding_nonfinite: int = 0

    @property
    def avg(self) -> float | None:
        return self.mean

    def __getitem__(self, name: str) -> float | None:
        if name not in NAMES:
            raise KeyError(f"unknown statistic {name!r}; choose from {', '.join(NAMES)}")
        value: float | None = getattr(self, name)
        return value


def decode(words: NDArray[np.uint64], dtype: DType) -> Stats:
    """Over several probes, `l2norm` is the root mean square of their norms, so that it stays
    comparable however many there were."""
    sums: list[float] = words.view(np.float64)[record.ADDED].tolist()
    finite = sums[record.COUNT] - sums[record.NAN] - sums[record.POSINF] - sums[record.NEGINF]
    low = high = mean = l2norm = absmax = None
    if finite > 0:
        low = record.value_of(int(words[record.LOW]) ^ record.ONES, dtype)
        high = record.value_of(int(words[record.HIGH]), dtype)
        absmax = max(abs(low), abs(high))
        mean = sums[record.SUM] / finite + sums[record.SUM_LARGE] / finite * record.SCALE
        l2norm = math.hypot(
            math.sqrt(sums[record.SQUARES_LARGE]) * record.SCALE,
            math.sqrt(sums[record.SQUARES]),
            math.sqrt(sums[record.SQUARES_SMALL]) / record.SCALE,
        ) / math.sqrt(max(sums[record.PROBES], 1))
    return Stats(
        min=low,
        max=high,
        mean=mean,
        l2norm=l2norm,
        absmax=absmax,
        count=int(sums[record.COUNT]),
        nan=int(sums[record.NAN]),
        posinf=int(sums[record.POSINF]),
        neginf=int(sums[record.NEGINF]),
        zeros=int(sums[record.ZEROS]),
        padding_nonfinite=int(sums[record.PADDING]),
    )


@dataclass(frozen=True, slots=True, eq=False)
class Reading:
    """A slot's record, decoded."""

    slot: Slot
    words: NDArray[np.uint64]
    stats: Stats
    first: int  # the tick of its first probe
    onset: int  # the tick of its first probe that flagged a row, or else `first`

    @property
    def rows(self) -> int:
        return int(self.words[record.ROWS])

    @property
    def probes(self) -> int:
        return int(self.words.view(np.float64)[record.PROBES])

    @property
    def flags_only_nonfinite(self) -> bool:
        """Whether no row was flagged for a finite value."""
        return self.slot.low <= (self.stats.min or 0) and (self.stats.max or 0) <= self.slot.high


def read(records: Records, slots: list[Slot | None]) -> list[Reading]:
    """Those of `slots` that fired, in execution order."""
    readings = []
    for slot in slots:
        if slot is None or slot.index >= len(records):
            continue
        words = records[slot.index].copy()  # a view would keep the whole step alive
        first, flagged = (int(words[i]) ^ record.ONES for i in (record.FIRST, record.FIRST_FLAGGED))
        if slot.born <= first < record.ONES:
            onset = flagged if flagged < record.ONES else first
            readings.append(Reading(slot, words, decode(words, slot.dtype), first, onset))
    return sorted(readings, key=lambda reading: reading.first)
