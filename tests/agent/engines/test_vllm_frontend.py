"""The hooks into vLLM's front end, on stand-ins for its states."""

from types import SimpleNamespace

import pytest

from tensortap import testing
from tensortap._core import checks
from tensortap._core.backlog import backlog
from tensortap._core.outputs import outputs
from tensortap.engines.vllm import frontend
from tensortap_collector.analyze.outputs import Counts, OutputHealth
from tensortap_proto.fleet_pb2 import Check
from tensortap_proto.request_records import Usage, usage_in
from tests.support.answers import AND_AND

_BENDS = ("ignore_eos", "min_tokens", "logit_bias", "allowed_token_ids", "structured_outputs")
_CONFIG = SimpleNamespace(served_model_name="llm", revision=None)


@pytest.fixture(autouse=True)
def _no_ticks_and_no_vllm(monkeypatch):
    monkeypatch.setattr(backlog, "tick", bool)
    monkeypatch.setattr(frontend, "client_id", lambda own_id: own_id.rpartition("_")[2])


def sequence(own_id, index=0):
    tokens, unbent = list(AND_AND), dict.fromkeys((*_BENDS, "trace_decode_token_ids"))
    times = {"queued_ts": 1.0, "scheduled_ts": 1.25, "first_token_latency": 0.5}
    return SimpleNamespace(
        request_id=own_id,
        sampling_params=SimpleNamespace(temperature=0.0, top_k=0, **unbent),
        stats=SimpleNamespace(arrival_time=0.0, num_preemptions=1, **times),
        detokenizer=SimpleNamespace(output_token_ids=tokens, num_output_tokens=tokens.__len__),
        prompt_token_ids=[1, 2, index],
        prompt_len=3,
        num_cached_tokens=2,
        request_index=index,
        is_prefilling=False,
    )


def serve(*states):
    follower = frontend.RequestFollower()
    processor = SimpleNamespace(request_states={one.request_id: one for one in states})
    frontend._add_request(lambda _: None, SimpleNamespace(model_config=_CONFIG))
    for state in states:
        follower.adding(processor, state)
        follower.added(None, None)
    for state in states:
        follower.finished(processor, state, "length")


def test_samples_add_up_as_they_were_at_their_end_whatever_the_caller_does_to_their_lists():
    states = [sequence(f"{index}_chatcmpl-r", index) for index in range(2)]
    with testing.record() as telemetry:
        serve(*states)
        for state in states:
            state.prompt_token_ids += [7] * 100
            state.detokenizer.output_token_ids.clear()
        span = telemetry.span("vllm.request")
        assert OutputHealth.of(outputs.describe().values()).counts == Counts(judged=2, collapsed=2)
    assert span.request_id == "chatcmpl-r"
    assert usage_in(span.attributes) == Usage.of(0.25, 0.5, 3, 600, "length", 2, 2)


@pytest.mark.parametrize(
    ("part", "name", "check", "output_tokens"),
    [
        (None, "prompt_len", "requests", -1),
        ("stats", "queued_ts", "requests", -1),
        ("sampling_params", "top_k", "outputs", 300),
    ],
)
def test_a_name_that_has_gone_costs_its_check_and_no_request(part, name, check, output_tokens):
    state = sequence("r")
    delattr(getattr(state, part) if part else state, name)
    with testing.record() as telemetry:
        serve(state)
        usage = usage_in(telemetry.span("vllm.request").attributes)
    assert (usage.finish_reason, usage.output_tokens) == ("length", output_tokens)
    assert [(one.name, one.state) for one in checks.with_noted([])] == [(check, Check.UNAVAILABLE)]
