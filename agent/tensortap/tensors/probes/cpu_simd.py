"""The CPU probe's inner loops: raw memory, the walk over a tensor's blocks, and a block's totals.

It is written as LLVM vector IR because LLVM vectorises a float min or max only if told that there
is no NaN, and Numba has no 16-bit or 8-bit floats. The IR names no instruction set: LLVM maps it to
whatever the host has.

Typed pointers stand in for arrays, which would take longer both to compile and to pass.
"""

import math
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from tensortap.tensors.probes import record
from tensortap.tensors.probes.layout import DTYPES, DType, Layout

Value: TypeAlias = Any  # llvmlite has no annotations

# A float32 lane then adds 64 elements, so rounding stays below 64 * 2**-24 = 4e-6 at the worst.
BLOCK = 1024
_PREFETCH = 2048  # bytes ahead

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F16, _F32, _F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


class Totals(NamedTuple):
    """Without a finite element, `least` is above `greatest`."""

    least: float  # these two are integers for int64
    greatest: float
    zeros: float
    sum: float
    squares: float
    nan: float
    posinf: float
    neginf: float
    sum_large: float
    squares_large: float
    squares_small: float


def fits_float32(dtype: DType) -> bool:
    return dtype.size < 4 or dtype.name == "float32"


def _totals(typing: Any, name: Any, careful: Any, address: Any, count: Any) -> Any:
    """`totals(dtype.name, careful, address, count)`, with the first two known when compiling.

    Unless `careful`, it takes every element to be finite and to have a square that neither
    overflows nor underflows. The caller can tell from `squares` whether that was so.
    """
    dtype = DTYPES[name.literal_value]
    extreme = types.int64 if dtype.name == "int64" else types.float64
    fields = [extreme] * 2 + [types.float64] * (len(Totals._fields) - 2)
    result = types.BaseTuple.from_types(fields, Totals)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        triple, _, features = context.codegen().magic_tuple()
        # Elsewhere LLVM would call a runtime function that Numba does not link.
        halves = triple.startswith(("aarch64", "arm64")) or "+f16c" in features.split(",")
        loop = _Loop(builder, dtype, careful=careful.literal_value, halves=halves)
        return context.make_tuple(builder, result, loop.totals(*args[2:]))

    return result(name, careful, types.int64, types.int64), emit


totals = intrinsic(prefer_literal=True)(_totals)


