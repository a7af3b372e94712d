"""Probes of tensors in host memory."""

import importlib.util
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from tensortap._base.forks import around_fork
from tensortap._base.guard import guard
from tensortap._core.step import Step
from tensortap.tensors.probes import record, reference
from tensortap.tensors.probes.layout import DType, View
from tensortap.tensors.probes.record import Probe, Records
from tensortap.tensors.slots import Slot, Slots

Repeat: TypeAlias = Callable[[Step, int, int], None]  # takes a step, an address and a tick

# A dtype's entry is the NumPy reference until Numba's kernel replaces it.
_kernels: dict[DType, Probe] = {}
# The kernel within Numba's probe, or None if the attempt to compile it gave none.
_compiled: dict[DType, Callable[..., None] | None] = {}
compiling = threading.Lock()
# A child that is forked in the middle of a compile would wait for ever on this and Numba's locks.
around_fork(before=compiling.acquire, in_parent=compiling.release, in_child=compiling.release)


def _compile(dtype: DType) -> None:
    if dtype in _compiled:
        return
    with compiling:
        if dtype not in _compiled:
            _kernels[dtype] = reference.probe_for(dtype)
            if importlib.util.find_spec("numba"):
                with guard:
                    from tensortap.tensors.probes import cpu

                    _kernels[dtype] = cpu.probe_for(dtype)
                    _compiled[dtype] = cpu.kernel_for(dtype)
            _compiled.setdefault(dtype, None)


def _compile_in_background(dtype: DType) -> Probe:
    meanwhile = _kernels.setdefault(dtype, reference.probe_for(dtype))
    threading.Thread(target=_compile, args=(dtype,), name="numba-compile", daemon=True).start()
    return meanwhile


class _Table:
    """Records that can be copied and cleared without NumPy, whose code is cold after a step."""

    def __init__(self, capacity: int) -> None:
        self.memory = bytearray(capacity * record.BYTES)
        self.records = _as_records(self.memory)


class _Ready:
    """A readback that has arrived from the start."""

    __slots__ = ("_memory", "form")
    may_wait = True

    def __init__(self, memory: bytearray) -> None:
        self._memory, self.form = memory, len(memory)

    def glance(self) -> bool:
        return not record.any_flagged(self._memory)

    def records(self) -> Records:
        return _as_records(self._memory)

    def heads(self, alike: Sequence[Self]) -> Records:
        whole = _as_records(bytearray().join([one._memory for one in alike]))
        return whole.reshape(len(alike), -1, record.WORDS)[..., : record.HEAD].copy()

    def release(self) -> None:
        pass


def _as_records(memory: bytearray) -> Records:
    return np.frombuffer(memory, np.uint64).reshape(-1, record.WORDS)


class HostDevice:
    """Runs one watch's probes at once, on tensors in host memory."""

    def __init__(self, slots: Slots) -> None:
        self._capacity = slots.capacity
        self._free = [_Table(slots.capacity)]  # a table for each step that is open at once

    def prepare(self, dtypes: Iterable[DType]) -> None:
        for dtype in dtypes:
            _compile(dtype)

    def begin(self, step: Step) -> None:
        pass

    def probe(self, step: Step, view: View, slot: Slot, tick: int) -> None:
        if step.checked:
            records = (step.tables.get(self) or self._lend_table(step)).records
            kernel = _kernels.get(view.dtype) or _compile_in_background(view.dtype)
            rows = step.live_rows
            kernel(view.address, view.layout, records, slot.index, rows, slot.low, slot.high, tick)

    def repeater(self, view: View, slot: Slot) -> Repeat | None:
        """A shorter way to probe a tensor that is like `view`, but lies elsewhere."""
        kernel, shape = _compiled.get(view.dtype), view.shape
        rows, _, row_size, _, dense = view.layout
        if kernel is None or not dense:
            return None

        def repeat(step: Step, address: int, tick: int) -> None:
            slot.shape = shape
            if step.checked:
                records = (step.tables.get(self) or self._lend_table(step)).records
                index, live = slot.index, step.live_rows
                kernel(address, 0, rows, row_size, records, index, live, slot.low, slot.high, tick)

        return repeat

    def end(self, step: Step, used: int) -> list[Any]:
        table = step.tables.pop(self, None)
        if table is None:
            return []
        size = used * record.BYTES
        filled = table.memory[:size]
        table.memory[:size] = bytes(size)
        self._free.append(table)
        return [_Ready(filled)]

    def wait(self) -> None:
        pass

    def _lend_table(self, step: Step) -> _Table:
        try:
            table = self._free.pop()
        except IndexError:
            table = _Table(self._capacity)
        step.tables[self] = table
        return table
