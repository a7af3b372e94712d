import numpy as np
import pytest
import torch
from hypothesis import given

import tensortap as tap
from tensortap.tensors.probes import record
from tensortap.tensors.probes.layout import DTYPES, View
from tests.tensors.cases import assert_matches_reference, cases, hard_cases, seeded


def check(case):
    from tensortap.tensors.probes.cuda_driver import driver_for

    driver = driver_for("cuda:0")
    buffer = torch.from_numpy(case.buffer).cuda()
    table = torch.zeros(3, record.WORDS, dtype=torch.int64, device="cuda")
    live_rows = torch.tensor([case.live_rows], device="cuda")
    bounds = torch.tensor([case.low, case.high], dtype=torch.float64, device="cuda")
    view = View(buffer.data_ptr() + case.offset, case.dtype, case.layout, "cuda:0", ())
    addresses = (tensor.data_ptr() for tensor in (table[1], live_rows, bounds))
    driver.probe(view, *addresses, case.tick, driver.stream())
    records = table.cpu().numpy().view(np.uint64)
    assert not records[[0, 2]].any()
    assert_matches_reference(case, records[1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_hard_cases_match_the_reference(dtype):
    for case in hard_cases():
        if case.dtype.name == dtype:
            check(case)


@seeded(600)
@given(cases(max_size=300_000, like_torch=True))
def test_any_case_matches_the_reference(case):
    check(case)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("stride", [1, 2])
def test_more_than_2_to_the_31_elements_are_counted_exactly_without_a_copy(dtype, stride):
    size = 2**31 + 12345
    tensor = torch.ones(size * stride, dtype=dtype, device="cuda")[::stride]
    tensor[-1], tensor[2**31 + 5] = 9, 0
    tap.stats(tensor[:1])
    torch.cuda.reset_peak_memory_stats()
    s = tap.stats(tensor)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert (s.count, s.zeros, s.min, s.max) == (size, 1, 0, 9)
    assert (s.mean, s.l2norm) == pytest.approx((1, size**0.5), rel=1e-5)


@pytest.mark.parametrize("value", [0.1, 1e36, 1e-30])
def test_sums_over_a_gigabyte_do_not_drift(value):
    s = tap.stats(torch.full((2**28,), value, device="cuda"))
    assert (s.mean / value, s.l2norm / value) == pytest.approx((1, 2**14), rel=1e-5)
