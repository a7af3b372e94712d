"""Adds a part of a tensor to its checksum, on the device that holds it."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tensortap._guard import guard
from tensortap.tensors.devices import host
from tensortap.tensors.devices.ring import Readback, Ring
from tensortap.tensors.kernels.record import SEAL, WORDS
from tensortap.tensors.views import UnsupportedError
from tensortap.tensors.weights import checksum
from tensortap.tensors.weights.checksum import MODULUS, Region

if TYPE_CHECKING:
    from tensortap.tensors.devices.cuda_driver import Driver

_HOST_BLOCKS, _HOST_UNITS = 2.5e6, 2.5e8  # that a core reads in a second, roughly
_LONGEST_READ = 0.002  # seconds, since it holds the GIL
_FIRST_WORD = SEAL + 1
# A strided unit takes three 64-bit divisions, so it is charged as reading this many bytes.
_STRIDED_BYTES = 64
_LEAST_SECONDS = 2e-5  # a shorter kernel is mostly its launch


@dataclass(slots=True, eq=False)
class Sum:
    value: int = 0

    def add(self, share: int) -> None:
        self.value = (self.value + share) % MODULUS


class Reader(Protocol):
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
    ready = True

    def __init__(self) -> None:
        self._kernel: Callable[[Region, int, int], int] = checksum.reference
        if importlib.util.find_spec("numba"):
            with guard, host.compiling:
                from tensortap.tensors.weights import cpu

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
    """Each read of a slice adds to its own word of one record, which comes back as a step's do.

    Only one slice is ever under way, so slices on different streams cannot meet in the record.
    """

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self._memory, self._record = driver.allocate(WORDS)
        self._ring = Ring(driver.allocate_pinned(2 * WORDS), 1)
        self._totals: list[Sum] = []
        self._readback: Readback | None = None
        driver.prepare_checksums()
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
    try:
        from tensortap.tensors.devices import cuda_driver
    except ImportError as error:
        raise UnsupportedError(f"cannot take checksums on {device}: Triton is missing") from error
    driver = cuda_driver.driver_for(device)
    return None if driver.capturing() else GpuReader(driver)


_host_reader = functools.cache(HostReader)
