"""The checksum's Triton kernels. As with the probes, one compiled variant serves every tensor."""

from typing import Any

import triton
import triton.language as tl

from tensortap.tensors.checksums import reference
from tensortap.tensors.checksums.reference import Region
from tensortap.tensors.probes.gpu import _kernel, _pointer

_LANES, _BLOCK_BYTES = tl.constexpr(reference.LANES), tl.constexpr(reference.BLOCK_BYTES)
_SEED, _MIX_1, _MIX_2 = map(tl.constexpr, (reference.SEED, reference.MIX_1, reference.MIX_2))
_ROWS = tl.constexpr(4)  # blocks that one program has in flight
_PROGRAMS_PER_MULTIPROCESSOR = 8


def launch_of(
    region: Region, start: int, stop: int, out: int, multiprocessors: int
) -> tuple[Any, int, tuple[int, ...]]:
    """The kernel, programs and arguments that add these units' share to the word at `out`."""
    rounds = -(-(stop - start) // (reference.LANES if region.dimensions else _ROWS.value))
    programs = min(rounds, multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR)
    arguments = (region.address, out, start, stop)
    if not region.dimensions:
        return of_blocks, programs, arguments
    dimensions = (number for dimension in region.dimensions for number in dimension)
    return of_units, programs, (*arguments, region.position, region.unit, *dimensions)


@triton.jit  # type: ignore[untyped-decorator]
def _mixed(index: tl.tensor) -> tl.tensor:
    x = (index + 1).to(tl.uint64) * tl.full([], _SEED, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full([], _MIX_1, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full([], _MIX_2, tl.uint64)
    return x ^ (x >> 31)


@_kernel
def of_blocks(address: tl.int64, out: tl.int64, start: tl.int64, stop: tl.int64) -> None:
    # Triton keeps the hint on the operation that made the pointer, and inlining `_pointer` would
    # drop it. Without it, each load takes 4 bytes.
    data = tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(tl.uint32)), 16)
    lane = tl.arange(0, _LANES)
    total = tl.zeros([_ROWS, _LANES], tl.uint64)
    begin = start.to(tl.int64) + tl.program_id(0) * _ROWS
    for first in range(begin, stop, tl.num_programs(0) * _ROWS):
        block = first + tl.arange(0, _ROWS).to(tl.int64)[:, None]
        # The model's own data should stay in the cache.
        words = tl.load(
            data + block * _LANES + lane[None, :],
            mask=block < stop,
            other=0,
            eviction_policy="evict_first",
        )
        total += words.to(tl.uint64) * (_mixed(block) | 1)
    share = tl.sum(tl.sum(total, 0) * ((_mixed(lane) >> 32) | 1))
    tl.atomic_add(_pointer(out, tl.uint64), share, sem="relaxed")


@_kernel
def of_units(
    address: tl.int64,
    out: tl.int64,
    start: tl.int64,
    stop: tl.int64,
    origin: tl.int64,
    unit: tl.int64,
    size0: tl.int64,
    stride0: tl.int64,
    step0: tl.int64,
    size1: tl.int64,
    stride1: tl.int64,
    step1: tl.int64,
    size2: tl.int64,
    stride2: tl.int64,
    step2: tl.int64,
    size3: tl.int64,
    stride3: tl.int64,
    step3: tl.int64,
) -> None:
    total = tl.zeros([_LANES], tl.uint64)
    begin = start.to(tl.int64) + tl.program_id(0) * _LANES
    for first in range(begin, stop, tl.num_programs(0) * _LANES):
        index = first + tl.arange(0, _LANES).to(tl.int64)
        inside = index < stop
        i0, rest = index % size0, index // size0
        i1, rest = rest % size1, rest // size1
        i2, i3 = rest % size2, rest // size2
        at = address + i0 * stride0 + i1 * stride1 + i2 * stride2 + i3 * stride3
        position = origin + i0 * step0 + i1 * step1 + i2 * step2 + i3 * step3
        if unit == 4:
            value = tl.load(_pointer(at, tl.uint32), mask=inside, other=0).to(tl.uint64)
        elif unit == 2:
            value = tl.load(_pointer(at, tl.uint16), mask=inside, other=0).to(tl.uint64)
        else:
            value = tl.load(_pointer(at, tl.uint8), mask=inside, other=0).to(tl.uint64)
        key = (_mixed((position >> 2) & (_LANES - 1)) >> 32) | 1
        word = value << ((position & 3) * 8).to(tl.uint64)
        total += word * key * (_mixed(position // _BLOCK_BYTES) | 1)
    tl.atomic_add(_pointer(out, tl.uint64), tl.sum(total), sem="relaxed")
