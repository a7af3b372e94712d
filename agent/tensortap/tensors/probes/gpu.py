"""The Triton kernels.

Every argument is an int64, addresses included, and none is specialised: one compiled variant then
serves every shape, so nothing compiles after warm-up.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from tensortap.tensors.probes import record

OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}
VECTORS = tl.constexpr(512)  # 16-byte loads that one program has in flight
_ELEMENTS = tl.constexpr(512)  # elements in one round of the careful pass

# Triton reads a global only if it is a constexpr.
_COUNT, _ZEROS, _PROBES = map(tl.constexpr, (record.COUNT, record.ZEROS, record.PROBES))
_NAN, _POSINF, _NEGINF = map(tl.constexpr, (record.NAN, record.POSINF, record.NEGINF))
_PADDING, _SUM, _SQUARES = map(tl.constexpr, (record.PADDING, record.SUM, record.SQUARES))
_SUM_LARGE, _SQUARES_LARGE = map(tl.constexpr, (record.SUM_LARGE, record.SQUARES_LARGE))
_SQUARES_SMALL, _SCALE = map(tl.constexpr, (record.SQUARES_SMALL, record.SCALE))
_LARGE, _SMALL = map(tl.constexpr, (record.LARGE, record.SMALL))
_LOW, _HIGH, _ROWS = map(tl.constexpr, (record.LOW, record.HIGH, record.ROWS))
_FIRST, _FIRST_FLAGGED = map(tl.constexpr, (record.FIRST, record.FIRST_FLAGGED))
_SEAL, _FLAGS, _LAST_ROW = map(tl.constexpr, (record.SEAL, record.FLAGS, record.LAST_ROW))
_WORDS = tl.constexpr(record.WORDS)
_INF = tl.constexpr(float("inf"))
_INT64_MAX, _INT64_MIN = tl.constexpr(2**63 - 1), tl.constexpr(-(2**63))


def _kernel(function: Callable[..., None]) -> Any:
    scalars = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=scalars)


@triton.jit
def _pointer(address: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(ELEMENT))


@triton.jit
def _decode(raw: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Narrow floats arrive as bits: sm_80 has no fp8, and the interpreter misreads it."""
    if DTYPE == "bfloat16":
        x = (raw.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float8_e5m2":
        x = (raw.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif DTYPE == "float8_e4m3fn":
        bits = raw.to(tl.uint16)
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True)
        x = tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    elif DTYPE == "bool":
        x = (raw != 0).to(tl.uint8)
    else:
        x = raw
    return x


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    """As `record.key_of`, for a float."""
    bits = x.to(tl.float64).to(tl.int64, bitcast=True)
    return bits ^ ((bits >> 63) | _INT64_MIN)


@triton.jit
def _put(words: tl.tensor, INDEX: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, 32) == INDEX, value.to(words.dtype), words)


@triton.jit
def _commit(out: tl.tensor, added: tl.tensor, maxed: tl.tensor) -> None:
    """Two warp-wide atomics a program, since all programs contend for the same record."""
    word = tl.arange(0, 32)
    tl.atomic_add(_pointer(out, tl.float64) + word, added, mask=added != 0, sem="relaxed")
    unsigned = maxed.to(tl.uint64, bitcast=True)
    tl.atomic_max(_pointer(out, tl.uint64) + word, unsigned, mask=maxed != 0, sem="relaxed")


