"""The parts of an engine's plugin that serve requests and judge health, without an engine."""

import os
import time

import pytest
import torch

import tensortap as tap
from tensortap import testing
from tensortap._base import clock
from tensortap._core import agent as agents
from tensortap._core import checks
from tensortap._core.backlog import backlog
from tensortap._core.step import Step
from tensortap.engines import health, serving
from tensortap.engines.engine import Engine, Feature
from tensortap.engines.health import ReplicaHealth, SpoiledRequests
from tensortap.engines.serving import Enforcement, ServedRequests, nonfinite_rows
from tensortap.engines.vllm.verdicts import by_request
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check
from tensortap_proto.request_records import Usage, usage_in
from tests.support.collector import wait_for

NAN, INF = float("nan"), float("inf")


def test_a_requests_sequences_add_up_in_one_span_under_the_callers():
    with testing.record() as telemetry:
        served = ServedRequests("engine")
        for _ in range(3):
            served.begin("r", traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01", waited=5)
        served.end("r", Usage.of(0.5, 0.75, 10, 4, "stop", cached_tokens=8, preemptions=0))
        served.end("r", Usage.of(0.25, 1, None, 6, "length", preemptions=2))
        assert not telemetry.spans
        served.end("r", Usage.of(input_tokens=3, output_tokens=1, finish_reason="stop"))
        served.end("r", Usage.of(output_tokens=100))
        span = telemetry.span("engine.request")
    assert (span.request_id, span.trace_id, span.parent_id) == ("r", "ab" * 16, "cd" * 8)
    assert usage_in(span.attributes) == Usage.of(0.25, 0.75, 13, 11, "length", 8, 2)
    assert span.end_ns - span.start_ns >= 5e9


def test_what_an_engine_does_not_know_stays_unknown_and_a_bad_header_is_ignored():
    with testing.record() as telemetry:
        served = ServedRequests("engine")
        served.begin("r", traceparent="00-nonsense")
        served.end("r", Usage.of(finish_reason="error"))
        span = telemetry.span("engine.request")
        assert not telemetry.errors
    assert span.parent_id is None
    assert usage_in(span.attributes) == Usage(finish_reason="error")


def test_a_long_queue_holds_few_spans_open_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(serving, "_MAX_SPANS", 2)
    with testing.record() as telemetry:
        served, ids = ServedRequests("engine"), list("abcde")
        with tap.event("session", "job"):
            for one in ids:
                served.begin(one, waited=5)
        backlog.catch_up()
        assert len(agents.running.open_events.requests()) == 2
        for tokens, one in enumerate(ids):
            served.end(one, Usage.of(output_tokens=tokens))
        served.begin("next")
        backlog.catch_up()
        assert [one[0] for one in agents.running.open_events.requests()] == ["next"]
        spans = {span.request_id: span for span in telemetry.spans}
        job = telemetry.span("job")
    for tokens, span in enumerate(map(spans.get, ids)):
        assert usage_in(span.attributes).output_tokens == tokens
        assert span.trace_id == job.trace_id
        assert span.end_ns - span.start_ns >= 5e9


@pytest.fixture
def no_ticks(monkeypatch):
    """Leaves the backlog to whatever needs its results."""
    monkeypatch.setattr(backlog, "tick", bool)


def test_a_request_has_the_times_of_the_engines_calls(no_ticks):
    with testing.record() as telemetry:
        served, before = ServedRequests("engine", str.upper), clock.now_ns()
        served.begin("r")
        between = clock.now_ns()
        served.end("r", lambda: Usage(output_tokens=3))
        after = clock.now_ns()
        span = telemetry.span("engine.request")
    assert before <= span.start_ns <= between <= span.end_ns <= after
    assert (span.request_id, usage_in(span.attributes).output_tokens) == ("R", 3)


def test_a_request_is_sent_without_a_flush(sink, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    tap.init(service="test", endpoint=sink.endpoint)
    served = ServedRequests("engine")
    served.begin("r")
    served.end("r")
    assert wait_for(lambda: [span for span in sink.spans if span.name == "engine.request"])
    tap.shutdown()


def test_an_error_keeps_the_unsampled_trace_of_a_request_that_has_just_come(no_ticks):
    with testing.record(sample_ratio=0) as telemetry:
        served = ServedRequests("engine")
        served.begin("sound")
        served.begin("failed")
        tap.logger("engine").error("no luck", request_id="failed")
        served.end("sound")
        served.end("failed")
        assert [span.request_id for span in telemetry.spans] == ["failed"]


def test_a_request_stays_under_a_callers_event_that_names_a_request_too(no_ticks, monkeypatch):
    monkeypatch.setattr(serving, "_MAX_SPANS", 1)
    with testing.record() as telemetry:
        served = ServedRequests("engine")
        with tap.event("session", "job", request_id="job"):
            for call in (served.begin, served.end):
                call("a")
                call("b")
        parents = [span.parent_id for span in telemetry.spans if span.name == "engine.request"]
        assert parents == [telemetry.span("job").span_id] * 2


def test_a_shutdown_ends_a_request_that_has_just_come_and_a_stopped_profiler_loses_none(no_ticks):
    with testing.record() as telemetry:
        served = ServedRequests("engine")
        served.begin("ended")
        served.end("ended")
        tap.profiler.stop()
        served.begin("unseen")
        tap.profiler.start()
        served.begin("open")
        tap.shutdown()
    found = {span.request_id: names.UNFINISHED in span.attributes for span in telemetry.spans}
    assert found == {"ended": False, "open": True}


def test_a_step_carries_what_the_engine_learns_while_it_runs():
    with testing.record() as telemetry:
        engine = Engine("engine", ("m", None))
        engine.begin_step(step := Step(("r",), queued=0, kv_cache_usage=0.25))
        step.phase = "decode"
        engine.close()
        found = telemetry.span("engine.step").attributes
    wanted = {names.STEP_PHASE: "decode", names.STEP_QUEUED: 0, names.STEP_KV_CACHE_USAGE: 0.25}
    assert wanted.items() <= found.items()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_logits_from_which_no_token_can_be_drawn_are_bad(dtype):
    rows = [[1, 2], [-INF, 2], [6e4, 6e4], [NAN, 2], [1, INF], [-INF, -INF], [-INF, NAN]]
    assert nonfinite_rows(torch.tensor(rows, dtype=dtype)).tolist() == [False] * 3 + [True] * 4


def test_with_drafts_only_the_rows_that_gave_a_token_count():
    bad = torch.tensor([0, 0, 1, 0, 1, 0, 1, 0, 1], dtype=torch.bool)
    bounds = torch.tensor([0, 3, 6, 7, 8, 9], dtype=torch.int32)
    sampled = torch.tensor([2, 2, 0, 1, 1], dtype=torch.int32)
    assert by_request(bad, bounds, sampled).tolist() == [0, 1, 0, 0, 1]


def test_enforcement_is_off_by_default_and_a_bad_value_is_named(monkeypatch):
    assert not Enforcement.from_environment().needs_verdicts
    monkeypatch.setenv("TENSORTAP_FAIL_HEALTH", "1")
    assert Enforcement.from_environment() == Enforcement(fail_health=True)
    monkeypatch.setenv("TENSORTAP_FAIL_REQUESTS", "maybe")
    with pytest.raises(ValueError, match="TENSORTAP_FAIL_REQUESTS must be one of"):
        Enforcement.from_environment()


@pytest.mark.parametrize("module", ["json.moved", "moved.module"])
def test_a_module_that_has_moved_makes_its_check_unavailable(module):
    Feature("Engine", "part").after_import(module, pytest.fail)
    assert [(c.name, c.state) for c in checks.with_noted([])] == [("part", Check.UNAVAILABLE)]


class Traffic:
    def __init__(self):
        self.now = 0
        self.spoiled = SpoiledRequests(lambda: self.now)

    def spoil(self, pairs, gap=1):
        for request_id, prompt in pairs:
            self.now += gap
            self.spoiled.add(str(request_id), prompt)
        return self.spoiled.fault()


def different(count, start=0):
    return [(number, number) for number in range(start, start + count)]


@pytest.mark.parametrize(
    ("pairs", "gap"),
    [
        pytest.param([(n, "prompt") for n in range(10_000)], 1, id="retries"),
        pytest.param([(n, n % 3) for n in range(20_000)], 1, id="retries of a few"),
        pytest.param([("r", n) for n in range(100)], 1, id="one request with many prompts"),
        pytest.param(different(100), 0, id="one batch"),
        pytest.param(different(7), 1, id="too few"),
    ],
)
def test_poisoned_requests_are_not_the_replicas_fault(pairs, gap):
    assert not Traffic().spoil(pairs, gap)


def test_lasting_non_finite_output_is_a_fault_until_a_sound_answer():
    traffic = Traffic()
    assert traffic.spoil(different(8))
    traffic.spoiled.clear()
    assert not traffic.spoil(different(7, 10))


def test_a_replica_without_traffic_is_tried_again_and_fails_at_the_first_bad_answer():
    traffic = Traffic()
    assert traffic.spoil(different(8))
    traffic.now += health.RETRY_SECONDS
    assert not traffic.spoiled.fault()
    assert traffic.spoil(different(1, 10))


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORTAP_HEALTH_DIR", str(tmp_path))
    monkeypatch.setattr(health, "_PERIOD", 0.01)
    return tmp_path


def test_a_ranks_changed_weight_reaches_the_front_end_and_so_does_its_repair(agent, shared):
    rank, front_end = (ReplicaHealth(Feature("Engine", "fail_health")) for _ in range(2))
    engine, model = Engine("engine", ("m", None)), torch.nn.Linear(4, 4)
    engine.model_loaded(model, layers=(), checksums=True, shard=None)
    rank.watch(engine)
    try:
        assert not front_end.fault()
        model.weight.data.mul_(2)
        assert "the weight weight has changed in place" in wait_for(front_end.fault)
        model.weight.data.mul_(0.5)
        wait_for(lambda: not front_end.fault())
    finally:
        rank.stop()
        engine.close()


def test_a_process_that_stops_running_is_a_fault_unless_it_has_ended(agent, shared):
    front_end, long_ago = ReplicaHealth(Feature("Engine", "fail_health")), time.time() - 3600
    for pid, is_fault in ((2**22 + 1, False), (os.getpid(), True)):  # Linux has no such pid.
        (shared / str(pid)).touch()
        os.utime(shared / str(pid), (long_ago, long_ago))
        assert ("has not run" in front_end.fault()) is is_fault
