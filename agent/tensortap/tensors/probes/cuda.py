"""A GPU's tables: which one a probe writes to, and how the host learns what it holds.

Only the model's own threads call CUDA here. The background thread sees a `Readback`, which reads
pinned memory through NumPy.

A watch's tables grow with its number of modules. Its ring of readbacks takes about 9 MB of pinned
memory.
"""

import contextlib
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from tensortap._base.guard import count, reraise_interruption
from tensortap._core.step import Step
from tensortap.tensors.probes import record
from tensortap.tensors.probes.known_answers import last_line
from tensortap.tensors.probes.layout import DTYPES, DType, UnsupportedError, View
from tensortap.tensors.probes.record import BYTES, FLAGGED, HEAD, SEAL, WORDS, Records
from tensortap.tensors.slots import Role, Slot, Slots

if TYPE_CHECKING:
    from tensortap.tensors.probes.cuda_driver import Driver


_LEAST_TRITON = (3, 4)


def open_driver(device: str) -> "Driver":
    """With whichever Triton torch has brought. Raises UnsupportedError if that cannot serve."""
    try:
        import triton

        if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) >= _LEAST_TRITON:
            from tensortap.tensors.probes import cuda_driver

            return cuda_driver.driver_for(device)
        why = f"they need Triton 3.4, which comes with torch 2.8, and this is {triton.__version__}"
    except Exception as error:  # noqa: BLE001 - also a missing C compiler, or an unknown GPU
        reraise_interruption(error)
        why = f"Triton is missing or cannot start ({last_line(error)})"
    raise UnsupportedError(f"probes and checksums are turned off on {device}: {why}")


# Odd and irregular, so that neither an old record nor a half-written one adds up to a new seal.
_SEAL_STEP = 0x2545F4914F6CDD1D
_UNWRITTEN = 1  # the mark of a free record in the ring, which no device writes


class Readback:
    """Records on their way. They have arrived once each one's words add up to the seal."""

    __slots__ = ("_records", "_ring", "_seal", "_start", "_stop", "arrived", "form", "may_wait")

    def __init__(self, ring: "Ring", start: int, stop: int, seal: int, *, may_wait: bool) -> None:
        self._ring, self._start, self._stop, self._seal = ring, start, stop, seal
        self._records: Records | None = None
        self.form, self.may_wait, self.arrived = (ring, stop - start), may_wait, False

    def glance(self) -> bool | None:
        """Each record has a program of its own, so they arrive in any order."""
        if self.arrived or self._start == self._stop:
            return False
        marks = self._ring.marks[self._start : self._stop].tobytes()
        return None if _UNWRITTEN in marks else FLAGGED not in marks

    def records(self) -> Records | None:
        if not self.arrived and self.glance() is not None:
            # First the copy, so that what we check is what we keep.
            copy = self._ring.records[self._start : self._stop].copy()
            if (copy.sum(axis=1) == self._seal).all():
                copy[:, SEAL] = 0
                self._records = copy
                self.release()
        return self._records

    def heads(self, alike: Sequence[Self]) -> Records | None:
        starts = np.array([one._start for one in alike])
        heads = self._ring.records[starts[:, None] + np.arange(self._stop - self._start), :HEAD]
        seals = np.array([one._seal for one in alike], np.uint64)
        if (heads.sum(axis=2) != seals[:, None]).any() or heads[..., record.FIRST_FLAGGED].any():
            return None
        heads[..., SEAL] = 0
        return heads

    def release(self) -> None:
        self.arrived = True
        self._ring.free(self._start, self._stop)


