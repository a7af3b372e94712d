"""One pass over a model's parameters, on their own devices, which can stop anywhere and go on."""

import enum
import functools
import importlib.util
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tensortap._base.guard import guard
from tensortap.tensors.checksums import reference
from tensortap.tensors.checksums.reference import MODULUS, Region, regions
from tensortap.tensors.probes import host
from tensortap.tensors.probes.cuda import Readback, Ring, open_driver
from tensortap.tensors.probes.layout import UnsupportedError
from tensortap.tensors.probes.record import SEAL, WORDS

if TYPE_CHECKING:
    from tensortap.tensors.probes.cuda_driver import Driver


_HOST_BLOCKS, _HOST_UNITS = 2.5e6, 2.5e8  # that a core reads in a second, roughly
_LONGEST_READ = 0.002  # seconds, since it holds the GIL
_FIRST_WORD = SEAL + 1
# A strided unit takes three 64-bit divisions, so it is charged as reading this many bytes.
_STRIDED_BYTES = 64
_LEAST_SECONDS = 2e-5  # a shorter kernel is mostly its launch


@dataclass(slots=True, eq=False)
class Sum:
    """A checksum, while its parts are added up."""

    value: int = 0

    def add(self, share: int) -> None:
        self.value = (self.value + share) % MODULUS


class Reader(Protocol):
    """Adds regions of one device's memory to checksums."""

    @property
    def ready(self) -> bool:
        """Whether it can take another `read` now."""

    def read(self, total: Sum, region: Region, start: int, seconds: float) -> tuple[int, float]:
        """Take units from `start`, for about `seconds` at most.

        Return where it stopped, and the device's time that this thread's clock will not show.
        """

    def submit(self) -> None:
        """End a slice."""

    def collect(self, *, wait: bool) -> bool:
        """Return whether every `Sum` has all that was read for it."""


class HostReader:
    """Reads host memory at once, with Numba's kernel or else the NumPy reference."""

    ready = True

    def __init__(self) -> None:
        self._kernel: Callable[[Region, int, int], int] = reference.reference
        if importlib.util.find_spec("numba"):
            with guard, host.compiling:
                from tensortap.tensors.checksums import cpu

                self._kernel = cpu.kernel()

    def read(self, total: Sum, region: Region, start: int, seconds: float) -> tuple[int, float]:
        units = min(seconds, _LONGEST_READ) * (_HOST_UNITS if region.dimensions else _HOST_BLOCKS)
        stop = min(start + 64 + int(units), region.units)
        total.add(self._kernel(region, start, stop))
        return stop, 0.0

    def submit(self) -> None:
        pass

    def collect(self, *, wait: bool) -> bool:
        return True


class GpuReader:
    """Reads a GPU's memory. Each read adds to a word of one record, which comes back as a step's.

    Only one slice is ever under way, so slices on different streams cannot meet in the record.
    """

    def __init__(self, driver: "Driver") -> None:
        driver.kernels.require_checksums()
        self._driver = driver
        self._memory, self._record = driver.allocate(WORDS)
        self._ring = Ring(driver.allocate_pinned(2 * WORDS), 1)
        self._totals: list[Sum] = []
        self._readback: Readback | None = None
        driver.wait()  # other streams may use the record from here on

    @property
    def ready(self) -> bool:
        free = self._readback is None and _FIRST_WORD + len(self._totals) < WORDS
        return free and not self._driver.failed and not self._driver.capturing()

    def read(self, total: Sum, region: Region, start: int, seconds: float) -> tuple[int, float]:
        driver = self._driver
        each = (_STRIDED_BYTES if region.dimensions else region.unit) / driver.bandwidth
        stop = int(min(start + max(seconds, _LEAST_SECONDS) / each + 1, region.units))
        out = self._record + (_FIRST_WORD + len(self._totals)) * 8
        self._totals.append(total)
        driver.checksum(region, start, stop, out, driver.stream())
        return stop, (stop - start) * each

    def submit(self) -> None:
        if self._totals and self._readback is None and not self._driver.failed:
            self._readback, address, seal = self._ring.reserve(1)
            self._driver.collect(self._record, address, seal, 0, 1, self._driver.stream())

    def collect(self, *, wait: bool) -> bool:
        if self._readback:
            if wait and self._readback.records() is None and not self._driver.capturing():
                self._driver.wait_for_all()
            if (records := self._readback.records()) is None:
                return False
            for total, share in zip(self._totals, records[0, _FIRST_WORD:].tolist(), strict=False):
                total.add(share)
            self._totals, self._readback = [], None
        return not self._totals


