"""Turns a tensor's layout into launches of the Triton probe."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import triton.language as tl

from tensortap.tensors.probes import gpu
from tensortap.tensors.probes.layout import DType, Layout

_STRIDED_DIMS = 4
# An fp32 accumulator takes one term a round, and more than this would drift past 1e-5.
_MOST_ROUNDS = 64
PROGRAMS_PER_SM = 4  # as many as its registers hold at once

_ELEMENTS = {
    "float64": tl.float64,
    "float32": tl.float32,
    "float16": tl.float16,
    "bfloat16": tl.uint16,
    "int64": tl.int64,
    "int32": tl.int32,
    "int16": tl.int16,
    "int8": tl.int8,
}


class Launch(NamedTuple):
    programs: int
    offset: int  # in bytes, from the tensor's address
    arguments: tuple[Any, ...]  # those of `gpu.probe` after `tick`


def constants(dtype: DType, dense: bool) -> tuple[Any, ...]:
    """The arguments that choose a compiled variant."""
    return dtype.name, _ELEMENTS.get(dtype.name, tl.uint8), dense


@functools.lru_cache(maxsize=4096)
def plan(layout: Layout, dtype: DType, dense: bool, multiprocessors: int) -> tuple[Launch, ...]:
    """One launch, unless a row has more strided dimensions than the kernel takes.

    `dense` must be false unless the layout is dense and the address is a multiple of 16.
    """
    by_size = sorted(layout.inner)
    looped = by_size[:-_STRIDED_DIMS]
    inner = by_size[-_STRIDED_DIMS:] if looped else list(layout.inner)
    row_size = math.prod(size for size, _ in inner)
    size = layout.rows * row_size

    width = 16 // dtype.size
    body = size - size % width if dense else size
    one_round = gpu.VECTORS.value * width
    rounds = math.ceil(body / (one_round * multiprocessors * PROGRAMS_PER_SM))
    chunk = one_round * min(max(rounds, 1), _MOST_ROUNDS)
    programs = -(-body // chunk) + (body < size or size == 0)

    dims = [(1, 0)] * (_STRIDED_DIMS - len(inner)) + inner
    strided = [n for size, stride in dims for n in (size, stride // dtype.size)][1:]
    shape = (chunk, layout.rows, row_size, layout.row_stride // dtype.size, *strided)
    offsets = itertools.product(*([i * stride for i in range(size)] for size, stride in looped))
    return tuple(
        Launch(programs, sum(offset), (int(n == 0), *shape, *constants(dtype, dense)))
        for n, offset in enumerate(offsets)
    )
