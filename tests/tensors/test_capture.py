"""Captures of the real torch.profiler, on the CPU."""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensortap as tap
from tensortap._base import context
from tensortap._core.step import Step
from tensortap.integrations.pytorch.profiler import StepProfiler
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes

X = torch.ones(4, 4)


def is_profiling():
    return torch.autograd._profiler_enabled()


def path_to(sink, name):
    by_id = {span.span_id: span for span in sink.spans}
    span, found = sink.span(name), []
    while span := by_id.get(span.parent_span_id):
        found.insert(0, span.name)
    return found


def test_operators_become_spans_under_the_open_event(agent, tmp_path, monkeypatch):
    layer = torch.nn.Linear(4, 4)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    token = context.model.set(("tiny", "7"))
    with tap.event("session", "request"), tap.profiler.capture(shapes=True, seconds=60):
        layer(X)
    context.model.reset(token)
    assert not list(tmp_path.glob("tensortap*"))
    assert tap.flush(30)

    assert path_to(agent, "aten::addmm") == ["request", "torch.profiler", "aten::linear"]
    request, addmm = agent.span("request"), agent.span("aten::addmm")
    assert addmm.trace_id == request.trace_id
    slack = 5_000_000  # between the two clocks
    assert request.start_time_unix_nano - slack < addmm.start_time_unix_nano
    assert addmm.end_time_unix_nano < request.end_time_unix_nano + slack
    assert attributes(addmm)[names.CATEGORY] == "op"
    assert attributes(addmm)[names.MODEL_VERSION] == "7"
    assert "[4,4]" in attributes(addmm)[names.PROFILE_DETAILS["input_shapes"]]


def test_a_block_that_raises_is_recorded_and_its_exception_propagates(agent):
    with (
        pytest.raises(RuntimeError, match="cannot be multiplied"),
        tap.profiler.capture(seconds=60),
    ):
        X.sin() @ torch.ones(3, 3)
    assert tap.flush(30)
    assert path_to(agent, "aten::sin") == ["torch.profiler"]
    assert agent.named("aten::mm")
    assert not is_profiling()


def test_spans_over_the_bound_are_counted(agent):
    with tap.profiler.capture(max_spans=10, seconds=60):
        for _ in range(50):
            X.sin()
    assert tap.flush(30)
    assert len(agent.named("aten::sin")) == 10
    assert attributes(agent.span("torch.profiler"))[names.PROFILE_DROPPED] == 40
    assert tap.counters()["profile.spans_dropped"] == 40


