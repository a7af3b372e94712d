"""Runs probes where the tensors are, and brings a step's records to the host."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, Protocol, Self, TypeVar

from tensortap._core.step import Step
from tensortap.tensors.probes import record
from tensortap.tensors.probes.cuda import CudaDevice, open_driver
from tensortap.tensors.probes.host import HostDevice
from tensortap.tensors.probes.layout import DType, UnsupportedError, View
from tensortap.tensors.probes.record import Records
from tensortap.tensors.slots import Slot, Slots

# Stamps every probe, so that a record itself says when it ran, even under graph replay.
ticks = itertools.count(1)

# A model's step leaves the caches cold, which makes analysis ten times dearer than in a loop. So
# steps in which no probe flagged a row wait for others, for a few ticks at most.
ANALYZED_TOGETHER = 64

Owner = TypeVar("Owner")


class Readback(Protocol):
    """One table's records, on their way to the host. No method calls CUDA."""

    @property
    def form(self) -> Hashable:
        """Equal for those that `heads` can stack."""

    @property
    def may_wait(self) -> bool:
        """False if their device needs its memory back as soon as they have arrived."""

    def glance(self) -> bool | None:
        """True if they seem to have arrived with no flagged row. None if not yet.

        It is cheap and may err, so only `records` and `heads` give anything to analyse.
        """

    def records(self) -> Records | None:
        """None until they have arrived."""

    def heads(self, alike: Sequence[Self]) -> Records | None:
        """Those of several readbacks, stacked. None unless all have come with no flagged row."""

    def release(self) -> None:
        """Give up their memory, once `heads` has read them."""


class Device(Protocol):
    """Where probes run: the host, or one GPU."""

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


def gather_heads(steps: Sequence[list[Readback]]) -> Records | None:
    """The heads of what `gather` gives for each of several like steps, stacked.

    None, with nothing taken, unless all have arrived with no flagged row.
    """
    stacks: list[Records] = []
    for alike in zip(*steps, strict=True):
        if (stack := alike[0].heads(alike)) is None:
            return None
        stacks.append(stack)
    for readback in itertools.chain(*steps):
        readback.release()
    for stack in stacks[1:]:
        record.merge(stacks[0], stack)
    return stacks[0]


class ReadbackQueue(Generic[Owner]):
    """The steps whose records are on their way from a device, in order.

    Whichever thread finds that a step's records have arrived passes them on, and holds `lock`
    meanwhile. Those that `can_wait` has found quiet go to `receive_quiet` together, as a stack of
    their heads. Nothing here calls CUDA.
    """

    def __init__(
        self,
        receive: Callable[[Owner, Records], object],
        receive_quiet: Callable[[Sequence[Owner], Records], object] | None = None,
    ) -> None:
        self._receive, self._receive_quiet = receive, receive_quiet
        self._quiet: deque[tuple[list[Readback], Owner]] = deque()
        self._coming: deque[tuple[list[Readback], Owner]] = deque()  # all later than those
        self.lock = threading.RLock()

    def add(self, readbacks: list[Readback], owner: Owner) -> None:
        self._coming.append((readbacks, owner))

    def coming(self) -> list[Owner]:
        """Those whose records have not been seen to arrive."""
        return [owner for _, owner in tuple(self._coming)]

    def can_wait(self, latest: list[Readback]) -> bool:
        """Whether `poll` can be put off: what has arrived is not much, and has no flagged row."""
        if not self.lock.acquire(blocking=False):  # Another thread is at it.
            return bool(latest) and all(one.may_wait and one.glance() for one in latest)
        try:
            coming, may_wait = self._coming, True
            while coming:
                if not (readbacks := coming[0][0]):
                    return False
                for readback in readbacks:
                    if not (is_quiet := readback.glance()):
                        return may_wait and is_quiet is None
                    may_wait &= readback.may_wait
                self._quiet.append(coming.popleft())
                may_wait &= len(self._quiet) < ANALYZED_TOGETHER
            return may_wait
        finally:
            self.lock.release()

    def poll(self) -> bool:
        """Return whether nothing is left."""
        with self.lock:
            for waiting in (self._quiet, self._coming):
                while waiting:
                    if waiting is self._quiet and self._take_together():
                        continue
                    if (records := gather(waiting[0][0])) is None:
                        return False
                    self._receive(waiting.popleft()[1], records)
            return True

    def wait(self, deadline: float) -> bool:
        while not self.poll():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        return True

    def after_fork(self) -> None:
        """The parent will send what is waiting."""
        self._quiet.clear()
        self._coming.clear()
        self.lock = threading.RLock()

    def _take_together(self) -> bool:
        """Pass on the first quiet steps, if several are alike, and return whether they were."""
        runs = itertools.groupby(self._quiet, lambda step: [one.form for one in step[0]])
        steps, owners = zip(*next(runs)[1], strict=True)
        if len(steps) < 2 or not self._receive_quiet or (heads := gather_heads(steps)) is None:
            return False
        for _ in steps:
            self._quiet.popleft()
        self._receive_quiet(owners, heads)
        return True
