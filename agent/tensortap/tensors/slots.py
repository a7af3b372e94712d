"""Which tensor owns which record of a table."""

import sys
import threading
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from tensortap.tensors.probes.layout import DType, UnsupportedError, View

MODEL = "(model)"  # as a module's name: the model itself
_MOST_OBSERVED = 128  # names that vary must leave room for a look inside a block


class Role(StrEnum):
    LAYER = "layer"  # a module's first output
    EXTRA = "extra"  # its further outputs, which may be masks
    OBSERVED = "observed"  # given to `observe`
    PART = "part"  # the output of a module around the layers, when no call of the model is open
    PRENORM = "prenorm"  # the input of a norm that would hide an explosion from its block's output
    GIVEN = "given"  # an input of the call. It can take an anomaly's blame, but raises none.
    # These two exist only for a closer look. They can take an anomaly's blame, but raise none.
    INNER = "inner"
    INPUT = "input"


class Point(NamedTuple):
    """Where in a model a tensor comes from."""

    name: str
    module: str
    block: str
    role: str

    @property
    def in_layer(self) -> bool:
        return self.role == Role.LAYER and self.module != MODEL


@dataclass(slots=True, eq=False)
class Slot:
    """One probed tensor, and the index of its record."""

    index: int
    point: Point
    dtype: DType
    device: str
    shape: tuple[int, ...]  # the latest one
    born: int = 0  # records with an earlier tick belong to a previous owner of the index
    # Probes flag the rows with a value outside these.
    low: float = -np.inf
    high: float = sys.float_info.max

    @property
    def temporary(self) -> bool:
        return self.point.role in (Role.INNER, Role.INPUT)


class Slots:
    """Gives each of a watch's tensors an index, the same in every table and on every device."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.by_index: list[Slot | None] = []
        self.by_key: dict[tuple[Point, DType], Slot] = {}
        self.bounds = np.tile([-np.inf, sys.float_info.max], (capacity, 1))
        self.version = 0  # of `bounds`, so that devices copy them only when they have changed
        self._lock = threading.RLock()

    @property
    def used(self) -> int:
        return len(self.by_index)

    def add(self, point: Point, view: View, tick: int) -> Slot:
        with self._lock:
            if slot := self.by_key.get((point, view.dtype)):
                return slot
            observed = sum(key[0].role == Role.OBSERVED for key in self.by_key)
            if point.role == Role.OBSERVED and observed == _MOST_OBSERVED:
                raise UnsupportedError(f"a watch's steps take {_MOST_OBSERVED} names in observe()")
            if None not in self.by_index:
                if len(self.by_index) == self.capacity:
                    raise UnsupportedError(f"a watch holds at most {self.capacity} tensors")
                self.by_index.append(None)
            index = self.by_index.index(None)
            slot = Slot(index, point, view.dtype, view.device, view.shape, tick)
            self.by_index[index] = self.by_key[point, view.dtype] = slot
            return slot

    def set_bounds(self, slot: Slot, low: float, high: float) -> None:
        with self._lock:
            slot.low, slot.high = self.bounds[slot.index] = low, high
            self.version += 1

    def release_temporary(self) -> list[int]:
        """Return the indexes that are free again."""
        with self._lock:
            released = [slot for slot in self.by_key.values() if slot.temporary]
            for slot in released:
                del self.by_key[slot.point, slot.dtype]
                self.by_index[slot.index] = None
            while self.by_index and self.by_index[-1] is None:
                self.by_index.pop()
            return [slot.index for slot in released]
