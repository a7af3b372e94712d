"""A slot's record, decoded."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensortap.tensors.probes import record
from tensortap.tensors.probes.record import Records
from tensortap.tensors.slots import Slot
from tensortap.tensors.stats import Stats, decode


@dataclass(frozen=True, slots=True, eq=False)
class Reading:
    slot: Slot
    words: NDArray[np.uint64]
    stats: Stats
    first: int  # the tick of its first probe
    onset: int  # the tick of its first probe that flagged a row, or else `first`

    @property
    def rows(self) -> int:
        return int(self.words[record.ROWS])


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