class Ring:
    """Pinned memory that readbacks take in turn. Reserving avoids NumPy, whose code is cold."""

    def __init__(self, pinned: NDArray[np.uint64], capacity: int) -> None:
        records = pinned.reshape(-1, WORDS)
        self._waste, self.records = records[:capacity], records[capacity:]
        self._address = self.records.ctypes.data
        self.marks = self.records.data.cast("B")[record.MARKS]
        self.busy = bytearray(len(self.records))
        self._quarter = max(len(self.records) // 4, 1)
        self._next = self._seal = 0
        self.free(0, len(self.records))

    def free(self, start: int, stop: int) -> None:
        self.marks[start:stop] = bytes((_UNWRITTEN,)) * (stop - start)
        self.busy[start:stop] = bytes(stop - start)  # last, since another thread may then take them

    def reserve(self, size: int) -> tuple[Readback | None, int, int]:
        """A readback of `size` records, the address to write them to, and their seal.

        When the GPU is a whole ring behind the host there is no readback, and the records go
        to waste: the worker never waits for us.
        """
        seal = self._seal = (self._seal + _SEAL_STEP) % 2**63
        start = self._next if self._next + size <= len(self.busy) else 0
        stop = start + size
        if self.busy.find(1, start, stop) >= 0:
            return None, self._waste.ctypes.data, seal
        self.busy[start:stop] = b"\1" * size
        # So records that have arrived never take more than a quarter of the room.
        may_wait = self._next // self._quarter == stop // self._quarter
        self._next = stop
        readback = Readback(self, start, stop, seal, may_wait=may_wait)
        return readback, self._address + start * BYTES, seal


_TABLES = 16  # how many (step, stream) pairs can be open at once
_RING_RECORDS = 8192
_OFF = -1  # as a count of live rows
_USUAL = [DTYPES[name] for name in ("float32", "float16", "bfloat16")]

# A graph keeps the addresses that it captured, and nothing tells us when the last one is gone.
_in_graphs: list["CudaDevice"] = []


@dataclass(slots=True, eq=False)
class _Table:
    """Device memory with a record for each slot, which one step's probes add to."""

    address: int
    control: int  # the address of its count of live rows, which its slots' bounds follow
    live_rows: int = 0
    bounds_version: int = -1
    stream: int | None = None
    last_read: Readback | None = None


class CudaDevice:
    """Launches one watch's probes on a GPU, and has each step's tables copied to the host."""

    def __init__(self, driver: "Driver", slots: Slots) -> None:
        self._driver, self._slots = driver, slots
        driver.kernels.require_probe(_USUAL[0])  # and so the kernels that every probe relies on
        records, control = slots.capacity * WORDS, slots.capacity * 2 + 1
        words = -(-(records + control) // WORDS) * WORDS
        self._memory, address = driver.allocate((_TABLES + 1) * words)
        starts = range(address, address + (_TABLES + 1) * words * 8, words * 8)
        # Graphs are captured on one stream and replayed on another, so they have their own table.
        self._graph_table, *self._free = (_Table(at, at + records * 8) for at in starts)
        self._has_graphs = False
        self._stream: int | None = None  # of the latest table that was read
        self._bounds = driver.allocate_pinned(slots.capacity * 2).view(np.float64)
        self._bounds_address = self._bounds.ctypes.data
        ring_records = max(_RING_RECORDS, 8 * slots.capacity)
        self._ring = Ring(driver.allocate_pinned(ring_records * WORDS), slots.capacity)
        self._lock = threading.RLock()
        self._configure(self._graph_table, _OFF, driver.stream())
        driver.wait()  # other streams may use the tables from here on
        if slots.capacity > 1:
            with contextlib.suppress(UnsupportedError):  # which is said if the dtype is ever used
                self.prepare(_USUAL)

    def prepare(self, dtypes: Iterable[DType]) -> None:
        refusal = None
        for dtype in dtypes:
            try:
                self._driver.kernels.require_probe(dtype)
            except UnsupportedError as error:
                refusal = error
        if refusal:
            raise refusal

    def begin(self, step: Step) -> None:
        if not step.checked and self._graph_table.live_rows == _OFF:
            return
        if self._has_graphs and not self._driver.failed and not self._driver.capturing():
            live_rows = step.live_rows if step.checked else _OFF
            self._configure(self._graph_table, live_rows, stream := self._driver.stream())
            if step.checked:
                # A step that is known to replay has this table to itself. So its other probes on
                # that stream can use it too, which saves a launch and a readback.
                step.tables[self, stream if step.graph else None] = self._graph_table

    def probe(self, step: Step, view: View, slot: Slot, tick: int) -> None:
        driver = self._driver
        if driver.failed:
            raise UnsupportedError(f"cannot read tensors on {view.device} after a CUDA error")
        capturing = driver.capturing()
        if (fault := driver.kernels.faults.get(view.dtype)) != "":
            if fault is None and (capturing or slot.point.role != Role.OBSERVED):
                raise UnsupportedError(
                    f"no kernel for {view.dtype.name} on {view.device} was compiled in warm-up"
                )
            driver.kernels.require_probe(view.dtype)
        stream = driver.stream()
        if capturing:
            step.captured = True
            if slot.temporary:
                return
            if not self._has_graphs:
                self._has_graphs = True
                _in_graphs.append(self)
            table = self._graph_table
        elif step.checked:
            table = step.tables.get((self, stream)) or self._lease(step, stream)
            self._configure(table, step.live_rows, stream)
        else:
            return
        out, bounds = table.address + slot.index * WORDS * 8, table.control + 8 + slot.index * 16
        driver.probe(view, out, table.control, bounds, tick, stream)

    def end(self, step: Step, used: int) -> list[Any]:
        readbacks = []
        for key in tuple(step.tables):
            if type(key) is not tuple or key[0] is not self:
                continue
            table, stream = step.tables.pop(key), key[1]
            if self._driver.failed:
                continue
            with self._lock:
                readback, address, seal = self._ring.reserve(used)
                table.last_read = readback
                if table is self._graph_table:
                    on = self._driver.stream() if stream is None else stream
                    # Off until the next step, or a stray replay would be blamed on its requests.
                    table.live_rows = _OFF
                    self._driver.collect(table.address, address, seal, table.control, used, on)
                else:
                    self._driver.collect(table.address, address, seal, 0, used, stream)
                    self._free.append(table)
                    if readback and stream != self._stream:  # It may need another's table.
                        self._stream, readback.may_wait = stream, False
            if readback:
                readbacks.append(readback)
            else:
                count("tensors.steps_unread")
                step.checked = False
        return readbacks

    def wait(self) -> None:
        self._driver.wait()

    def _lease(self, step: Step, stream: int) -> _Table:
        with self._lock:
            for table in reversed(self._free):
                # Stream order protects it on its own stream; elsewhere it must have been cleared.
                if table.stream in (stream, None) or (table.last_read and table.last_read.arrived):
                    break
            else:
                raise UnsupportedError(f"more than {_TABLES} steps and streams are open on one GPU")
            self._free.remove(table)
        table.stream = stream
        step.tables[self, stream] = table
        return table

    def _configure(self, table: _Table, live_rows: int, stream: int) -> None:
        version, words = self._slots.version, 0
        if table.bounds_version != version:
            # A copy that is still in flight may see these newer bounds, which does no harm.
            self._bounds[:] = self._slots.bounds.ravel()
            words = 2 * max(self._slots.used, 1)
        elif table.live_rows == live_rows:
            return
        self._driver.configure(table.control, live_rows, self._bounds_address, words, stream)
        table.live_rows, table.bounds_version = live_rows, version
