"""What a checksum is, and the NumPy reference that computes it.

A tensor's bytes, in row-major order, are read as little-endian 32-bit words. The checksum is the
sum of each word times the key of its position, modulo 2**64. Every key is odd, so no flipped bit
can leave the sum as it was. Sums commute, so parts can be read in any order and on any device.

Workers of different releases are compared with each other: none of this may ever change.
"""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A key is its lane's 32-bit key times its block's, which leaves one narrow multiply for each word.
LANES = 1024
BLOCK_BYTES = 4 * LANES
MODULUS = 2**64
SEED, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's
DIMENSIONS = 4
_CHUNK_BYTES = 1 << 18

Words: TypeAlias = NDArray[np.uint64]


class Dimension(NamedTuple):
    size: int
    stride: int  # bytes in memory
    step: int  # bytes in row-major order


class Region(NamedTuple):
    """Some of a tensor, as `units` units that are numbered in the order of memory.

    With no `dimensions`, the units are adjacent whole blocks from the tensor's start.
    """

    address: int
    position: int  # of its first byte, in row-major order
    unit: int  # bytes: 1, 2, 4 or a block
    units: int
    dimensions: tuple[Dimension, ...] = ()  # innermost first


def regions(
    address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int, *, on_host: bool
) -> list[Region]:
    """Cover a tensor whose strides are in bytes."""
    size = math.prod(shape) * itemsize
    if size == 0:
        return []
    unit = min(itemsize, 4)
    dimensions = _merged((*shape, itemsize // unit), (*strides, unit), unit)
    # Only a GPU needs aligned blocks. Weights that are mapped from a file seldom are.
    aligned = on_host or address % 16 == 0
    if dimensions == [(size // unit, unit, unit)] and size >= BLOCK_BYTES and aligned:
        blocks, rest = divmod(size, BLOCK_BYTES)
        body, tail = size - rest, [Dimension(rest // unit, unit, unit)]
        whole = Region(address, 0, BLOCK_BYTES, blocks)
        return [whole, _strided(address + body, body, unit, tail)] if rest else [whole]
    inner, outer = dimensions[:DIMENSIONS], dimensions[DIMENSIONS:]
    return [
        _strided(
            address + sum(i * one.stride for i, one in zip(index, outer, strict=True)),
            sum(i * one.step for i, one in zip(index, outer, strict=True)),
            unit,
            inner,
        )
        for index in itertools.product(*(range(one.size) for one in outer))
    ]


def _merged(shape: Sequence[int], strides: Sequence[int], unit: int) -> list[Dimension]:
    found: list[Dimension] = []
    step = unit
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if found and stride == found[-1].size * found[-1].stride:
            found[-1] = found[-1]._replace(size=found[-1].size * size)
        elif size > 1:
            found.append(Dimension(size, stride, step))
        step *= size
    return sorted(found, key=lambda one: abs(one.stride) or math.inf)


def _strided(address: int, position: int, unit: int, dimensions: list[Dimension]) -> Region:
    padded = (*dimensions, *[Dimension(1, 0, 0)] * (DIMENSIONS - len(dimensions)))
    return Region(address, position, unit, math.prod(one.size for one in padded), padded)


def _mixed(index: Words) -> Words:
    x: Words = (index + np.uint64(1)) * np.uint64(SEED)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_2)
    x ^= x >> np.uint64(31)
    return x


LANE_KEYS = (_mixed(np.arange(LANES, dtype=np.uint64)) >> np.uint64(32)) | np.uint64(1)


def reference(region: Region, start: int, stop: int) -> int:
    """The share of the units from `start` to `stop`, for a region in host memory."""
    part = _of_units if region.dimensions else _of_blocks
    chunk = _CHUNK_BYTES // max(region.unit, 8)
    return (
        sum(part(region, at, min(at + chunk, stop)) for at in range(start, stop, chunk)) % MODULUS
    )


def _of_blocks(region: Region, start: int, stop: int) -> int:
    data = ctypes.string_at(region.address + start * BLOCK_BYTES, (stop - start) * BLOCK_BYTES)
    sums = np.frombuffer(data, "<u4").reshape(-1, LANES).astype(np.uint64) @ LANE_KEYS
    return int(sums @ (_mixed(np.arange(start, stop, dtype=np.uint64)) | np.uint64(1)))


def _of_units(region: Region, start: int, stop: int) -> int:
    rest = np.arange(start, stop)
    offsets, positions = np.zeros_like(rest), np.full_like(rest, region.position)
    for size, stride, step in region.dimensions:
        rest, index = np.divmod(rest, size)
        offsets += index * stride
        positions += index * step
    low, high = int(offsets.min()), int(offsets.max()) + region.unit
    memory = (ctypes.c_char * (high - low)).from_address(region.address + low)
    units = np.frombuffer(memoryview(memory), f"<u{region.unit}")[(offsets - low) // region.unit]
    words = units.astype(np.uint64) << (positions % 4 * 8).astype(np.uint64)
    blocks = _mixed((positions // BLOCK_BYTES).astype(np.uint64)) | np.uint64(1)
    return int((words * LANE_KEYS[positions // 4 % LANES]) @ blocks)
