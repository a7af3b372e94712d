"""Inputs for any probe, and the check that a probe agrees with the reference on them.

A case owns one flat buffer, so that it can be copied to a device as it is.
"""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tensortap._core.step import ALL_ROWS
from tensortap.tensors.probes import record, reference
from tensortap.tensors.probes.layout import DTYPES, DType, Layout, layout_of
from tensortap.tensors.stats import decode

TOLERANCE = 1e-5
INF, NAN = math.inf, math.nan
_STORED = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8", "bool": "uint8"}


@dataclass(frozen=True, kw_only=True)
class Case:
    buffer: np.ndarray = dataclasses.field(repr=False)  # flat uint8, never empty
    offset: int  # of the first element, in bytes
    layout: Layout
    dtype: DType
    live_rows: int = ALL_ROWS
    low: float = -INF
    high: float = INF
    tick: int = 1
    name: str = ""

    @property
    def address(self):
        return self.buffer.ctypes.data + self.offset

    @property
    def size(self):
        return self.layout.rows * self.layout.row_size

    def elements(self):
        """The elements as they are stored, with rows first."""
        layout = self.layout
        shape, strides = zip((layout.rows, layout.row_stride), *layout.inner, strict=True)
        return np.ndarray(shape, stored_as(self.dtype), self.buffer, self.offset, strides)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def run_on_host(probe_for, case):
    """The record that one probe leaves, after checking that it kept to its own slot."""
    records = record.empty(3)
    probe = probe_for(case.dtype)
    probe(case.address, case.layout, records, 1, case.live_rows, case.low, case.high, case.tick)
    assert not records[[0, 2]].any()
    return records[1]


def assert_matches_reference(case, words):
    """`words` is what one probe of `case` left in an empty record."""
    expected = run_on_host(reference.probe_for, case)
    got, want = decode(words, case.dtype), decode(expected, case.dtype)
    inexact = {"mean": None, "l2norm": None}
    assert dataclasses.replace(got, **inexact) == dataclasses.replace(want, **inexact), (got, want)
    assert record.flagged_rows(words) == record.flagged_rows(expected)
    for name in ("PROBES", "ROWS", "FIRST", "FIRST_FLAGGED"):
        index = getattr(record, name)
        assert words[index] == expected[index], (name, words[index], expected[index])
    if want.mean is None:
        assert not words[[record.LOW, record.HIGH]].any()
        assert not words.view(np.float64)[record.SUM : record.ADDED.stop].any()
    else:
        assert math.isclose(got.l2norm, want.l2norm, rel_tol=TOLERANCE), (got, want)
        assert abs(got.mean - want.mean) <= TOLERANCE * _mean_magnitude(case), (got, want)


def _mean_magnitude(case):
    live = case.elements()[: max(case.live_rows, 0)]
    if case.dtype.floating:
        bits = live.view(f"u{case.dtype.size}")
        magnitudes = case_of(bits & (np.iinfo(bits.dtype).max >> 1), case.dtype)
    elif case.dtype.name == "bool":
        magnitudes = case_of(live, case.dtype)
    else:
        magnitudes = case_of(np.abs(live.astype(np.float64)), DTYPES["float64"])
    return decode(run_on_host(reference.probe_for, magnitudes), magnitudes.dtype).mean


def stored_as(dtype):
    return np.dtype(_STORED.get(dtype.name, dtype.name))


def encode(values, dtype):
    """Stores numbers as `dtype`, roughly: a case needs the right kind of value, not the nearest."""
    values = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        if dtype.name == "bfloat16":
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        if dtype.name == "float8_e5m2":
            return (values.astype(np.float16).view(np.uint16) >> 8).astype(np.uint8)
        if dtype.name == "float8_e4m3fn":
            half = (np.clip(values, -448, 448) / 256).astype(np.float16).view(np.uint16)
            bits = np.where(np.isfinite(values), half >> 7 & 0x7F, 0x7F) | half >> 8 & 0x80
            return bits.astype(np.uint8)
        if dtype.floating:
            return values.astype(dtype.name)
        return values.astype(np.int64).astype(stored_as(dtype))


def case_of(stored, dtype, *, by_row=True, **options):
    """A dense case of elements that are already encoded. Floats flag what is not finite."""
    stored = np.array(stored, order="C")
    # All ones is NaN in every float type, so reading past the end shows.
    buffer = np.frombuffer(bytearray(stored.tobytes() + b"\xff" * 16), np.uint8)
    layout = layout_of(stored.shape, stored.strides, dtype.size, by_row=by_row)
    bounds = {"low": -dtype.largest, "high": dtype.largest} if dtype.floating else {}
    return Case(buffer=buffer, offset=0, layout=layout, dtype=dtype, **bounds | options)


