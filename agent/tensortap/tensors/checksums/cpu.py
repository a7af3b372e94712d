"""The checksum for host memory, compiled by Numba. It runs at the speed of memory.

It keeps the GIL, so that no Python thread can resize a storage while it is being read.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from tensortap.tensors.checksums import reference
from tensortap.tensors.checksums.reference import BLOCK_BYTES, LANES, Region
from tensortap.tensors.probes.cpu_simd import OPTIONS, pointer, subroutine

_LANE_KEYS = reference.LANE_KEYS.astype(np.uint32)
_SEED, _MIX_1, _MIX_2 = map(np.uint64, (reference.SEED, reference.MIX_1, reference.MIX_2))
_u64 = types.uint64


@functools.cache
def kernel() -> Callable[[Region, int, int], int]:
    """Compile, or load from Numba's cache, what does the same as `checksum.reference`."""
    if numba.config.DISABLE_JIT:
        return reference.reference
    blocks = _compiled(_of_blocks, "u8(i8, i8, i8)")
    units = _compiled(_of_units, "u8(i8, i8, i8, i8, i8, UniTuple(UniTuple(i8, 3), 4))")

    def run(region: Region, start: int, stop: int) -> int:
        address, position, unit, _, dimensions = region
        if dimensions:
            return int(units(address, position, unit, start, stop, tuple(map(tuple, dimensions))))
        return int(blocks(address, start, stop))

    return run


def _compiled(function: Callable[..., Any], signature: str) -> Any:
    try:
        dispatcher = numba.njit(signature, cache=True, **OPTIONS)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # There is nowhere to write, the disk is full, or a crash cut a cache file short.
        dispatcher = numba.njit(signature, **OPTIONS)(function)
    return dispatcher.get_overload(dispatcher.signatures[0])


@subroutine
def _block_key(block: int) -> Any:
    x = _u64(block + 1) * _SEED
    x = (x ^ (x >> _u64(30))) * _MIX_1
    x = (x ^ (x >> _u64(27))) * _MIX_2
    return (x ^ (x >> _u64(31))) | _u64(1)


def _of_blocks(address: int, start: int, stop: int) -> Any:
    total = _u64(0)
    # Four distant blocks at a time, since one core fetches several streams faster than one.
    quarter = (stop - start) // 4
    gap = quarter * LANES
    for block in range(start, start + quarter):
        words = pointer(address + block * BLOCK_BYTES, types.uint32)
        a = b = c = d = _u64(0)
        for lane in range(LANES):
            key = _u64(_LANE_KEYS[lane])
            a += _u64(words[lane]) * key
            b += _u64(words[lane + gap]) * key
            c += _u64(words[lane + 2 * gap]) * key
            d += _u64(words[lane + 3 * gap]) * key
        total += a * _block_key(block) + b * _block_key(block + quarter)
        total += c * _block_key(block + 2 * quarter) + d * _block_key(block + 3 * quarter)
    for block in range(start + 4 * quarter, stop):
        words = pointer(address + block * BLOCK_BYTES, types.uint32)
        a = _u64(0)
        for lane in range(LANES):
            a += _u64(words[lane]) * _u64(_LANE_KEYS[lane])
        total += a * _block_key(block)
    return total


def _of_units(address: int, origin: int, unit: int, start: int, stop: int, dimensions: Any) -> Any:
    total = _u64(0)
    size, stride, step = dimensions[0]
    while start < stop:
        at, position, rest = address, origin, start
        for dimension in dimensions:
            at += rest % dimension[0] * dimension[1]
            position += rest % dimension[0] * dimension[2]
            rest //= dimension[0]
        run = min(size - start % size, stop - start)
        for _ in range(run):
            if unit == 4:
                value = _u64(pointer(at, types.uint32)[0])
            elif unit == 2:
                value = _u64(pointer(at, types.uint16)[0])
            else:
                value = _u64(pointer(at, types.uint8)[0])
            key = _u64(_LANE_KEYS[(position >> 2) & (LANES - 1)])
            total += (value << _u64((position & 3) * 8)) * key * _block_key(position // BLOCK_BYTES)
            at += stride
            position += step
        start += run
    return total
