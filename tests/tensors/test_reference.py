"""The reference is the yardstick for the kernels, so it is held to exact arithmetic here."""

import dataclasses
import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given

from tensortap.tensors.probes import record, reference
from tensortap.tensors.probes.layout import DTYPES
from tensortap.tensors.stats import decode
from tests.tensors.cases import case_of, cases, hard_cases, run_on_host, seeded

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def rows_of(case):
    """Python numbers, as torch decodes them."""
    if not case.size:
        return []
    raw = torch.frombuffer(bytearray(case.elements().tobytes()), dtype=torch.uint8)
    if case.dtype.name == "bool":
        values = (raw != 0).int()
    else:
        values = raw.view(getattr(torch, case.dtype.name))
    return (values.double() if case.dtype.floating else values).view(case.layout.rows, -1).tolist()


def assert_exact(case):
    rows = rows_of(case)
    live = [x for row in rows[: case.live_rows] for x in row]
    finite = [x for x in live if math.isfinite(x)]
    flagged = {
        min(index, record.LAST_ROW)
        for index, row in enumerate(rows[: case.live_rows])
        if not all(case.low <= x <= case.high for x in row)
    }
    words = run_on_host(reference.probe_for, case)
    stats = decode(words, case.dtype)

    assert (stats.count, stats.zeros) == (len(live), live.count(0))
    assert stats.nan == sum(map(math.isnan, live))
    assert (stats.posinf, stats.neginf) == (live.count(math.inf), live.count(-math.inf))
    padding = [x for row in rows[case.live_rows :] for x in row]
    assert stats.padding_nonfinite == len(padding) - sum(map(math.isfinite, padding))
    assert (stats.min, stats.max) == (min(finite, default=None), max(finite, default=None))
    assert record.flagged_rows(words) == sorted(flagged)
    assert words.view(np.float64)[record.PROBES] == 1
    assert int(words[record.ROWS]) == case.layout.rows
    assert int(words[record.FIRST]) == case.tick ^ record.ONES
    assert int(words[record.FIRST_FLAGGED]) == (case.tick ^ record.ONES if flagged else 0)
    if finite:
        # Scaling by a power of two loses nothing that matters, and keeps fsum from overflowing.
        _, exponent = math.frexp(stats.absmax)
        scaled = [math.ldexp(x, -exponent) for x in finite]
        unit = Fraction(2) ** exponent / len(finite)
        error = abs(Fraction(stats.mean) - Fraction(math.fsum(scaled)) * unit)
        assert error <= Fraction(math.fsum(map(abs, scaled)) * 1e-12) * unit + Fraction(5e-324)
        assert math.isclose(stats.l2norm, math.hypot(*finite), rel_tol=1e-12, abs_tol=5e-324)


@pytest.mark.parametrize("case", hard_cases(max_size=100_000), ids=lambda case: case.name)
def test_hard_cases_agree_with_exact_arithmetic(case):
    assert_exact(case)


@seeded(200)
@given(cases(max_size=2000))
def test_any_layout_agrees_with_exact_arithmetic(case):
    assert_exact(case)


@pytest.mark.parametrize("shape", [(1, 70_001), (3, 2, 40_000), (700, 100)])
def test_rows_keep_their_numbers_across_chunks(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    values[-1].flat[-1] = np.nan
    assert_exact(case_of(values, DTYPES["float32"]))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_each_fp8_value_decodes_as_in_torch(name):
    for bits in range(256):
        assert_exact(case_of(np.uint8(bits), DTYPES[name]))


def test_probes_accumulate_as_records_merge():
    dtype = DTYPES["float32"]
    parts = [
        case_of(np.float32([[1, 2], [np.nan, 0]]), dtype, tick=7),
        case_of(np.float32([[-4], [8], [1]]), dtype, tick=3),
        case_of(np.float32([[np.inf]]), dtype, tick=9),
    ]
    shared, merged = record.empty(1), record.empty(1)
    for part in parts:
        arguments = part.live_rows, part.low, part.high, part.tick
        reference.probe_for(dtype)(part.address, part.layout, shared, 0, *arguments)
        record.merge(merged, run_on_host(reference.probe_for, part)[np.newaxis])

    assert shared.tolist() == merged.tolist()
    assert (~shared[0, [record.FIRST, record.FIRST_FLAGGED]]).tolist() == [3, 7]


def test_a_strided_tensor_is_never_copied_whole():
    values = np.ones((2, 2**22), np.float32)
    case = case_of(values, DTYPES["float32"])
    every_other = case.layout._replace(row_size=2**21, inner=((2**21, 8),), dense=False)
    tracemalloc.start()
    try:
        words = run_on_host(reference.probe_for, dataclasses.replace(case, layout=every_other))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert decode(words, case.dtype).count == 2**22
    assert peak < values.nbytes / 16
