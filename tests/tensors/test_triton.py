import dataclasses
import importlib.util
import itertools

import numpy as np
import pytest
from hypothesis import given

from tensortap.tensors.probes.layout import DTYPES, layout_of
from tests.tensors import triton_offline
from tests.tensors.cases import assert_matches_reference, case_of, cases, hard_cases, seeded
from tests.tensors.checksums import by_definition, random_array, views

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

# The others do not fit fp32, so they take the float64 pass alone.
QUICK = [name for name in DTYPES if name not in ("float64", "int64", "int32")]
SERVED = ("bfloat16", "float16", "float32")
CAPABILITIES = [90, *(pytest.param(one, marks=pytest.mark.slow) for one in (80, 100))]


@pytest.fixture(scope="module")
def interpreter():
    with triton_offline.process(interpret=True) as pool:
        yield pool


@pytest.fixture(scope="module")
def ptx():
    with triton_offline.process(interpret=False) as pool:
        yield lambda *kernel: pool.submit(triton_offline.ptx, *kernel).result()


def check(interpreter, *some):
    for case, words in zip(some, interpreter.map(triton_offline.interpret, some), strict=True):
        assert_matches_reference(case, words)


@seeded(25)
@given(case=cases(max_size=6000, like_torch=True))
def test_the_interpreted_kernel_matches_the_reference(interpreter, case):
    check(interpreter, case)


@pytest.mark.parametrize(
    "dtype",
    [one if one in SERVED else pytest.param(one, marks=pytest.mark.slow) for one in DTYPES],
)
def test_the_interpreted_kernel_gets_hard_cases_right(interpreter, dtype):
    check(interpreter, *(case for case in hard_cases(max_size=70_000) if case.dtype.name == dtype))


@pytest.mark.parametrize("dtype", [*DTYPES, None])
def test_the_interpreted_kernels_pass_their_known_answer_tests(interpreter, dtype):
    assert interpreter.submit(triton_offline.known_answers, dtype).result() == [""]


def test_a_program_that_takes_several_rounds_keeps_padding_apart(interpreter):
    values = np.random.default_rng(0).normal(size=(9, 8000)).astype(np.float32)
    values[8] = 1e6
    check(interpreter, case_of(values, DTYPES["float32"], live_rows=8))


def test_more_strided_dimensions_than_the_kernel_takes_are_one_probe(interpreter):
    values = np.random.default_rng(0).normal(size=(3,) * 6).astype(np.float32)
    layout = layout_of((2,) * 6, values.strides, 4)
    assert len(layout.inner) == 5
    check(interpreter, dataclasses.replace(case_of(values, DTYPES["float32"]), layout=layout))


def test_a_probe_that_is_turned_off_writes_nothing(interpreter):
    case = case_of(np.full((3, 4001), np.nan, np.float32), DTYPES["float32"], live_rows=-1)
    assert not interpreter.submit(triton_offline.interpret, case).result().any()


@pytest.mark.parametrize("itemsize", [1, 2, 8])
def test_the_interpreted_checksums_agree_with_their_definition(interpreter, itemsize):
    values = random_array(itemsize)
    found = interpreter.submit(triton_offline.checksums, values).result()
    assert found == [by_definition(view) for view in views(values)]


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_variant_compiles_and_dense_ones_load_16_bytes_at_a_time(ptx, capability):
    for kernel in ("configure", "collect"):
        assert f".entry {kernel}" in ptx(kernel, capability)
    for dtype, dense in itertools.product(DTYPES, (True, False)):
        found = ptx("probe", capability, dtype, dense)
        assert f".target sm_{capability}" in found
        if dense and dtype in QUICK:
            assert found.count("ld.global.v4.b32") >= 4, dtype


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_checksums_compile_and_load_blocks_16_bytes_at_a_time(ptx, capability):
    assert ".v4.b32" in ptx("of_blocks", capability)
    assert ".entry of_units" in ptx("of_units", capability)
