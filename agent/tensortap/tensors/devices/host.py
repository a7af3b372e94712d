"""Probes of tensors in host memory."""

import importlib.util
import os
import threading
from collections.abc import Iterable
from typing import Any

from tensortap._guard import guard
from tensortap.tensors.kernels import record, reference
from tensortap.tensors.kernels.dtypes import DType
from tensortap.tensors.kernels.record import Probe, Records
from tensortap.tensors.slots import Slot, Slots
from tensortap.tensors.step import Step
from tensortap.tensors.views import View

# A dtype's entry is the NumPy reference until Numba's kernel replaces it.
_kernels: dict[DType, Probe] = {}
_attempted: set[DType] = set()
_compiling = threading.Lock()
# A child that is forked in the middle of a compile would wait for ever on this and Numba's locks.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def _compile(dtype: DType) -> None:
    if dtype in _attempted:
        return
    with _compiling:
        if dtype not in _attempted:
            _kernels[dtype] = reference.probe_for(dtype)
            if importlib.util.find_spec("numba"):
                with guard:
                    from tensortap.tensors.kernels import cpu

                    _kernels[dtype] = cpu.probe_for(dtype)
            _attempted.add(dtype)


def _compile_in_background(dtype: DType) -> Probe:
    meanwhile = _kernels.setdefault(dtype, reference.probe_for(dtype))
    threading.Thread(target=_compile, args=(dtype,), name="numba-compile", daemon=True).start()
    return meanwhile


class _Ready:
    def __init__(self, table: Records) -> None:
        self.table = table

    def records(self) -> Records:
        return self.table


class HostDevice:
    def __init__(self, slots: Slots) -> None:
        self._capacity = slots.capacity
        self._free = [record.empty(slots.capacity)]  # a table for each step that is open at once

    def prepare(self, dtypes: Iterable[DType]) -> None:
        for dtype in dtypes:
            _compile(dtype)

    def begin(self, step: Step) -> None:
        pass

    def probe(self, step: Step, view: View, slot: Slot, tick: int) -> None:
        if not step.checked:
            return
        table = step.tables.get(self)
        if table is None:
            try:
                table = self._free.pop()
            except IndexError:
                table = record.empty(self._capacity)
            step.tables[self] = table
        kernel = _kernels.get(view.dtype) or _compile_in_background(view.dtype)
        kernel(
            view.address, view.layout, table, slot.index, step.live_rows, slot.low, slot.high, tick
        )

    def end(self, step: Step, used: int) -> list[Any]:
        table = step.tables.pop(self, None)
        if table is None:
            return []
        filled = table[:used]
        records = filled.copy()
        filled.fill(0)
        self._free.append(table)
        return [_Ready(records)]

    def wait(self) -> None:
        pass
