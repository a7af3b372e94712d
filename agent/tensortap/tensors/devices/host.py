"""Probes of tensors in host memory."""

import importlib.util
import os
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensortap._guard import guard
from tensortap.tensors.kernels import record, reference
from tensortap.tensors.kernels.dtypes import DType
from tensortap.tensors.kernels.record import Probe, Records
from tensortap.tensors.slots import Slot, Slots
from tensortap.tensors.step import Step
from tensortap.tensors.views import View

_RECORD_BYTES = record.WORDS * 8

# A dtype's entry is the NumPy reference until Numba's kernel replaces it.
_kernels: dict[DType, Probe] = {}
_attempted: set[DType] = set()
compiling = threading.Lock()
# A child that is forked in the middle of a compile would wait for ever on this and Numba's locks.
os.register_at_fork(
    before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release
)


def _compile(dtype: DType) -> None:
    if dtype in _attempted:
        return
    with compiling:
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


class _Table:
    """Records that can be copied and cleared without NumPy, whose code is cold after a step."""

    def __init__(self, capacity: int) -> None:
        self.memory = bytearray(capacity * _RECORD_BYTES)
        self.records = _as_records(self.memory)


class _Ready:
    def __init__(self, memory: bytearray) -> None:
        self._memory = memory
        self.quiet = not any(memoryview(memory).cast("Q")[record.FIRST_FLAGGED :: record.WORDS])

    def records(self) -> Records:
        return _as_records(self._memory)


def _as_records(memory: bytearray) -> Records:
    return np.frombuffer(memory, np.uint64).reshape(-1, record.WORDS)


class HostDevice:
    def __init__(self, slots: Slots) -> None:
        self._capacity = slots.capacity
        self._free = [_Table(slots.capacity)]  # a table for each step that is open at once

    def prepare(self, dtypes: Iterable[DType]) -> None:
        for dtype in dtypes:
            _compile(dtype)

    def begin(self, step: Step) -> None:
        pass

    def probe(self, step: Step, view: View, slot: Slot, tick: int, address: int = 0) -> None:
        """With an `address`, probe a tensor that is like `view`, but lies there."""
        own_address, dtype, layout, _, slot.shape = view  # cheaper than its fields by name
        if not step.checked:
            return
        table = step.tables.get(self)
        if table is None:
            try:
                table = self._free.pop()
            except IndexError:
                table = _Table(self._capacity)
            step.tables[self] = table
        kernel = _kernels.get(dtype) or _compile_in_background(dtype)
        at = address or own_address
        kernel(at, layout, table.records, slot.index, step.live_rows, slot.low, slot.high, tick)

    def end(self, step: Step, used: int) -> list[Any]:
        table = step.tables.pop(self, None)
        if table is None:
            return []
        size = used * _RECORD_BYTES
        filled = table.memory[:size]
        table.memory[:size] = bytes(size)
        self._free.append(table)
        return [_Ready(filled)]

    def wait(self) -> None:
        pass