@st.composite
def cases(draw, *, dtypes=None, max_size=20_000, like_torch=False):
    """`like_torch` keeps to aligned elements and strides that are not negative."""
    dtype = draw(st.sampled_from(list(dtypes or DTYPES.values())))
    # Drawing from a generator spreads a few examples far better than Hypothesis's bias to zero.
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = _shape(rng, max_size)
    strides = _strides(rng, shape, dtype.size, like_torch)
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    lead = int(rng.choice([0, 0, 1, 3, 8])) * (dtype.size if like_torch else 1)
    offset = lead - sum(reach for reach in reaches if reach < 0)
    end = offset + sum(reach for reach in reaches if reach > 0) + dtype.size
    buffer = np.full(end + 16, 0xFF, np.uint8)
    elements = np.ndarray(shape, stored_as(dtype), buffer, offset, strides)
    elements[...] = _contents(rng, math.prod(shape), dtype).reshape(shape)
    layout = layout_of(shape, strides, dtype.size, by_row=rng.random() < 0.8)
    largest = dtype.largest or INF
    bounds = [(-largest, largest)] * 3 + [(-INF, INF), (-INF, largest), (-3.1, 3.1), (0.0, 1e4)]
    low, high = bounds[rng.integers(len(bounds))]
    return Case(
        buffer=buffer,
        offset=offset,
        layout=layout,
        dtype=dtype,
        live_rows=int(rng.integers(layout.rows + 2)) if rng.random() < 0.4 else ALL_ROWS,
        low=low,
        high=high,
        tick=int(rng.integers(2**31)),
    )


def _shape(rng, max_size):
    shape = []
    for _ in range(rng.choice([0, 1, 2, 3, 4], p=[0.03, 0.17, 0.4, 0.25, 0.15])):
        room = max_size // math.prod(shape)
        size = round(room ** rng.random())
        shape.append(size if rng.random() < 0.7 else 1 << size.bit_length() - 1)
    if shape and rng.random() < 0.03:
        shape[0] = 0
    return [int(size) for size in rng.permutation(shape)]


def _strides(rng, shape, itemsize, like_torch):
    plain = rng.random() < 0.4
    order = range(len(shape))[::-1] if plain or rng.random() < 0.5 else rng.permutation(len(shape))
    kinds = ["dense", "dense", "gap", "step", "expanded"]
    kinds += [] if like_torch else ["reversed", "unaligned"]
    strides, extent = [0] * len(shape), itemsize
    for dim in order:
        kind = "dense" if plain else rng.choice(kinds)
        if kind != "expanded":
            extent += {"gap": 3 * itemsize, "step": extent, "unaligned": 1}.get(kind, 0)
            strides[dim] = -extent if kind == "reversed" else extent
            extent *= max(shape[dim], 1)
    return strides


def _contents(rng, size, dtype):
    if rng.random() < 0.15:
        return rng.integers(256, size=size * dtype.size, dtype=np.uint8).view(stored_as(dtype))
    if not dtype.floating:
        return encode(rng.normal(size=size) * rng.choice([1, 100, 1e9]), dtype)
    scales = [1, 1, 1, 1, 1e-3, 100]
    scales += [1e-20, 1e-30, 1e-40, 1e18, 1e36] if dtype.largest > 1e38 else []
    scales += [1e-300, 1e-135, 1e135, 1e300] if dtype.largest > 1e300 else []
    values = (rng.normal(size=size) + rng.choice([0, 0, 5, -5])) * rng.choice(scales)
    for special in (0.0, -0.0, NAN, INF, -INF, dtype.largest):
        if size and rng.random() < 0.2:
            values[rng.integers(size, size=rng.choice([1, 1, 3, size]))] = special
    return encode(values, dtype)


def hard_cases(*, max_size=None):
    """Cases that have each broken some way of writing a probe. torch can produce them all."""
    return [case for case in _hard_cases() if max_size is None or case.size <= max_size]