def open_reader(device: str) -> Reader | None:
    """None if it must wait for the end of a graph capture. The first call for a GPU compiles."""
    if device == "cpu":
        return _host_reader()
    driver = open_driver(device)
    return None if driver.capturing() else GpuReader(driver)


_host_reader = functools.cache(HostReader)


class Place(NamedTuple):
    """Where a parameter's values are. While this stays equal, so should they."""

    storage: Hashable  # never equal for two allocations, even at one address
    device: str
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes


class Kind(enum.Enum):
    """What is known of how a tensor may change."""

    PARAMETER = enum.auto()
    STORED = enum.auto()  # as fixed as a parameter, but kept elsewhere: a quantiser's scales
    # The rest are buffers.
    TABLE = enum.auto()  # computed once
    ROTARY = enum.auto()  # may be computed again for a longer sequence, but is never all zeros
    UNKNOWN = enum.auto()  # a constant or a state, which only its behaviour tells

    @property
    def is_weight(self) -> bool:
        return self in (Kind.PARAMETER, Kind.STORED)


class Parameter(NamedTuple):
    """A tensor that gets a checksum, as its runtime's adapter describes it."""

    name: str
    # Its place now and what keeps that memory alive, or None if there is nothing to read.
    locate: Callable[[], tuple[Place, object] | None]
    # Whether it stands for values, also when `locate` does not find them.
    has_values: Callable[[], bool] = lambda: True
    kind: Kind = Kind.PARAMETER
    # A count that rises when the runtime writes to it. Not every write shows in it.
    writes: Callable[[], int] = int


class Checksum(NamedTuple):
    name: str
    place: Place
    value: int
    kind: Kind = Kind.PARAMETER
    writes: int = 0


@dataclass(slots=True)
class _Reading:
    parameter: Parameter
    place: Place
    left: list[Region]
    start: int = 0  # in the last of `left`
    total: Sum = field(default_factory=Sum)


class Scan:
    """A pass over `parameters`: `advance` reads on, and `collect` takes the finished checksums."""

    def __init__(
        self, parameters: Iterable[Parameter], skip: Callable[[Parameter], bool] = lambda _: False
    ) -> None:
        self._parameters, self._skip = parameters, skip
        self._readers: dict[str, Reader | None] = {}  # None for a device that cannot be read
        self.on_host = True  # no parameter has been on a GPU
        self.unread: tuple[str, ...] = ()  # the parameters that the last whole pass could not read
        self.refusal = ""  # why a device cannot be read
        self.restart()

    def restart(self) -> None:
        self._next = itertools.filterfalse(self._skip, self._parameters)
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
                name, kind, writes = one.parameter.name, one.parameter.kind, one.parameter.writes()
                found.append(Checksum(name, one.place, one.total.value, kind, writes))
            else:
                self.disturbed |= one.parameter.kind.is_weight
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
            self._reading = None
            self.disturbed |= parameter.kind.is_weight
            return 0.0

        device = reading.place.device
        self.on_host &= device == "cpu"
        if not (gpus or self.on_host) or not self._open(device):
            return None
        reader, spent = self._readers[device], 0.0
        if reader is None or not reading.left:
            self._reading = None
            if reading.left and parameter.kind.is_weight:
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
                    if reader := open_reader(device):
                        self._readers[device] = reader
                    else:
                        del self._readers[device]
                except UnsupportedError as error:
                    self.refusal = str(error)
                    error.skip()
        return device in self._readers
