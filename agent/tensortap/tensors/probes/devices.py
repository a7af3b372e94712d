"""Runs probes where the tensors are, and brings a step's records to the host."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from tensortap._core.step import Step
from tensortap.tensors.probes import record
from tensortap.tensors.probes.cuda import CudaDevice, open_driver
from tensortap.tensors.probes.host import HostDevice
from tensortap.tensors.probes.layout import DType, UnsupportedError, View
from tensortap.tensors.probes.record import Records
from tensortap.tensors.slots import Slot, Slots

# Stamps every probe, so that a record itself says when it ran, even under graph replay.
ticks = itertools.count(1)


class Readback(Protocol):
    quiet: bool  # already known to hold no flagged row

    def records(self) -> Records | None:
        """None until they have arrived. Never calls CUDA, so any thread may ask."""


class Device(Protocol):
    def prepare(self, dtypes: Iterable[DType]) -> None:
        """Compile, load and test the kernels for `dtypes` now."""

    def begin(self, step: Step) -> None: ...

    def probe(self, step: Step, view: View, slot: Slot, tick: int) -> None: ...

    def end(self, step: Step, used: int) -> list[Readback]:
        """Start reading, and clear, the first `used` records of the step's tables."""

    def wait(self) -> None:
        """Block until the caller's earlier work on this device is done."""


class Devices:
    """The devices of one set of slots."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._lock = threading.RLock()
        self._refused: dict[str, str] = {}
        self.opened: dict[str, Device] = {}

    def open(self, name: str) -> Device:
        """The first call for a GPU allocates and compiles."""
        with self._lock:
            if name in self._refused:
                raise UnsupportedError(self._refused[name])
            if name not in self.opened:
                device = HostDevice(self._slots) if name == "cpu" else self._open_gpu(name)
                self.opened = {**self.opened, name: device}  # other threads may be iterating
            return self.opened[name]

    def _open_gpu(self, name: str) -> Device:
        # Stays if anything below fails, so that no later step pays for another attempt.
        self._refused[name] = f"cannot read tensors on {name}: its tables could not be set up"
        try:
            driver = open_driver(name)
            device = None if driver.capturing() else CudaDevice(driver, self._slots)
        except UnsupportedError as error:
            self._refused[name] = str(error)
            raise
        del self._refused[name]
        if device is None:
            raise UnsupportedError(f"cannot start reading tensors on {name} during graph capture")
        return device

    def end(self, step: Step, used: int) -> list[Readback]:
        return [readback for device in self.opened.values() for readback in device.end(step, used)]


def gather(readbacks: list[Readback]) -> Records | None:
    """All tables of a step as one, once all have arrived. Call it no more after that."""
    tables = []
    for readback in readbacks:
        if (table := readback.records()) is None:
            return None
        tables.append(table)
    for table in tables[1:]:
        record.merge(tables[0], table)
    return tables[0] if tables else record.empty(0)


class ReadbackQueue:
    """The steps whose records are on their way from a device, in order.

    Whichever thread finds that a step's records have arrived passes them on, and holds `lock`
    meanwhile. Nothing here calls CUDA.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[list[Readback], Callable[[Records], None]]] = deque()
        self.lock = threading.RLock()

    def add(self, readbacks: list[Readback], receive: Callable[[Records], None]) -> int:
        """Return how many steps are waiting."""
        self._waiting.append((readbacks, receive))
        return len(self._waiting)

    def poll(self) -> bool:
        """Return whether nothing is left."""
        with self.lock:
            while self._waiting and (records := gather(self._waiting[0][0])) is not None:
                self._waiting.popleft()[1](records)
            return not self._waiting

    def wait(self, deadline: float) -> bool:
        while not self.poll():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        return True

    def after_fork(self) -> None:
        """The parent will send what is waiting."""
        self._waiting.clear()
        self.lock = threading.RLock()