def _hard_cases():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(3, 1500))

    def stored(name, dtype, elements, **options):
        return case_of(elements, DTYPES[dtype], name=f"{dtype}-{name}", **options)

    def numbers(name, dtype, values, **options):
        return stored(name, dtype, encode(values, DTYPES[dtype]), **options)

    for dtype in ("float8_e4m3fn", "float8_e5m2", "int8", "uint8", "bool"):
        every = np.arange(256, dtype=np.uint8)
        yield stored("every-value", dtype, every)
        yield stored("every-value-in-one-row", dtype, every, by_row=False)
    for dtype in ("float16", "bfloat16", "int16"):
        yield stored("every-value", dtype, np.arange(65536, dtype=np.uint16).reshape(64, 1024))
    for dtype, top in [("float8_e4m3fn", 8), ("float8_e5m2", 4), ("float16", 1024)]:
        yield stored("subnormals", dtype, np.arange(top, dtype=f"u{DTYPES[dtype].size}")[None])

    for dtype in ("float32", "bfloat16", "float64"):
        for scale in (1e36, 1e19, 1e-19, 1e-22, 1e-30, 1e-39):
            yield numbers(f"near-{scale}", dtype, noise * scale)
        yield numbers("one-huge", dtype, np.where(noise == noise.max(), 1e30, noise))
        yield numbers("tiny-among-zeros", dtype, np.where(noise > 3, 1e-30, 0))
        yield numbers("largest", dtype, np.full((2, 700), DTYPES[dtype].largest))
    yield stored("least-subnormal", "float32", np.ones((2, 700), np.uint32))
    for scale in (1e300, 1e160, record.LARGE, record.SMALL, 1e-160, 1e-300, 1e-315):
        yield numbers(f"near-{scale:.0e}", "float64", noise * scale)
    yield numbers("every-scale", "float64", noise * [[1e300], [1], [1e-300]])

    for dtype in ("int64", "int32", "int16", "int8"):
        info = np.iinfo(dtype)
        yield stored("extremes", dtype, np.array([[info.min, info.max, 0] * 300], dtype))
        yield stored("only-least", dtype, np.full((2, 2100), info.min, dtype))
        yield stored("only-greatest", dtype, np.full((2, 2100), info.max, dtype))
    yield stored("beyond-float64", "int64", np.array([[2**62 + 1, 2**62 + 3] * 50], np.int64))
    yield stored("beyond-float32", "int32", np.array([[2**30 + 1, 2**30 + 3] * 50], np.int32))

    yield numbers("constant", "float32", np.full((1, 2**21 + 5), 0.1))
    yield numbers("constant", "float16", np.full((1, 2**20 + 5), 1.001))
    yield numbers("one-then-crumbs", "float32", [[1.0] * 64 + [5.9e-8] * 2**16])
    # The float32 nearest to 0.1 is above it, so a bound rounded to float32 would let it pass.
    yield numbers("just-out-of-bounds", "float32", [[0.1], [0.05], [-0.1]], low=-0.1, high=0.1)
    yield numbers("on-the-bounds", "float32", [[-2, 2], [0, 3]], low=-2.0, high=2.0)
    yield numbers("out-of-bounds", "int32", [[1, 2], [3, 40], [-9, 0]], low=-8.5, high=39.5)

    tall = np.ones((record.LAST_ROW + 70, 2))
    tall[[0, 63, 64, record.LAST_ROW - 1, record.LAST_ROW + 60], 1] = NAN
    yield numbers("more-rows-than-flags", "float32", tall)

    for dtype in DTYPES:
        yield numbers("0-d", dtype, 3)
        yield numbers("no-rows", dtype, np.zeros((0, 5)))
        yield numbers("empty-rows", dtype, np.zeros((5, 0)))
        yield numbers("zeros", dtype, np.zeros((2, 333)))
        yield numbers("odd-positive", dtype, 2 + np.abs(noise[:, :1031]))
        yield numbers("odd-negative", dtype, -2 - np.abs(noise[:, :37]))
        yield numbers("no-live-rows", dtype, noise[:, :9], live_rows=0)
        if DTYPES[dtype].floating:
            padded = noise[:, :300].copy()
            padded[2, ::3], padded[2, 1] = NAN, -INF
            yield numbers("nan-in-padding", dtype, padded, live_rows=2)
            yield numbers("nan-in-a-live-row", dtype, padded)
            yield numbers("nan-last", dtype, [[*noise[0, :1026], NAN]])
            yield numbers("nothing-finite", dtype, [[NAN, -NAN], [INF, -INF]])
            yield numbers("unbounded", dtype, [[INF, 1], [-INF, 1], [NAN, 1]], low=-INF, high=INF)
            yield numbers("top-k", dtype, np.where(noise > 2, noise, -INF), low=-INF)