@triton.jit
def _load_vectors(
    data: tl.tensor, first: tl.tensor, vectors: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    WIDTH: tl.constexpr = 128 // data.dtype.element_ty.primitive_bitwidth
    vector = first + tl.arange(0, VECTORS)
    offsets = vector[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    raw = tl.load(data + offsets, mask=(vector < vectors)[:, None], other=0)
    x = _decode(raw, DTYPE).to(tl.float32)
    zeros = tl.sum(tl.where(x == 0, 1.0, 0.0), 1)
    return vector, tl.min(x, 1), tl.max(x, 1), tl.sum(x, 1), tl.sum(x * x, 1), zeros


@triton.jit
def _quick_pass(
    data: tl.tensor, vectors: tl.tensor, live: tl.tensor, wanted: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """fp32 statistics that are right if all values turn out to be ordinary.

    The first load depends on nothing else in memory. A decode step's probe is that one load, so
    waiting for the row count first would add a whole memory latency to it.
    """
    vector, least, most, total, squares, zeros = _load_vectors(data, 0, vectors, DTYPE)
    keep = vector < live
    least, most = tl.where(keep, least, _INF), tl.where(keep, most, -_INF)
    total, zeros = tl.where(keep, total, 0.0), tl.where(keep, zeros, 0.0)
    # Times zero, padding adds nothing unless it is not finite, which then shows as NaN.
    squares *= keep.to(tl.float32)
    for first in range(VECTORS, tl.where(wanted, vectors, 0), VECTORS):
        vector, low, high, part, square, zero = _load_vectors(data, first, vectors, DTYPE)
        keep = vector < live
        least = tl.where(keep, tl.minimum(least, low), least)
        most = tl.where(keep, tl.maximum(most, high), most)
        total += tl.where(keep, part, 0.0)
        zeros += tl.where(keep, zero, 0.0)
        squares += square * keep.to(tl.float32)
    return tl.min(least), tl.max(most), tl.sum(total), tl.sum(squares), tl.sum(zeros)


@triton.jit
def _flag_rows(
    out: tl.tensor, bad: tl.tensor, base: tl.tensor, row_size: tl.tensor, tick: tl.tensor
) -> None:
    """One atomic for each bad row, where a masked one would issue one for each bad element."""
    lane = tl.arange(0, _ELEMENTS)
    words = _pointer(out, tl.uint64)
    first = tl.min(tl.where(bad, lane, _ELEMENTS))
    if first < _ELEMENTS:
        tl.atomic_max(words + _FIRST_FLAGGED, (~tick).to(tl.uint64, bitcast=True), sem="relaxed")
    while first < _ELEMENTS:
        row = tl.minimum((base + first) // row_size, _LAST_ROW)
        bit = tl.full([], 1, tl.uint64) << (row % 64).to(tl.uint64)
        tl.atomic_or(words + _FLAGS + row // 64, bit, sem="relaxed")
        later = (base + lane >= (row + 1) * row_size) & (row < _LAST_ROW)
        first = tl.min(tl.where(bad & later, lane, _ELEMENTS))


@triton.jit
def _offsets(index: tl.tensor, row_size: tl.tensor, strided: tl.tuple) -> tl.tensor:
    row_stride, stride3, size2, stride2, size1, stride1, size0, stride0 = strided
    rest = index % row_size
    offsets = index // row_size * row_stride + rest % size0 * stride0
    rest //= size0
    offsets += rest % size1 * stride1
    rest //= size1
    return offsets + rest % size2 * stride2 + rest // size2 * stride3


@triton.jit
def _careful_pass(
    data: tl.tensor,
    out: tl.tensor,
    span: tl.tuple,
    bounds: tl.tuple,
    strided: tl.tuple,
    added: tl.tensor,
    maxed: tl.tensor,
    DTYPE: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """Any values and any strides, in float64."""
    start, end, live_end, row_size, tick = span
    low, high = bounds
    nothing = tl.zeros([_ELEMENTS], tl.float64)
    total, squares = nothing, nothing
    total_large, squares_large, squares_small = nothing, nothing, nothing
    none = tl.zeros([_ELEMENTS], tl.int32)
    nan, posinf, neginf, zeros, padding = none, none, none, none, none
    # Signed keys here; flipping the top bit below makes them the record's unsigned ones.
    least = tl.full([_ELEMENTS], _INT64_MAX, tl.int64)
    most = tl.full([_ELEMENTS], _INT64_MIN, tl.int64)
    for base in range(start, end, _ELEMENTS):
        index = base + tl.arange(0, _ELEMENTS).to(tl.int64)
        inside = index < end
        offsets = index if DENSE else _offsets(index, row_size, strided)
        raw = tl.load(data + offsets, mask=inside, other=0)
        x = _decode(raw, DTYPE).to(tl.float64)
        live = inside & (index < live_end)
        finite = tl.abs(x) < _INF
        nan += (live & (x != x)).to(tl.int32)
        posinf += (live & (x == _INF)).to(tl.int32)
        neginf += (live & (x == -_INF)).to(tl.int32)
        zeros += (live & (x == 0)).to(tl.int32)
        padding += (~live & ~finite).to(tl.int32)
        _flag_rows(out, live & ~((x >= low) & (x <= high)), base, row_size, tick)

        counted = live & finite
        key = raw if DTYPE == "int64" else _key(x) ^ _INT64_MIN
        least = tl.where(counted, tl.minimum(least, key), least)
        most = tl.where(counted, tl.maximum(most, key), most)
        x = tl.where(counted, x, 0.0)
        if DTYPE == "float64":
            scale = tl.full([], _SCALE, tl.float64)
            is_large = tl.abs(x) > tl.full([], _LARGE, tl.float64)
            is_small = tl.abs(x) < tl.full([], _SMALL, tl.float64)
            large = tl.where(is_large, x, 0.0) * tl.full([], 1 / _SCALE, tl.float64)
            small = tl.where(is_small, x, 0.0) * scale
            total_large += large
            squares_large += large * large
            squares_small += small * small
            total += tl.where(is_large, 0.0, x)
            x = tl.where(is_large | is_small, 0.0, x)
        else:
            total += x
        squares += x * x

    added = _put(added, _NAN, tl.sum(nan))
    added = _put(added, _POSINF, tl.sum(posinf))
    added = _put(added, _NEGINF, tl.sum(neginf))
    added = _put(added, _ZEROS, tl.sum(zeros))
    added = _put(added, _PADDING, tl.sum(padding))
    added = _put(added, _SUM, tl.sum(total))
    added = _put(added, _SQUARES, tl.sum(squares))
    if DTYPE == "float64":
        added = _put(added, _SUM_LARGE, tl.sum(total_large))
        added = _put(added, _SQUARES_LARGE, tl.sum(squares_large))
        added = _put(added, _SQUARES_SMALL, tl.sum(squares_small))
    maxed = _put(maxed, _LOW, ~(tl.min(least) ^ _INT64_MIN))
    maxed = _put(maxed, _HIGH, tl.max(most) ^ _INT64_MIN)
    _commit(out, added, maxed)


@_kernel
def probe(
    address: tl.int64,
    out: tl.int64,
    live_rows_address: tl.int64,
    bounds_address: tl.int64,
    tick: tl.int64,
    probes: tl.int64,
    chunk: tl.int64,
    rows: tl.int64,
    row_size: tl.int64,
    row_stride: tl.int64,
    stride3: tl.int64,
    size2: tl.int64,
    stride2: tl.int64,
    size1: tl.int64,
    stride1: tl.int64,
    size0: tl.int64,
    stride0: tl.int64,
    DTYPE: tl.constexpr,
    ELEMENT: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """Adds a tensor to the record at `out`, one `chunk` of elements to a program.

    A negative count of live rows turns the probe off, even inside a captured graph.
    DENSE needs a 16-byte aligned address, and one more program for what does not fill a vector.
    """
    WIDTH: tl.constexpr = 128 // ELEMENT.primitive_bitwidth
    QUICK: tl.constexpr = DENSE and (DTYPE == "float32" or WIDTH > 4)  # the values fit fp32
    data = _pointer(address, ELEMENT)
    rows, row_size, tick = rows.to(tl.int64), row_size.to(tl.int64), tick.to(tl.int64)
    live_rows = tl.load(_pointer(live_rows_address, tl.int64))
    low = tl.load(_pointer(bounds_address, tl.float64))
    high = tl.load(_pointer(bounds_address, tl.float64) + 1)
    live_end = tl.minimum(live_rows, rows) * row_size

    size = rows * row_size
    body = size - size % WIDTH if DENSE else size
    start = tl.minimum(tl.program_id(0).to(tl.int64) * chunk, body)
    end = tl.where(start < body, tl.minimum(start + chunk, body), size)

    added, maxed = tl.zeros([32], tl.float64), tl.zeros([32], tl.int64)
    added = _put(_put(added, _COUNT, live_end), _PROBES, probes)
    added = tl.where(tl.program_id(0) == 0, added, 0.0)
    maxed = _put(_put(maxed, _ROWS, rows), _FIRST, ~tick)

    careful = live_rows >= 0
    if QUICK:
        live = tl.maximum(tl.minimum(live_end, end) - start, 0).to(tl.int32)
        vectors = (end - start).to(tl.int32) // WIDTH
        least, most, total, squares, zeros = _quick_pass(
            tl.multiple_of(data + start, 16), vectors, live // WIDTH, careful, DTYPE
        )
        peak = tl.maximum(most, -least)
        # Outside this range, squares overflow or vanish in fp32.
        ordinary = (squares < _INF) & ((peak > 1e-15) | (peak <= 0))
        within = (least.to(tl.float64) >= low) & (most.to(tl.float64) <= high)
        if careful & ordinary & within & (live % WIDTH == 0) & (start < body):
            quick = _put(_put(_put(added, _SUM, total), _SQUARES, squares), _ZEROS, zeros)
            extremes = _put(_put(maxed, _LOW, ~_key(least)), _HIGH, _key(most))
            _commit(out, quick, tl.where(live > 0, extremes, maxed))
            careful = ~careful
    if careful:
        span = (start, end, live_end, row_size, tick)
        strided = (row_stride, stride3, size2, stride2, size1, stride1, size0, stride0)
        _careful_pass(data, out, span, (low, high), strided, added, maxed, DTYPE, DENSE)


@_kernel
def configure(control: tl.int64, live_rows: tl.int64, bounds: tl.int64, words: tl.int64) -> None:
    """Sets the count of live rows and, from pinned memory, `words` words of bounds after it."""
    target = _pointer(control, tl.int64)
    tl.store(target, live_rows.to(tl.int64))
    for first in range(0, words, _ELEMENTS):
        word = first + tl.arange(0, _ELEMENTS)
        value = tl.load(_pointer(bounds, tl.int64) + word, mask=word < words, volatile=True)
        tl.store(target + 1 + word, value, mask=word < words)


@_kernel
def collect(table: tl.int64, host: tl.int64, seal: tl.int64, control: tl.int64) -> None:
    """Moves one record a program to pinned memory, and leaves it empty.

    A record's words add up to `seal`, so the host can see that all of it has arrived without a
    CUDA call, and the device needs neither a fence nor a second launch. Given a `control`, it turns
    the table's probes off.
    """
    tl.store(_pointer(control, tl.int64), -1, mask=control != 0)
    word = tl.arange(0, _WORDS)
    offsets = tl.program_id(0) * _WORDS + word
    empty = tl.zeros([_WORDS], tl.int64)
    words = tl.atomic_xchg(_pointer(table, tl.int64) + offsets, empty, sem="relaxed")
    words = tl.where(word == _SEAL, seal.to(tl.int64) - tl.sum(words), words)
    tl.store(_pointer(host, tl.int64) + offsets, words)