class _Loop:
    def __init__(self, builder: Any, dtype: DType, *, careful: bool, halves: bool) -> None:
        self.builder = builder
        self.dtype = dtype
        self.careful = careful and dtype.floating
        self.halves = halves
        self.real, self.word = (_F32, _I32) if fits_float32(dtype) else (_F64, _I64)
        # As many as keep all the running totals in sixteen 256-bit registers.
        self.lanes = (256 if self.careful else 512) // self.word.width

    def totals(self, address: Value, count: Value) -> Totals:
        b = self.builder
        whole = b.and_(count, _I64(-self.lanes))
        body = self._sweep(address, _I64(0), whole, self.lanes)
        tail = self._sweep(address, whole, count, 1)
        found = dict.fromkeys(Totals._fields, _F64(0))
        for name, vector in body.items():
            total = b.extract_element(self._fold(name, vector, tail[name]), _I32(0))
            if not isinstance(total.type, ir.IntType):
                total = b.fpext(total, _F64)
            elif name not in ("least", "greatest"):
                total = b.sitofp(total, _F64)
            found[name] = total
        return Totals(**found)

    def _sweep(self, address: Value, start: Value, stop: Value, lanes: int) -> dict[str, Value]:
        """Totals of the elements from `start` to `stop`, folded into a vector of one lane."""
        b = self.builder
        stored = ir.VectorType(ir.IntType(8 * self.dtype.size), lanes)
        before, running = b.block, {}
        with cgutils.for_range_slice(b, start, stop, _I64(lanes)) as (index, _):
            at = b.add(address, b.mul(index, _I64(self.dtype.size)))
            if lanes > 1:
                self._prefetch(b.add(at, _I64(_PREFETCH)))
            bits = b.load(b.inttoptr(at, stored.as_pointer()), align=1)
            for name, term in self._terms(bits).items():
                running[name] = total = cgutils.alloca_once(b, term.type)
                with b.goto_block(before):
                    b.store(_identity(name, term), total)
                b.store(self._fold(name, term, b.load(total)), total)
        return {name: self._across(name, b.load(total)) for name, total in running.items()}

    def _prefetch(self, address: Value) -> None:
        """The hardware's prefetcher stops at each page. This never faults, even past the end."""
        b = self.builder
        pointer = b.inttoptr(address, _I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        prefetch = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        b.call(prefetch, [pointer, _I32(0), _I32(3), _I32(1)])  # read, keep, data

    def _terms(self, bits: Value) -> dict[str, Value]:
        """What each element gives to each total."""
        b = self.builder
        x = self._decode(bits)
        zero = _like(x, 0)

        def compare(left: Value, operator: str, right: float) -> Value:
            return b.fcmp_ordered(operator, left, _like(left, right))

        def count(mask: Value) -> Value:
            return b.zext(mask, _of(self.word, x))

        def square(value: Value) -> Value:
            return b.fmul(value, value, flags=["contract"])

        exact = bits if self.dtype.name == "int64" else x
        terms = {"least": exact, "greatest": exact, "zeros": count(compare(x, "==", 0))}
        if self.careful:
            word = b.bitcast(x, _of(self.word, x))
            magnitude = b.bitcast(b.and_(word, _like(word, 2 ** (self.word.width - 1) - 1)), x.type)
            finite = compare(magnitude, "<", math.inf)
            terms["nan"] = count(b.fcmp_unordered("uno", x, x))
            terms["posinf"] = count(compare(x, "==", math.inf))
            terms["neginf"] = count(compare(x, "==", -math.inf))
            terms["least"] = b.select(finite, x, _like(x, math.inf))
            terms["greatest"] = b.select(finite, x, _like(x, -math.inf))
            x = b.select(finite, x, zero)
            if self.real is _F32:
                x = b.fpext(x, _of(_F64, x))
            else:
                large = compare(magnitude, ">", record.LARGE)
                small = compare(magnitude, "<", record.SMALL)
                shrunk = b.fmul(b.select(large, x, zero), _like(x, 1 / record.SCALE))
                grown = b.fmul(b.select(small, x, zero), _like(x, record.SCALE))
                x = b.select(large, zero, x)
                return terms | {
                    "sum": x,
                    "squares": square(b.select(small, zero, x)),
                    "sum_large": shrunk,
                    "squares_large": square(shrunk),
                    "squares_small": square(grown),
                }
        return terms | {"sum": x, "squares": square(x)}

    def _decode(self, bits: Value) -> Value:
        b = self.builder
        real = _of(self.real, bits)
        match self.dtype.name:
            case "float64" | "float32":
                return b.bitcast(bits, real)
            case "bfloat16":
                return b.bitcast(self._shifted(bits, _I32, 16), real)
            case "float16":
                return self._half(bits)
            case "float8_e5m2":
                return self._half(self._shifted(bits, _I16, 8))
            case "float8_e4m3fn":
                # With a zero above its exponent, it is a float16 that is 256 times too small.
                half = b.sext(bits, _of(_I16, bits))
                half = b.and_(b.shl(half, _like(half, 7)), _like(half, 0xBF80))
                nan = b.icmp_unsigned("==", b.and_(half, _like(half, 0x3F80)), _like(half, 0x3F80))
                x = self._half(b.select(nan, _like(half, 0x7E00), half))
                return b.fmul(x, _like(x, 256))
            case "bool":
                return b.uitofp(b.icmp_unsigned("!=", bits, _like(bits, 0)), real)
            case "uint8":
                return b.uitofp(bits, real)
            case _:
                return b.sitofp(bits, real)

    def _half(self, bits: Value) -> Value:
        b = self.builder
        real = _of(_F32, bits)
        if self.halves:
            return b.fpext(b.bitcast(bits, _of(_F16, bits)), real)
        word = self._shifted(bits, _I32, 16)
        sign = b.and_(word, _like(word, 1 << 31))
        body = b.lshr(b.xor(word, sign), _like(word, 3))
        special = b.icmp_signed(">=", body, _like(word, 31 << 23))
        subnormal = b.icmp_signed("<", body, _like(word, 1 << 23))
        bias = b.select(special, _like(word, (255 - 31) << 23), _like(word, (127 - 15) << 23))
        # A subnormal is counted in its own unit, as the host may treat subnormal operands as zero.
        units = b.sitofp(body, real)
        units = b.bitcast(b.fmul(units, _like(units, 2.0 ** (-24 - 13))), word.type)
        return b.bitcast(b.or_(b.select(subnormal, units, b.add(body, bias)), sign), real)

    def _shifted(self, bits: Value, element: Any, places: int) -> Value:
        wide = self.builder.zext(bits, _of(element, bits))
        return self.builder.shl(wide, _like(wide, places))

    def _fold(self, name: str, term: Value, total: Value) -> Value:
        b = self.builder
        integer = isinstance(term.type.element, ir.IntType)
        if name in ("least", "greatest"):
            compare = b.icmp_signed if integer else b.fcmp_ordered
            return b.select(compare("<" if name == "least" else ">", total, term), total, term)
        return b.add(total, term) if integer else b.fadd(total, term, flags=["contract"])

    def _across(self, name: str, vector: Value) -> Value:
        while half := vector.type.count // 2:
            lower, upper = (
                self.builder.shuffle_vector(
                    vector, vector, ir.VectorType(_I32, half)(list(range(first, first + half)))
                )
                for first in (0, half)
            )
            vector = self._fold(name, lower, upper)
        return vector


def _identity(name: str, term: Value) -> Value:
    top = record.SIGN - 1 if isinstance(term.type.element, ir.IntType) else math.inf
    return _like(term, {"least": top, "greatest": -top - 1}.get(name, 0))


def _of(element: Any, vector: Value) -> Any:
    return ir.VectorType(element, vector.type.count)


def _like(vector: Value, number: float) -> Value:
    return vector.type([number] * vector.type.count)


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
