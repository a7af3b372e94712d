import pytest
import torch

import tensortap as tap
from tensortap._core.models import registry
from tensortap.tensors.checksums import schedule
from tensortap_proto import fleet_pb2
from tests.tensors.models import changed_weights, flip, read_only_in_steps
from tests.vllm import standin
from tests.vllm.standin import Engine


@pytest.fixture(autouse=True)
def _long_slices(monkeypatch):
    monkeypatch.setattr(schedule, "INTERVAL_NS", 0)
    read_only_in_steps(monkeypatch)
    monkeypatch.setattr("tensortap.tensors.runner.SHARE", 1e6)


def weights():
    model = fleet_pb2.Model()
    registry.watches()[-1].describe(model, sent=())
    return model.weights


def serve(engine):
    for _ in range(6):
        engine.step({"a": [5]})


@pytest.mark.parametrize("mode", ["1", "layers"])
def test_a_flipped_bit_is_reported_by_its_name_in_vllms_model(enable, mode):
    sink, engine = enable(mode), Engine(data_parallel_size=2, data_parallel_rank=1)
    assert (weights().shard, weights().revision) == ("rank 3 of tp 4, pp 1, dp 1 of 2", "")
    assert weights().digest
    flip(engine.worker.get_model().lm_head.weight)
    serve(engine)
    assert changed_weights(sink) == ["lm_head.weight"]


def test_sleeping_weights_are_not_read_and_wake_as_the_same_revision(enable):
    sink, engine = enable(), Engine()
    before, weight = weights(), engine.worker.get_model().lm_head.weight.data
    kept = weight.clone()
    engine.worker.sleep(1)
    weight.zero_()
    registry.watches()[-1].tick()
    assert weights().updating
    weight.copy_(kept)
    serve(engine)
    assert weights() == before
    assert changed_weights(sink) == []


def test_a_weight_transfer_is_an_update_even_with_steps_in_it(enable):
    sink, engine = enable(), Engine()
    engine.worker.start_weight_update()
    serve(engine)
    with torch.no_grad():
        engine.worker.get_model().lm_head.weight.mul_(1.1)
    serve(engine)
    engine.worker.finish_weight_update()
    serve(engine)
    assert weights().revision
    assert weights().digest
    assert changed_weights(sink) == []


@pytest.mark.parametrize("cause", ["variable", "balancing", "renamed method"])
def test_weights_that_may_change_unannounced_get_no_checksums(enable, monkeypatch, cause):
    if cause == "variable":
        monkeypatch.setenv("TENSORTAP_VLLM_CHECKSUMS", "0")
    elif cause == "renamed method":
        monkeypatch.delattr(standin.Worker, "sleep")
    enable()
    serve(Engine(enable_eplb=cause == "balancing"))
    assert (weights().digest, weights().updating) == (0, False)
    assert ("vllm.mismatches" in tap.counters()) == (cause == "renamed method")
