import time

import pytest
import torch
from torch import nn

import tensortap as tap
from tests.tensors.models import batch, changed_weights, described, flip, net

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gpu_and_a_cpu_agree_for_any_strides(agent, dtype):
    values, found = (torch.randn(1531, 2050) * 9).to(dtype), []
    for x in (values, values.cuda()):
        model = nn.Module()
        for index, view in enumerate([x, x.t(), x[::2, 3:], x.view(-1)[1:], x[0, :3], x[4, 4]]):
            model.register_parameter(f"view{index}", nn.Parameter(view, requires_grad=False))
        with tap.watch(model) as watch:
            found.append(described(watch).weights)
    assert len(found[0].parameters) == 6
    assert found[0] == found[1]


def test_a_bit_past_4_gib_changes_the_checksum(agent):
    model = nn.Module()
    model.big = nn.Parameter(torch.zeros(2**30 + 4096, device="cuda"))
    with tap.watch(model) as watch:
        before = described(watch).weights.digest
        with watch.updating():
            model.big.data[-1] = 1e-45
        assert described(watch).weights.digest != before


def test_steps_find_a_flipped_bit_without_a_sync(agent):
    model, x = net().cuda(), batch(device="cuda")
    with tap.watch(model):
        flip(model.head.weight)
        torch.cuda.set_sync_debug_mode("error")
        deadline = time.monotonic() + 20
        while not agent.logs and time.monotonic() < deadline:
            model(x)
            time.sleep(0.01)
    assert changed_weights(agent) == ["head.weight"]
