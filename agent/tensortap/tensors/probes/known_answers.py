"""Tests each GPU kernel on its own device, against the NumPy reference, before it is used.

A kernel that a compiler or a GPU gets wrong would raise false alarms, or hide true ones. The first
launch also compiles and loads it, so no step has to.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensortap._base.guard import reraise_interruption
from tensortap.tensors.checksums import reference as checksum
from tensortap.tensors.probes import record, reference
from tensortap.tensors.probes.layout import DType, UnsupportedError, View, layout_of
from tensortap.tensors.probes.record import WORDS
from tensortap.tensors.stats import decode

if TYPE_CHECKING:
    from tensortap.tensors.probes.cuda_driver import Driver

# Several programs for every dtype, and a remainder that fills no vector.
_ROWS, _LIVE_ROWS, _ROW_SIZE = 5, 4, 2803
_BOUNDS = (-100.0, 100.0)
_SEAL, _TICK = 0x5EA1, 7
_TOLERANCE = 1e-4
# For the types that NumPy lacks, as bits: ordinary values, then a large one, NaN and an infinity.
_BITS = {
    "bfloat16": ("u2", (0, 0x3F80, 0xC020, 0x3E00), (0x4380, 0x7FC0, 0xFF80)),
    "float8_e4m3fn": ("u1", (0, 0x38, 0xC2, 0x20), (0x78, 0x7F, 0xFF)),
    "float8_e5m2": ("u1", (0, 0x3C, 0xC1, 0x30), (0x5C, 0x7E, 0xFC)),
}


class Kernels:
    """The kernels of one GPU that have been tried. A `require` waits for it the first time."""

    def __init__(self, driver: "Driver", device: str) -> None:
        self._driver, self._device = driver, device
        self.faults: dict[DType | None, str] = {}  # empty text for a pass; None for the checksums

    def require_probe(self, dtype: DType) -> None:
        test = functools.partial(_probes_are_right, self._driver, dtype)
        self._require(dtype, f"the {dtype.name} probe", test)

    def require_checksums(self) -> None:
        self._require(None, "the checksum", functools.partial(_checksums_are_right, self._driver))

    def _require(self, key: DType | None, kernel: str, is_right: Callable[[], bool]) -> None:
        if key not in self.faults:
            try:
                fault = "" if is_right() else "it failed its known-answer test"
            except Exception as error:  # noqa: BLE001 - a compiler may raise anything
                reraise_interruption(error)
                fault = f"it cannot run ({last_line(error)})"
            self.faults[key] = fault and f"{kernel} is turned off on {self._device}: {fault}"
        if self.faults[key]:
            raise UnsupportedError(self.faults[key])


def last_line(error: Exception) -> str:
    """Triton's errors begin with the kernel's source."""
    return f"{type(error).__name__}: " + str(error).strip().rpartition("\n")[2]


def _probes_are_right(driver: "Driver", dtype: DType) -> bool:
    """Both variants, with the kernels that set their bounds and fetch their records."""
    values, size, on = _sample(dtype), dtype.size, driver.stream()
    dense = layout_of(values.shape, values.strides, size)
    strided = layout_of((_ROWS, 100), (_ROW_SIZE * size, 2 * size), size)
    _values, address = driver.upload(values)
    _table, table = driver.allocate(3 * WORDS)
    control, bounds = table + 2 * WORDS * 8, driver.allocate_pinned(2)
    bounds.view(np.float64)[:] = _BOUNDS
    driver.configure(control, _LIVE_ROWS, bounds.ctypes.data, 2, on)
    expected, probe = record.empty(2), reference.probe_for(dtype)
    for slot, layout in enumerate((dense, strided)):
        view = View(address, dtype, layout, "", ())
        driver.probe(view, table + slot * WORDS * 8, control, control + 8, _TICK, on)
        probe(values.ctypes.data, layout, expected, slot, _LIVE_ROWS, *_BOUNDS, _TICK)
    found = _fetch(driver, table, 2)
    return found is not None and all(map(functools.partial(_agree, dtype), found, expected))


def _sample(dtype: DType) -> NDArray[Any]:
    """Ordinary rows, for the quick pass, and then a live one and padding that are not."""
    stored: str
    usual: tuple[float, ...]
    unusual: tuple[float, ...]
    if dtype.name in _BITS:
        stored, usual, unusual = _BITS[dtype.name]
    elif dtype.floating:
        stored, usual, unusual = dtype.name, (0, 1, -2.5, 0.125), (256, math.nan, -math.inf)
    else:
        stored, usual, unusual = dtype.name, (0, 1, 3, 7), (101, 110, 127)
    values = np.resize(np.array(usual, stored), (_ROWS, _ROW_SIZE))
    values[_LIVE_ROWS - 1 :, 10:16:2] = unusual
    return values


def _agree(dtype: DType, found: NDArray[np.uint64], expected: NDArray[np.uint64]) -> bool:
    got, want = decode(found, dtype), decode(expected, dtype)
    sums = [(got.mean, want.mean), (got.l2norm, want.l2norm)]
    return (
        replace(got, mean=want.mean, l2norm=want.l2norm) == want
        and all(math.isclose(one or 0, other or 0, rel_tol=_TOLERANCE) for one, other in sums)
        and np.array_equal(found[record.ROWS :], expected[record.ROWS :])
    )


def _checksums_are_right(driver: "Driver") -> bool:
    """Whole blocks with a remainder, and strided units of each size."""
    size = 9 * checksum.BLOCK_BYTES + 3
    data = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    forms = [((size,), (1,), 1), *(((37, 31), (unit, 40 * unit), unit) for unit in (1, 2, 4))]
    _data, address = driver.upload(data)
    _table, table = driver.allocate(WORDS)
    expected = record.empty(1)
    for word, form in enumerate(forms, record.SEAL + 1):
        for region in checksum.regions(address, *form, on_host=False):
            half = region.units // 2
            for start, stop in ((0, half), (half, region.units)):
                driver.checksum(region, start, stop, table + word * 8, driver.stream())
        on_host = checksum.regions(data.ctypes.data, *form, on_host=True)
        total = sum(checksum.reference(region, 0, region.units) for region in on_host)
        expected[0, word] = total % checksum.MODULUS
    found = _fetch(driver, table, 1)
    return found is not None and np.array_equal(found, expected)


def _fetch(driver: "Driver", table: int, count: int) -> record.Records | None:
    """None unless the records arrive sealed, and leave their table empty."""
    first, second = driver.allocate_pinned(2 * count * WORDS).reshape(2, count, WORDS)
    for target in (first, second):
        driver.collect(table, target.ctypes.data, _SEAL, 0, count, driver.stream())
    driver.wait()
    sealed = all((target.sum(axis=1) == _SEAL).all() for target in (first, second))
    first[:, record.SEAL] = second[:, record.SEAL] = 0
    return first if sealed and not second.any() else None
