import math

import pytest
import torch

import tensortap as tap
from tensortap import testing
from tensortap._core.outputs import outputs
from tensortap.engines.entropy import EntropySampler
from tensortap_collector.analyze.outputs import OutputHealth
from tests.support.answers import AND_AND


def test_answers_and_entropies_leave_the_gpu_without_a_wait():
    model, tokens = torch.nn.Linear(1, 1), torch.tensor(AND_AND, device="cuda")
    logits = torch.zeros(2, 16, device="cuda")
    with testing.record(), tap.watch(model, name="llm") as watch:
        torch.cuda.set_sync_debug_mode("error")
        watch.output("r1", tokens)
        EntropySampler(("llm", None)).sample(logits, ["r1", "r2"])
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        assert tap.flush(30)
        health = OutputHealth.of(outputs.describe().values())
    assert (health.collapsed, health.entropy) == (1, pytest.approx(math.log(16), abs=1e-3))
