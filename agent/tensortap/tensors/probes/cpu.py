"""The probe for host memory, compiled by Numba: one kernel a dtype, whatever the layout.

Each block gets an optimistic pass, in float32 where the dtype allows. Only a block that turns out
to hold non-finite, huge or tiny values is read again, from the cache, with care and in float64.
"""

import functools
import inspect
import math
import pickle
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numba
from numba import types

from tensortap.tensors.probes import cpu_simd, record, reference
from tensortap.tensors.probes.cpu_simd import (
    BLOCK,
    Totals,
    next_block,
    pointer,
    stack_block,
    subroutine,
    totals,
)
from tensortap.tensors.probes.layout import DType, Layout

_SIGNATURE = "void(i8, i8, i8, i8, u8[:, ::1], i8, i8, f8, f8, u8)"


@functools.cache
def kernel_for(dtype: DType) -> Callable[..., None] | None:
    """Compiles the kernel or loads it from Numba's cache now; calling it never does.

    It releases the GIL, so threads that run at once need slots of their own.
    """
    if numba.config.DISABLE_JIT:
        return None
    try:
        dispatcher = compile_kernel(dtype, cache=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # There is nowhere to write, the disk is full, or a crash cut a cache file short.
        dispatcher = compile_kernel(dtype, cache=False)
    # Called directly, it converts its arguments without first working out their types.
    kernel: Callable[..., None] = dispatcher.get_overload(dispatcher.signatures[0])
    return kernel


def probe_for(dtype: DType) -> record.Probe:
    if (kernel := kernel_for(dtype)) is None:
        return reference.probe_for(dtype)

    def probe(
        address: int,
        layout: Layout,
        records: record.Records,
        slot: int,
        live_rows: int,
        low: float,
        high: float,
        tick: int,
    ) -> None:
        rows, _, row_size, _, dense = layout
        walk_at = 0
        if not dense:
            walk = cpu_simd.start_walk(address, layout)
            walk_at = walk.buffer_info()[0]
        kernel(address, walk_at, rows, row_size, records, slot, live_rows, low, high, tick)

    return probe


def compile_kernel(dtype: DType, *, cache: bool) -> Any:
    kernel = _source_for(dtype)
    if cache:
        # Numba names cache files after the function. Workers that compile different dtypes at
        # once must not share one, and Numba itself notices changes to this file only.
        modules = (sys.modules[__name__], cpu_simd, cpu_simd, record)
        version = zlib.crc32("".join(map(inspect.getsource, modules)).encode())
        kernel.__qualname__ = f"probe_{dtype.name}_{version:08x}"
    return numba.njit(_SIGNATURE, nogil=True, cache=cache, **cpu_simd.OPTIONS)(kernel)


def _source_for(dtype: DType) -> Callable[..., None]:
    # Numba hashes what the kernel closes over into its cache key, so these are plain values.
    name, itemsize, floating = dtype.name, dtype.size, dtype.floating
    # Between these, a block's squares lost nothing that matters to underflow or overflow.
    tiny, huge = record.SMALL, record.LARGE
    if cpu_simd.fits_float32(dtype):
        tiny, huge = 2.0**-90, 2.0**127

    def kernel(
        address: int,
        walk_at: int,
        rows: int,
        row_size: int,
        records: record.Records,
        slot: int,
        live_rows: int,
        low: float,
        high: float,
        tick: int,
    ) -> None:
        if slot < 0 or slot >= records.shape[0]:
            raise IndexError("no such slot")
        record_at = records.ctypes.data + slot * records.strides[0]
        words, sums = pointer(record_at, types.uint64), pointer(record_at, types.float64)
        sums[record.PROBES] += 1
        words[record.ROWS] = max(words[record.ROWS], types.uint64(rows))
        words[record.FIRST] = max(words[record.FIRST], ~tick)

        live = min(max(live_rows, 0), rows) * row_size
        end = rows * row_size if floating else live
        room = stack_block(itemsize)
        ordinary = True
        done = 0
        while done < end:
            block = address + done * itemsize
            count = min(BLOCK, (live if done < live else end) - done)
            if walk_at:
                block, count = next_block(walk_at, itemsize, count, room)

            # After an unusual block the next is likely to be one too, as with masked scores.
            if ordinary:
                found = totals(name, False, block, count)
                ordinary = not floating or tiny <= found.squares <= huge or found.zeros == count
            if not ordinary:
                found = totals(name, True, block, count)
                ordinary = tiny <= found.squares <= huge or found.zeros == count
                ordinary &= found.nan + found.posinf + found.neginf == 0

            if done >= live:
                sums[record.PADDING] += found.nan + found.posinf + found.neginf
            else:
                _add(words, sums, found, count)
                if _escapes(found, low, high):
                    words[record.FIRST_FLAGGED] = max(words[record.FIRST_FLAGGED], ~tick)
                    at = 0  # a block may span rows, so find out which of them it was
                    while at < count:
                        row = min((done + at) // row_size, record.LAST_ROW)
                        run = count - at
                        if row < record.LAST_ROW:
                            run = min(run, (row + 1) * row_size - done - at)
                        start = block + at * itemsize
                        if run == count or _escapes(totals(name, True, start, run), low, high):
                            words[record.FLAGS + (row >> 6)] |= types.uint64(1 << (row & 63))
                        at += run
            done += count

    return kernel


@subroutine
def _add(words: Any, sums: Any, found: Totals, count: int) -> None:
    sums[record.COUNT] += count
    sums[record.ZEROS] += found.zeros
    sums[record.NAN] += found.nan
    sums[record.POSINF] += found.posinf
    sums[record.NEGINF] += found.neginf
    sums[record.SUM] += found.sum
    sums[record.SQUARES] += found.squares
    sums[record.SUM_LARGE] += found.sum_large
    sums[record.SQUARES_LARGE] += found.squares_large
    sums[record.SQUARES_SMALL] += found.squares_small
    if found.least <= found.greatest:
        words[record.LOW] = max(words[record.LOW], ~_key_of(found.least))
        words[record.HIGH] = max(words[record.HIGH], _key_of(found.greatest))


@subroutine
def _escapes(found: Totals, low: float, high: float) -> bool:
    return (
        (found.nan > 0)
        | ((found.least <= found.greatest) & ((found.least < low) | (found.greatest > high)))
        | ((found.posinf > 0) & (high < math.inf))
        | ((found.neginf > 0) & (low > -math.inf))
    )


def _key_signature(typing: Any, value: Any) -> Any:
    """`record.key_of`, for int64 or float64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = context.get_value_type(types.uint64)
        bits, flip = builder.bitcast(args[0], word), word(record.SIGN)
        if value == types.float64:
            flip = builder.or_(flip, builder.ashr(bits, word(63)))
        return builder.xor(bits, flip)

    return types.uint64(value), emit


_key_of = numba.extending.intrinsic(_key_signature)
