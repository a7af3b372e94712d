"""What reads a step besides its probes: stuck detection, profiles and request records."""

import pytest

import tensortap as tap
from tensortap._base import clock
from tensortap._core import agent
from tensortap._core.models import registry
from tensortap._core.step import Step
from tensortap.engines.engine import Engine as EngineAdapter
from tensortap.engines.engine import Feature, Hook
from tensortap.fleet.stuck_steps import StuckSteps
from tensortap.integrations.pytorch.profiler import StepProfiler
from tensortap_proto import attributes as names
from tests.tensors.models import batch, net
from tests.vllm import standin
from tests.vllm.standin import Engine, SchedulerOutput
from tests.vllm.test_probes import BOTH_MODES, HEALTHY, blame


def stuck_an_hour_later(monkeypatch):
    records, later = [], clock.now_ns() + 3600 * 10**9
    with monkeypatch.context() as patch:
        patch.setattr(clock, "now_ns", lambda: later)
        StuckSteps(60, records.append).tick()
    return records


@pytest.mark.parametrize("runner", ["new", "old"])
@BOTH_MODES
def test_a_hang_in_the_forward_pass_is_stuck(enable, monkeypatch, mode, runner):
    if runner == "old":
        monkeypatch.setattr(standin.GPUModelRunner, "__module__", "vllm.v1.worker.gpu_model_runner")
    sink, engine, records = enable(mode), Engine(), []
    embedding = engine.worker.get_model().model.embed_tokens
    embedding.register_forward_hook(lambda *_: records.extend(stuck_an_hour_later(monkeypatch)))
    engine.step(HEALTHY)
    assert tap.flush()

    (record,) = records
    assert record.message.startswith("A step of tiny is stuck: it has not ended")
    assert set(record.attributes[names.REQUEST_ID]) == set(HEALTHY)
    assert "in execute_model" in record.attributes[names.EXCEPTION_STACKTRACE]
    assert record.parent.span_id.to_bytes(8) == sink.span("vllm.step").span_id
    assert stuck_an_hour_later(monkeypatch) == []


def test_a_worker_that_waits_for_the_call_to_sample_is_not_stuck(enable, monkeypatch):
    enable()
    worker = Engine().worker
    assert worker.execute_model(SchedulerOutput({"a": 1}, _tokens={"a": [5]})) is None
    assert stuck_an_hour_later(monkeypatch) == []


@BOTH_MODES
def test_a_profile_covers_the_forward_pass_and_sampling_in_the_steps_trace(enable, mode):
    sink, engine = enable(mode), Engine()
    StepProfiler("setting", 1, registry.watches())
    engine.step(HEALTHY)
    assert tap.flush(20)
    assert sink.span("torch.profiler").parent_span_id == sink.span("vllm.step").span_id
    assert sink.named("aten::embedding")
    assert sink.named("aten::argmax")


@BOTH_MODES
def test_request_records_get_each_real_step_once(enable, monkeypatch, mode):
    enable(mode)
    engine, steps, finished = Engine(), [], []
    monkeypatch.setattr(agent.running.requests, "add_step", steps.append)
    monkeypatch.setattr(agent.running.requests, "finish", finished.append)
    engine.worker.compile_or_warm_up_model()
    engine.step({"a": [5, 6, 7]})
    engine.step({"b": [5, 6], "a": [8]})
    engine.step({"a": [9], "b": [7]})
    engine.worker.execute_model(SchedulerOutput({}, finished_req_ids={engine._internal["a"]}))

    assert [(one.request_ids, one.row_ends, one.phase, one.load) for one in steps] == [
        (("a",), (3,), "prefill", 3),
        (("a", "b"), (1, 3), "mixed", 3),
        (("a", "b"), (1, 2), "decode", 2),
    ]
    assert {one.model for one in steps} == {("tiny", "v2")}
    assert finished == ["a"]


def test_an_engine_whose_step_is_one_call_needs_only_hooks_and_a_description(agent):
    class Runner:
        model = net()

        def forward(self, ids, rows):
            return self.model(rows)

    def begin(engine, ids, rows):
        engine.begin_step(Step(request_ids=tuple(ids), live_rows=len(ids), load=len(ids)))
        engine.begin_call("forward")
        engine.start_checking()

    def end(engine, logits, error):
        engine.observe("logits", logits)
        engine.end_step(error)

    runner, engine = Runner(), EngineAdapter("other", ("m", None))
    hooks = [Hook("runner", "forward", begin, end)]
    assert Feature("Other", "steps").attach(hooks, {"runner": runner}, engine)
    engine.model_loaded(runner.model, layers=["blocks"], checksums=False, shard=None)
    runner.forward(["a", "b"], batch(4, nan_rows=[1, 3]))
    engine.close()
    assert blame(agent) == ("blocks.0", ["b"], True)
    assert agent.span("other.forward").parent_span_id == agent.span("other.step").span_id
