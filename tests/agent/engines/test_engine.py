"""The part of a plugin that all engines share."""

from types import SimpleNamespace

import pytest
import torch

import tensortap as tap
from tensortap import testing
from tensortap._base import clock
from tensortap._core import agent as agents
from tensortap._core.models import registry
from tensortap._core.step import Step
from tensortap.engines import step_trace
from tensortap.engines.engine import Engine, start_agent, worker_resource
from tensortap.fleet.stuck_steps import StuckSteps
from tensortap.integrations.pytorch.profiler import StepProfiler
from tensortap_proto import attributes as names
from tests.support.threads import on_another_thread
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
            on_another_thread(StuckSteps(60, records.append).tick)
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
    on_another_thread(StuckSteps(60, lambda record: None).tick)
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


def take_step(engine, *, inside=lambda: None, error=None):
    engine.begin_step(step := Step(("a", "b"), load=5, queued=3), new_requests=["b", "b"])
    engine.begin_call("forward")
    inside()
    engine.end_call()
    engine.begin_call("sample")
    step.phase = "mixed"
    engine.end_step(error)


@pytest.mark.parametrize("waiting", [0, 8], ids=["at once", "later"])
def test_a_steps_spans_are_the_same_whenever_they_are_made(monkeypatch, waiting):
    def inside():
        with tap.event("op", "inner"):
            tap.logger("engine").warning("within a call")

    monkeypatch.setattr(step_trace, "_MAX_WAITING", waiting)
    with testing.record() as telemetry:
        take_step(engine := Engine("some", ("tiny", "v1")), inside=inside)
        assert tap.traceparent() is None
        engine.close()
    step, *under = (telemetry.span(name) for name in ("some.step", "some.forward", "some.sample"))
    forward, sample, inner = *under, telemetry.span("inner")
    model = {names.MODEL_NAME: "tiny", names.MODEL_VERSION: "v1"}
    assert {key: step.attributes[key] for key in step.attributes.keys() - {names.CATEGORY}} == {
        **model,
        names.STEP_REQUESTS: 2,
        names.STEP_TOKENS: 5,
        names.STEP_PHASE: "mixed",
        names.STEP_QUEUED: 3,
        names.STEP_NEW_REQUEST_IDS: ("b",),
    }
    assert all(model.items() <= call.attributes.items() for call in under)
    assert {(one.trace_id, one.parent_id) for one in (*under, inner)} == {
        (step.trace_id, step.span_id)
    }
    times = [step.start_ns, forward.start_ns, inner.start_ns, forward.end_ns, sample.start_ns]
    times += [sample.end_ns, step.end_ns]
    assert times == sorted(times)
    assert [log.trace_id for log in telemetry.logs] == [step.trace_id]


def test_a_steps_spans_arrive_without_a_flush_and_a_shutdown_finds_none_open(engine, agent):
    take_step(engine)
    agent.wait_for(lambda: agent.named("some.step"))
    take_step(engine)
    assert not agents.running.held_events
    assert tap.flush()
    assert [len(agent.named(f"some.{name}")) for name in ("step", "forward", "sample")] == [2] * 3


def test_sampling_keeps_whole_only_the_steps_that_failed_or_logged_an_error():
    with testing.record() as telemetry:
        agents.running.set_sample_ratio(0)
        take_step(engine := Engine("some", ("tiny", None)))
        take_step(engine, inside=lambda: tap.logger("engine").error("it goes on"))
        take_step(engine, error=ValueError("no token"))
        engine.close()
        assert tap.flush()
        assert tap.counters() == {"spans.sampled_out": 3}
    found = [(one.name, bool(one.error)) for one in telemetry.spans if one.name.startswith("some.")]
    sound = [(f"some.{name}", False) for name in ("step", "forward", "sample", "forward")]
    assert sorted(found) == sorted([*sound, ("some.sample", True), ("some.step", True)])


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
