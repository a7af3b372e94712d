"""Pinned memory that a GPU writes records to, and that the host reads without calling CUDA."""

import numpy as np
from numpy.typing import NDArray

from tensortap.tensors.probes.record import SEAL, WORDS, Records

# Odd and irregular, so that neither an old record nor a half-written one adds up to a new seal.
_SEAL_STEP = 0x2545F4914F6CDD1D


class Readback:
    """Records on their way. They have arrived once each one's words add up to the seal."""

    quiet = False

    def __init__(self, pinned: Records, busy: NDArray[np.bool_], seal: int) -> None:
        self._pinned, self._busy, self._seal = pinned, busy, seal
        self._records: Records | None = None

    @property
    def arrived(self) -> bool:
        return self._records is not None

    def records(self) -> Records | None:
        if self._records is None:
            copy = self._pinned.copy()  # first, so that what we check is what we keep
            if (copy.sum(axis=1) == self._seal).all():
                copy[:, SEAL] = 0
                self._records = copy
                self._busy[:] = False
        return self._records


class Ring:
    def __init__(self, pinned: NDArray[np.uint64], capacity: int) -> None:
        records = pinned.reshape(-1, WORDS)
        self._waste, self._records = records[:capacity], records[capacity:]
        self._address = self._records.ctypes.data
        self._busy = np.zeros(len(self._records), np.bool_)
        self._next = self._seal = 0

    def reserve(self, size: int) -> tuple[Readback | None, int, int]:
        """A readback of `size` records, the address to write them to, and their seal.

        When the GPU is a whole ring behind the host there is no readback, and the records go
        to waste: the worker never waits for us.
        """
        self._seal = (self._seal + _SEAL_STEP) % 2**63
        start = self._next if self._next + size <= len(self._records) else 0
        place = slice(start, start + size)
        if self._busy[place].any():
            return None, self._waste.ctypes.data, self._seal
        self._busy[place] = True
        self._next = place.stop
        readback = Readback(self._records[place], self._busy[place], self._seal)
        return readback, self._address + start * WORDS * 8, self._seal
