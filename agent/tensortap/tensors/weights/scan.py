"""One pass over a model's parameters, which can stop anywhere and go on later."""

import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensortap._guard import guard
from tensortap.tensors.views import UnsupportedError
from tensortap.tensors.weights import readers
from tensortap.tensors.weights.checksum import Region, regions
from tensortap.tensors.weights.readers import Reader, Sum


class Place(NamedTuple):
    """Where a parameter's values are. While this stays equal, so should they."""

    storage: Hashable  # never equal for two allocations, even at one address
    device: str
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes


class Parameter(NamedTuple):
    name: str
    # Its place now and what keeps that memory alive, or None if there is nothing to read.
    locate: Callable[[], tuple[Place, object] | None]
    # Whether it stands for values, also when `locate` does not find them.
    has_values: Callable[[], bool] = lambda: True


class Checksum(NamedTuple):
    name: str
    place: Place
    value: int


@dataclass(slots=True)
class _Reading:
    parameter: Parameter
    place: Place
    left: list[Region]
    start: int = 0  # in the last of `left`
    total: Sum = field(default_factory=Sum)


class Scan:
    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._parameters = parameters
        self._readers: dict[str, Reader | None] = {}  # None for a device that cannot be read
        self.on_host = True  # no parameter has been on a GPU
        self.unread: tuple[str, ...] = ()  # the parameters that the last whole pass could not read
        self.restart()

    def restart(self) -> None:
        self._next = iter(self._parameters)
        self._places: set[Place] = set()
        self._reading: _Reading | None = None
        self._read: list[_Reading] = []
        self._walked = False
        self._unread: list[str] = []
        self.disturbed = False  # a parameter moved while it was being read

    @property
    def complete(self) -> bool:
        return self._walked and not self._read

    def advance(self, seconds: float, *, gpus: bool = True) -> float:
        """Read for about so long, and return the time spent here and on devices."""
        began, on_devices = time.thread_time(), 0.0
        try:
            while (left := seconds - on_devices - (time.thread_time() - began)) > 0:
                if (spent := self._read_some(left, gpus)) is None:
                    break
                on_devices += spent
        except BaseException:
            self.restart()  # An interrupted sum would look like a changed weight.
            raise
        finally:
            for reader in filter(None, self._readers.values()):
                reader.submit()
        return time.thread_time() - began + on_devices

    def collect(self, *, wait: bool = False) -> list[Checksum] | None:
        """Take the checksums that are finished, or None while a device is still at work."""
        if not all(reader.collect(wait=wait) for reader in filter(None, self._readers.values())):
            return None
        read, self._read, found = self._read, [], []
        for one in read:
            if (now := one.parameter.locate()) and now[0] == one.place:
                found.append(Checksum(one.parameter.name, one.place, one.total.value))
            else:
                self.disturbed = True
        return found

    def finish(self) -> list[Checksum] | None:
        """Read all the rest and wait for it. None if a device cannot be read now."""
        found: list[Checksum] = []
        while (some := self.collect(wait=True)) is not None:
            found += some
            if self.complete:
                return found
            before = self._progress()
            self.advance(math.inf)
            if self._progress() == before:
                break
        return None

    def _progress(self) -> object:
        now = self._reading
        return self._walked, len(self._places), now and (len(now.left), now.start)

    def _read_some(self, seconds: float, gpus: bool) -> float | None:
        """Return a device's seconds, or None if this slice can go no further."""
        reading = self._reading
        parameter = reading.parameter if reading else next(self._next, None)
        if parameter is None:
            self._walked, self.unread = True, tuple(self._unread)
            return None
        located = parameter.locate()  # held until the read is over
        if reading is None:
            if located is None and parameter.has_values():
                self._unread.append(parameter.name)
            if located is None or (place := located[0]) in self._places:  # or tied to another
                return 0.0
            self._places.add(place)
            form = place.address, place.shape, place.strides, place.itemsize
            parts = regions(*form, on_host=place.device == "cpu")
            reading = self._reading = _Reading(parameter, place, parts)
        elif located is None or located[0] != reading.place:
            self._reading, self.disturbed = None, True
            return 0.0

        device = reading.place.device
        self.on_host &= device == "cpu"
        if not (gpus or self.on_host) or not self._open(device):
            return None
        reader, spent = self._readers[device], 0.0
        if reader is None or not reading.left:
            self._reading = None
            if reading.left:
                self._unread.append(parameter.name)
        elif not reader.ready:
            return None
        else:
            region = reading.left[-1]
            reading.start, spent = reader.read(reading.total, region, reading.start, seconds)
            if reading.start == region.units:
                reading.left.pop()
                reading.start = 0
            if not reading.left:
                self._read.append(reading)
                self._reading = None
        return spent

    def _open(self, device: str) -> bool:
        if device not in self._readers:
            self._readers[device] = None  # Stays if opening fails, so that it is tried once.
            with guard:
                try:
                    if reader := readers.open_reader(device):
                        self._readers[device] = reader
                    else:
                        del self._readers[device]
                except UnsupportedError as error:
                    error.skip()
        return device in self._readers