def test_profiling_stops_at_a_module_call_once_the_time_is_up(agent, monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setitem(counters["stats"], "unique_graphs", 0)  # Other tests compile.
    layer = torch.nn.ReLU()
    with tap.profiler.capture(seconds=0.05):
        give_up = time.monotonic() + 30
        while is_profiling() and time.monotonic() < give_up:
            layer(X)
            time.sleep(0.005)
        assert not is_profiling()
        X.cos()
    assert tap.flush(30)
    assert attributes(agent.span("torch.profiler"))[names.PROFILE_TIMED_OUT]
    assert not agent.named("aten::cos")
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_check_stops_a_loop_without_modules_and_late_operators_are_cut(agent):
    with tap.profiler.capture(seconds=0.01) as capture:
        time.sleep(0.05)
        X.cos()
        capture.check()
        assert not is_profiling()
    assert tap.flush(30)
    assert not agent.named("aten::cos")
    assert attributes(agent.span("torch.profiler"))[names.PROFILE_DROPPED] == 1


def test_an_overdue_capture_does_not_make_a_model_compile_again(agent):
    graphs = []
    layer = torch.nn.ReLU()
    compiled = torch.compile(
        lambda x: layer(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    compiled(X)
    with tap.profiler.capture(seconds=0.01):
        time.sleep(0.1)
        assert not torch.nn.modules.module._global_forward_pre_hooks
        compiled(X)
    assert len(graphs) == 1


def test_another_profiler_is_left_alone(agent):
    with torch.profiler.profile() as theirs:
        with tap.profiler.capture():
            X.sin()
        X.cos()
    assert tap.flush(30)
    assert {"aten::sin", "aten::cos"} <= {event.name for event in theirs.events()}
    assert not agent.spans
    assert tap.counters()["captures.busy"] == 1


def test_a_profiler_that_is_warming_up_is_left_alone(agent):
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with torch.profiler.profile(schedule=schedule, acc_events=True) as theirs:
        with tap.profiler.capture():
            X.sin()
        theirs.step()
        X.cos()
    assert "aten::cos" in {event.name for event in theirs.events()}
    assert tap.counters()["captures.busy"] == 1


def test_a_capture_ends_early_for_a_profiler_that_starts_inside_it(agent):
    theirs = torch.profiler.profile()
    with tap.profiler.capture(seconds=60):
        X.sin()
        theirs.start()
    X.cos()
    theirs.stop()
    assert tap.flush(30)
    assert "aten::cos" in {event.name for event in theirs.events()}
    assert {span.name for span in agent.spans} == {"torch.profiler", "aten::sin"}


def test_a_capture_ends_early_for_a_profiler_on_another_thread(agent):
    seen = set()

    def profile():
        with torch.profiler.profile() as theirs:
            X.cos()
        seen.update(event.name for event in theirs.events())

    thread = threading.Thread(target=profile)
    with tap.profiler.capture(seconds=60) as capture:
        X.sin()
        thread.start()
        while thread.is_alive():
            capture.check()
            time.sleep(0.005)
    assert tap.flush(30)
    assert "aten::cos" in seen
    assert {span.name for span in agent.spans} == {"torch.profiler", "aten::sin"}


def test_a_capture_that_cannot_end_for_another_profiler_is_lost_alone(agent, monkeypatch):
    monkeypatch.setattr("tensortap.integrations.pytorch.profiler._GIVE_WAY_TIME", 0)
    theirs = torch.profiler.profile()
    with ThreadPoolExecutor(1) as elsewhere:
        with tap.profiler.capture("lost"):
            elsewhere.submit(theirs.start).result()
        elsewhere.submit(X.cos).result()
        elsewhere.submit(theirs.stop).result()
    with tap.profiler.capture("next", seconds=60):
        X.sin()
    assert tap.flush(30)
    assert "aten::cos" in {event.name for event in theirs.events()}
    assert {span.name for span in agent.spans} == {"next", "aten::sin"}
    assert tap.counters()["captures.interrupted"] == 1


def test_a_capture_inside_another_or_beside_it_only_runs_its_block(agent):
    def beside():
        with tap.profiler.capture("beside"):
            X.tan()

    with tap.profiler.capture("outer", seconds=60):
        with tap.profiler.capture("inner"):
            X.sin()
        thread = threading.Thread(target=beside)
        thread.start()
        thread.join()
        X.cos()
    assert tap.flush(30)
    assert path_to(agent, "aten::sin") == path_to(agent, "aten::cos") == ["outer"]
    assert tap.counters()["captures.busy"] == 2


def test_a_capture_keeps_a_trace_that_sampling_would_drop(sink):
    tap.init(endpoint=sink.endpoint, sample_ratio=0)
    with tap.event("session", "request"), tap.profiler.capture(seconds=60):
        X.sin()
    assert tap.shutdown(30)
    assert path_to(sink, "aten::sin") == ["request", "torch.profiler"]


def test_a_trace_that_cannot_be_saved_is_counted(agent, tmp_path, monkeypatch):
    with tap.profiler.capture():
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert tap.counters()["captures.unsaved"] == 1
    assert not is_profiling()


def test_without_an_agent_nothing_is_profiled():
    with tap.profiler.capture():
        assert not is_profiling()


@pytest.mark.parametrize("bound", [{"seconds": 0}, {"seconds": float("inf")}, {"max_spans": 0}])
def test_a_bad_bound_is_refused(bound):
    with pytest.raises(ValueError, match=next(iter(bound))):
        tap.profiler.capture(**bound)


@pytest.fixture
def teardowns(monkeypatch):
    """TEARDOWN_CUPTI as each profiler stops, on a GPU that only the agent believes in."""
    from tensortap.integrations.pytorch import kineto

    seen, stop = [], kineto.Turn._stop

    def stop_and_note(turn):
        seen.append(os.environ.get("TEARDOWN_CUPTI"))
        return stop(turn)

    monkeypatch.setenv("TEARDOWN_CUPTI", "")
    monkeypatch.delenv("TEARDOWN_CUPTI")
    monkeypatch.setattr(torch.version, "cuda", "12.10")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(kineto, "_uses_cuda", lambda: True)
    monkeypatch.setattr(kineto.Turn, "_stop", stop_and_note)
    return seen


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize(("steps", "is_withdrawn"), [(3, False), (50, True)])
def test_cupti_is_detached_after_the_last_profiled_step(steps, is_withdrawn, agent, teardowns):
    profile = StepProfiler("id", steps, [])
    for step in range(5):
        profile.before_step(Step())
        profile.after_step()
        if is_withdrawn and step >= 1:
            profile.cancel()
    assert (teardowns, profile.done) == (["0", "0", "1"], True)
    assert tap.flush(20)


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize(("cuda", "chosen"), [("12.4", None), ("13.0", "0")])
def test_where_cupti_must_stay_that_is_said_first(
    cuda, chosen, agent, teardowns, monkeypatch, caplog
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    if chosen:
        monkeypatch.setenv("TEARDOWN_CUPTI", chosen)
    with tap.profiler.capture():
        assert "CUPTI will stay attached" in caplog.text
    assert teardowns == [chosen]
    assert tap.flush(20)
