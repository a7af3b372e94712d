import ctypes
import dataclasses
import mmap
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

import tensortap
from tensortap._core.step import ALL_ROWS
from tensortap.tensors.probes import record, reference
from tensortap.tensors.probes.layout import DTYPES, layout_of
from tensortap.tensors.stats import decode
from tests.tensors.cases import (
    assert_matches_reference,
    case_of,
    cases,
    hard_cases,
    run_on_host,
    seeded,
)

pytest.importorskip("numba")

from numba.core import event

from tensortap.tensors.probes import cpu

FLOAT32 = DTYPES["float32"]


def check(case):
    assert_matches_reference(case, run_on_host(cpu.probe_for, case))


def probe_array(array, records=None, *, slot=0, probe_for=cpu.probe_for, high=1e30, tick=0):
    records = record.empty(1) if records is None else records
    layout = layout_of(array.shape, array.strides, array.itemsize)
    probe = probe_for(DTYPES[array.dtype.name])
    probe(array.ctypes.data, layout, records, slot, ALL_ROWS, -high, high, tick)
    return records[slot]


@pytest.mark.parametrize("case", hard_cases(), ids=lambda case: case.name)
def test_hard_cases_match_the_reference(case):
    check(case)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_any_layout_matches_the_reference(dtype):
    @seeded(60)
    @given(cases(dtypes=[dtype]))
    def matches(case):
        check(case)

    matches()


@pytest.mark.parametrize("odd", [np.nan, -np.inf, 1e30, 9.0, 0.0])
def test_one_odd_value_is_seen_in_any_lane_and_blamed_on_its_row(odd):
    for index in [*range(40), *range(1000, 1040), *range(1070, 1110)]:
        values = np.ones((30, 37), np.float32)
        values.flat[index] = odd
        check(case_of(values, FLOAT32, low=-8.0, high=8.0))


def test_probes_accumulate_in_one_record():
    ours, expected = record.empty(1), record.empty(1)
    for tick, values in [(7, [[1, 2], [np.nan, 0]]), (3, [[-4], [8], [1]]), (9, [[np.inf]])]:
        probe_array(np.float32(values), ours, tick=tick)
        probe_array(np.float32(values), expected, tick=tick, probe_for=reference.probe_for)
    assert ours.tolist() == expected.tolist()


def test_a_dense_tensor_may_have_over_2_to_the_31_elements():
    values = np.zeros((3, 2**30 // 3 * 2 + 9), np.uint8)  # untouched pages take no memory
    values[-1, -1] = 200
    words = probe_array(values, high=100)
    stats = decode(words, DTYPES["uint8"])

    assert values.size > 2**31
    assert (stats.count, stats.zeros, stats.max) == (values.size, values.size - 1, 200)
    assert record.flagged_rows(words) == [2]


def test_an_expanded_tensor_may_have_over_2_to_the_31_elements():
    row = np.float32([0.1, 0.3] * 2**13)
    values = np.broadcast_to(row, (2**17 + 1, row.size))
    stats = decode(probe_array(values), FLOAT32)

    assert stats.count == values.size > 2**31
    assert stats.mean == pytest.approx(0.2, rel=1e-5)
    assert stats.l2norm == pytest.approx((0.05 * values.size) ** 0.5, rel=1e-5)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_nothing_outside_the_tensor_is_read(dtype):
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for fence in (pages[:page], pages[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    middle = pages[page:-page]
    middle[:] = 0xFF

    for count in (1, 15, 17, 101):
        for step in (dtype.size, 2 * dtype.size):
            layout = layout_of([count], [step], dtype.size)
            for offset in (0, page - dtype.size - (count - 1) * step):
                case = case_of([], dtype)
                check(dataclasses.replace(case, buffer=middle, offset=offset, layout=layout))


@pytest.mark.parametrize("slot", [-1, 2])
def test_a_slot_outside_the_table_is_refused(slot):
    records = record.empty(2)
    with pytest.raises(IndexError, match="no such slot"):
        probe_array(np.ones(3, np.float32), records, slot=slot)
    assert not records.any()


def test_no_layout_or_kind_of_number_causes_a_compile():
    cpu.probe_for(FLOAT32)
    values = np.ones((4, 6, 80), np.float32)
    with event.install_recorder("numba:compiler_lock") as compiles:
        for view in (values, values.T, values[::-1, ::2], values[:0], values[0, 0, 0, ...]):
            probe_array(view, high=2, tick=np.int32(4), slot=np.int64(0))
    assert not compiles.buffer


def test_the_hot_loop_is_vectorised():
    packed = {
        "x86_64": [r"minps", r"maxps", r"addps", r"cmpeqps"],
        "aarch64": [r"fcmgt\s+v\d+\.4s", r"fmla\s+v\d+\.4s", r"fcmeq\s+v\d+\.4s"],
    }.get(platform.machine())
    if packed is None:
        pytest.skip("this instruction set is not listed")
    (assembly,) = cpu.compile_kernel(FLOAT32, cache=False).inspect_asm().values()
    assert [pattern for pattern in packed if not re.search(pattern, assembly)] == []


def compiles_in_a_new_process(names, **environment):
    """Checks those dtypes on their hard cases, and says whether anything had to be compiled."""
    script = """if True:
        import sys
        from numba.core import event
        from tensortap.tensors.probes import cpu
        from tests.tensors.cases import assert_matches_reference, hard_cases, run_on_host

        with event.install_recorder("numba:compile") as compiles:
            for case in hard_cases(max_size=100_000):
                if case.dtype.name in sys.argv:
                    assert_matches_reference(case, run_on_host(cpu.probe_for, case))
        print(bool(compiles.buffer))
    """
    result = subprocess.run(
        [sys.executable, "-c", script, *names],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return {"True\n": True, "False\n": False}[result.stdout]


@pytest.mark.slow
def test_a_second_process_loads_the_kernel_unless_the_cache_is_damaged(tmp_path):
    assert compiles_in_a_new_process(["int8"], NUMBA_CACHE_DIR=tmp_path)
    assert not compiles_in_a_new_process(["int8"], NUMBA_CACHE_DIR=tmp_path)
    (cached,) = tmp_path.rglob("*.nbc")
    cached.write_bytes(cached.read_bytes()[:100])
    assert compiles_in_a_new_process(["int8"], NUMBA_CACHE_DIR=tmp_path)


@pytest.mark.slow
def test_it_works_with_nowhere_to_keep_a_cache(tmp_path):
    package = tmp_path / "tensortap"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(tensortap.__file__).parent, package, ignore=ignore)
    # A file in the place of a folder stops root too, which permissions would not.
    blocked = package / "tensors" / "kernels" / "__pycache__"
    blocked.touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked)

    assert compiles_in_a_new_process(["int8"], PYTHONPATH=tmp_path, **nowhere)
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.slow
def test_a_processor_without_extensions_gives_the_same_results(tmp_path):
    names = ["float16", "float8_e4m3fn"]  # these decode differently without F16C
    assert compiles_in_a_new_process(names, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=tmp_path)


def test_it_works_with_numba_switched_off():
    assert not compiles_in_a_new_process(["float32"], NUMBA_DISABLE_JIT=1)
