"""The part of a plugin that all engines share."""

from types import SimpleNamespace

import pytest
import torch

import tensortap as tap
from tensortap._base import clock
from tensortap._core.models import registry
from tensortap._core.step import Step
from tensortap.engines.engine import Engine, start_agent, worker_resource
from tensortap.fleet.stuck_steps import StuckSteps
from tensortap.integrations.pytorch.profiler import StepProfiler
from tensortap_proto import attributes as names
from tests.tensors.models import batch, net


@pytest.fixture
def engine(agent):
    made = Engine("some", ("tiny", None))
    made.model = net()
    made.model_loaded(made.model, layers=[], checksums=False, shard=None)
    yield made
    made.close()


def test_a_step_that_waits_between_two_calls_is_not_stuck(engine, monkeypatch):
    def stuck_an_hour_later():
        records, later = [], clock.now_ns() + 3600 * 10**9
        with monkeypatch.context() as patch:
            patch.setattr(clock, "now_ns", lambda: later)
            StuckSteps(60, records.append).tick()
        return [list(record.attributes[names.REQUEST_ID]) for record in records]

    engine.begin_step(Step(request_ids=("a",)))
    engine.begin_call("forward")
    engine.end_call()
    assert stuck_an_hour_later() == []
    engine.begin_call("sample")
    assert stuck_an_hour_later() == [["a"]]


@pytest.mark.parametrize("can_hang", [False, True])
def test_only_a_warmup_that_is_as_short_as_a_step_can_be_stuck(engine, monkeypatch, can_hang):
    engine.begin_warmup(can_hang=can_hang)
    later = clock.now_ns() + 3600 * 10**9
    monkeypatch.setattr(clock, "now_ns", lambda: later)
    StuckSteps(60, lambda record: None).tick()
    assert engine.fault() == ("a step is stuck" if can_hang else "")
    engine.end_warmup()
    assert engine.fault() == ""


def test_a_profile_covers_all_calls_of_a_step_in_its_trace(engine, agent):
    StepProfiler("setting", 1, registry.watches())
    engine.begin_step(Step())
    engine.begin_call("forward")
    logits = engine.model(batch())
    engine.end_call()
    engine.begin_call("sample")
    logits.argmax()
    engine.end_step()
    assert tap.flush(20)
    assert agent.span("torch.profiler").parent_span_id == agent.span("some.step").span_id
    assert agent.named("aten::linear")
    assert agent.named("aten::argmax")


def test_a_rank_names_its_own_gpu(monkeypatch):
    def properties(device):
        return SimpleNamespace(uuid=f"0000-{device.index}", name="H100")

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    found = worker_resource(3, torch.device("cuda:1"))
    assert found == {names.RANK: 3, names.GPU_ID: "GPU-0000-1", names.GPU_MODEL: "H100"}


def test_an_agent_that_the_program_started_keeps_its_settings(agent):
    start_agent("some", {names.RANK: 3}, role="rank")
    with tap.event("op", "work"):
        pass
    assert tap.flush()
    assert (agent.resources[-1][names.SERVICE_NAME], agent.resources[-1][names.RANK]) == ("test", 3)
