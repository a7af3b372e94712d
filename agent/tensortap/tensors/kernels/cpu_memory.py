"""Raw memory for the CPU probe, and the walk that makes blocks of a tensor with gaps.

Typed pointers stand in for arrays, which would take longer both to compile and to pass.
"""

from array import array
from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from tensortap.tensors.kernels.cpu_vectors import BLOCK
from tensortap.tensors.kernels.layout import Layout

_Function = TypeVar("_Function", bound=Callable[..., Any])

OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_IN_PLACE = 64  # a shorter run of adjacent elements is cheaper to copy than to total by itself

# A walk is int64 words: the next element's address, then these three for each dimension,
# innermost first.
_SIZE, _STRIDE, _INDEX = 1, 2, 3


def subroutine(function: _Function) -> _Function:
    """Compiled into the kernel that calls it, and so cached with it."""
    compiled: _Function = njit(no_cpython_wrapper=True, **OPTIONS)(function)
    return compiled


def _builtin(function: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(function)


@_builtin
def pointer(typing: Any, address: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


@_builtin
def stack_block(typing: Any, itemsize: Any) -> Any:
    """The address of room for one block, until the calling function returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, cgutils.int8_t, size=BLOCK * itemsize.literal_value)
        return builder.ptrtoint(room, cgutils.intp_t)

    return types.int64(itemsize), emit


@_builtin
def _copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


def start_walk(address: int, layout: Layout) -> "array[int]":
    words = [address]
    for size, stride in (*reversed(layout.inner), (layout.rows, layout.row_stride)):
        if size > 1:
            words += size, stride, 0
    # This last dimension never wraps, which ends the carry after the last element.
    return array("q", (*words, 2, 0, 0))


def _next_block(walk_at: int, itemsize: int, limit: int, room: int) -> tuple[int, int]:
    """The address and number of the next elements, at most `limit`, in the order of their rows.

    They are copied to `room` unless they are adjacent already.
    """
    walk = pointer(walk_at, types.int64)
    size, stride = walk[_SIZE], walk[_STRIDE]
    in_place = stride == itemsize and size >= _IN_PLACE
    block = walk[0] if in_place else room
    count = 0
    while count < limit:
        run = min(size - walk[_INDEX], limit - count)
        if in_place:
            limit = run
        else:
            source, index = walk[0], count
            while index < count + run:
                _copy(room + index * itemsize, source, itemsize)
                source += stride
                index += 1
        count += run
        walk[0] += run * stride
        walk[_INDEX] += run
        dim = 0
        while walk[dim + _INDEX] == walk[dim + _SIZE]:
            walk[dim + _INDEX] = 0
            walk[0] -= walk[dim + _SIZE] * walk[dim + _STRIDE]
            dim += 3
            walk[dim + _INDEX] += 1
            walk[0] += walk[dim + _STRIDE]
    return block, count


# Inlined, `itemsize` is a constant, and copying an element is one move instead of a call.
next_block = njit(no_cpython_wrapper=True, forceinline=True, **OPTIONS)(_next_block)
