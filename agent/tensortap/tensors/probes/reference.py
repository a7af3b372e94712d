"""The probe in plain float64 NumPy: the yardstick for the others, and the fallback for Numba."""

import functools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap.tensors.probes import record
from tensortap.tensors.probes.layout import DType, Layout

_CHUNK = 2**15  # elements widened at a time, so that the temporaries stay in cache
_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8", "bool": "uint8"}


def probe_for(dtype: DType) -> record.Probe:
    return functools.partial(_probe, dtype)


def _probe(
    dtype: DType,
    address: int,
    layout: Layout,
    records: record.Records,
    slot: int,
    live_rows: int,
    low: float,
    high: float,
    tick: int,
) -> None:
    words = records[slot]
    sums = words.view(np.float64)
    sums[record.PROBES] += 1
    _keep_max(words, record.ROWS, layout.rows)
    _keep_max(words, record.FIRST, tick ^ record.ONES)
    if layout.rows * layout.row_size == 0:
        return

    stored = _view(address, layout, dtype)
    live, padding = np.split(stored, [min(max(live_rows, 0), layout.rows)])
    with np.errstate(all="ignore"):  # widening a signalling NaN would warn
        for first_row, chunk in _chunks(live):
            exact = _decode(chunk, dtype)
            values = exact.astype(np.float64, copy=False)
            _add(words, exact, values, dtype)
            within = (low <= values) & (values <= high)
            if not within.all():
                _flag(words, first_row + np.flatnonzero(~within.all(axis=1)), tick)
        if dtype.floating:
            for _, chunk in _chunks(padding):
                sums[record.PADDING] += np.count_nonzero(~np.isfinite(_decode(chunk, dtype)))


def _view(address: int, layout: Layout, dtype: DType) -> NDArray[Any]:
    shape, strides = zip((layout.rows, layout.row_stride), *layout.inner, strict=True)
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": np.dtype(_BITS.get(dtype.name, dtype.name)).str,
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _chunks(rows: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Runs of whole rows, or pieces of one long row, each with the index of its first row."""
    step = _CHUNK // math.prod(rows.shape[1:])
    if step:
        for first in range(0, len(rows), step):
            yield first, rows[first : first + step]
    else:
        for index, row in enumerate(rows):
            for _, piece in _chunks(row):
                yield index, piece[np.newaxis]


def _decode(chunk: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """One line a row, in float64 or, as that cannot hold them all, int64."""
    chunk = chunk.reshape(len(chunk), -1)
    match dtype.name:
        case "int64":
            return chunk
        case "bool":
            chunk = chunk != 0
        case "bfloat16":
            chunk = (chunk.astype(np.uint32) << 16).view(np.float32)
        case "float8_e5m2":
            chunk = (chunk.astype(np.uint16) << 8).view(np.float16)
        case "float8_e4m3fn":
            chunk = _e4m3_values().take(chunk)
    return chunk.astype(np.float64)


@functools.cache
def _e4m3_values() -> NDArray[np.float64]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitude = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    magnitude[-1] = np.nan
    return np.concatenate([magnitude, -magnitude])


def _add(
    words: NDArray[np.uint64], exact: NDArray[Any], values: NDArray[np.float64], dtype: DType
) -> None:
    sums = words.view(np.float64)
    sums[record.COUNT] += values.size
    sums[record.ZEROS] += np.count_nonzero(values == 0)
    finite = np.isfinite(values)
    if not finite.all():
        sums[record.NAN] += np.count_nonzero(np.isnan(values))
        sums[record.POSINF] += np.count_nonzero(values == np.inf)
        sums[record.NEGINF] += np.count_nonzero(values == -np.inf)
        exact = values = values[finite]
        if not values.size:
            return

    _keep_max(words, record.LOW, record.key_of(exact.min().item(), dtype) ^ record.ONES)
    _keep_max(words, record.HIGH, record.key_of(exact.max().item(), dtype))
    if dtype.name == "float64":
        magnitude = np.abs(values)
        large, small = magnitude > record.LARGE, magnitude < record.SMALL
        scaled = values[large] / record.SCALE
        sums[record.SUM_LARGE] += scaled.sum()
        sums[record.SQUARES_LARGE] += np.square(scaled).sum()
        sums[record.SUM] += values[small].sum()
        sums[record.SQUARES_SMALL] += np.square(values[small] * record.SCALE).sum()
        values = values[~(large | small)]
    sums[record.SUM] += values.sum()
    sums[record.SQUARES] += np.square(values).sum()


def _flag(words: NDArray[np.uint64], rows: NDArray[np.intp], tick: int) -> None:
    bits = np.zeros(record.LAST_ROW + 1, np.bool_)
    bits[np.minimum(rows, record.LAST_ROW)] = True
    words[record.FLAGS :] |= np.packbits(bits, bitorder="little").view(np.uint64)
    _keep_max(words, record.FIRST_FLAGGED, tick ^ record.ONES)


def _keep_max(words: NDArray[np.uint64], index: int, value: int) -> None:
    words[index] = max(int(words[index]), value)
