import contextlib
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensortap as tap
from tensortap import testing
from tensortap._base import context
from tensortap._base.records import SpanRecord
from tensortap._core import agent, sampling
from tensortap_proto import attributes as names

WHOLE = ["request", "before", "middle", "after"]


def request(middle=lambda: None, **options):
    with tap.event("session", "request", **options):
        tap.begin("op", "before").end()
        with contextlib.suppress(ValueError), tap.event("op", "middle"):
            middle()
        tap.begin("op", "after").end()
        return context.current_parent()


def fail():
    raise ValueError("bad")


def late_anomaly(parent, **attributes):
    agent.current().record_span(SpanRecord("anomaly", 1, 2, parent, attributes, error="NaN"))


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    "trouble",
    [
        fail,
        lambda: tap.logger().error("bad"),
        lambda: tap.capture_exception(ValueError("bad")),
        lambda: tap.observe("logits", np.array([np.nan], dtype=np.float32)),
    ],
    ids=["exception", "error log", "captured", "anomaly"],
)
def test_a_request_in_trouble_is_kept_whole_and_its_neighbours_are_not(trouble):
    with testing.record(sample_ratio=0, slow_request=900) as seen:
        request(lambda: tap.logger().warning("only a warning"))
        kept = request(trouble)
        request()
    assert [span.name for span in seen.spans] == WHOLE
    assert {int(span.trace_id, 16) for span in seen.spans} == {kept.trace_id}
    assert tap.counters() == {"spans.sampled_out": 8}


def test_a_slow_request_is_kept_whole():
    with testing.record(sample_ratio=0, slow_request=100) as seen:
        for seconds in (1, 101):
            root = tap.begin("session", f"took {seconds}")
            tap.begin("op", "part", parent=root).end()
            root.end(time.time_ns() + seconds * 10**9)
    assert [span.name for span in seen.spans] == ["took 101", "part"]


def test_a_request_that_hangs_is_sent_before_it_ends(sink):
    tap.init(endpoint=sink.endpoint, sample_ratio=0, slow_request=0.05, flush_interval=0.01)
    with tap.event("session", "hung"):
        tap.begin("op", "part").end()
        sink.wait_for(lambda: sink.named("part"))
    assert tap.shutdown()
    assert sink.named("hung")


def test_an_anomaly_that_arrives_after_the_root_ended_keeps_the_trace(monkeypatch):
    monkeypatch.setattr(sampling, "GRACE", 900)
    with testing.record(sample_ratio=0) as seen:
        parent = request()
        agent.current().tick()
        late_anomaly(parent)
    assert [span.name for span in seen.spans] == ["anomaly", *WHOLE]


def test_a_failure_outside_the_trace_keeps_the_requests_that_it_names(monkeypatch):
    monkeypatch.setattr(sampling, "GRACE", 900)
    with testing.record(sample_ratio=0, slow_request=900) as seen:
        for number in range(4):
            request(request_id=f"r{number}")
        late_anomaly(None, **{names.ANOMALY_REQUEST_IDS: ("r0", "r2")})
        tap.logger().error("bad", request_id="r3")
    assert [span.request_id for span in seen.spans if span.name == "request"] == ["r0", "r2", "r3"]
    assert len(seen.spans) == 1 + 3 * len(WHOLE)


def test_an_ordinary_trace_is_let_go_after_the_grace_with_no_flush(monkeypatch):
    monkeypatch.setattr(sampling, "GRACE", 0.05)
    with testing.record(sample_ratio=0, slow_request=900):
        for round_ in (1, 2):
            request()
            until(lambda spans=4 * round_: tap.counters() == {"spans.sampled_out": spans})
            time.sleep(0.25)  # The background thread falls idle.


def test_a_flush_decides_no_request_that_is_still_open():
    with testing.record(sample_ratio=0, slow_request=900) as seen:
        request(lambda: tap.flush() and fail())
    assert [span.name for span in seen.spans] == WHOLE


def test_a_trace_that_the_caller_did_not_sample_is_kept_when_it_fails():
    with testing.record(slow_request=900) as seen:
        request(traceparent=f"00-{1:032x}-{1:016x}-00")
        request(fail, traceparent=f"00-{2:032x}-{1:016x}-00")
    assert [int(span.trace_id, 16) for span in seen.spans] == [2] * 4


def test_workers_agree_on_a_ratio_by_trace_id(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    with testing.record(sample_ratio=0.5, slow_request=900) as first:
        traces = [request().trace_id for _ in range(100)]
    with testing.record(slow_request=900) as second:
        for trace in traces:
            request(traceparent=f"00-{trace:032x}-{1:016x}-01")
    kept = {span.trace_id for span in first.spans}
    assert 10 < len(kept) < 90
    assert kept == {span.trace_id for span in second.spans}


def test_what_is_held_is_bounded_and_every_drop_is_counted(monkeypatch):
    monkeypatch.setattr(sampling, "GRACE", 900)
    with testing.record(sample_ratio=0, slow_request=900, max_buffered_events=100) as seen:
        for number in range(500):
            request(request_id=number)
        assert tap.counters()["spans.sampled_out"] >= 1900
        assert tap.counters()["traces.decided_early"] >= 475
        with tap.event("session", "huge"):
            for _ in range(1000):
                tap.begin("op", "part").end()
        for _ in range(1000):
            tap.begin("session", "never ended", request_id="leak")
        assert len(agent.current().recorder.tail_sampler._by_request["leak"]) <= 100
        request(fail)
    counts = tap.counters()
    assert [span.name for span in seen.spans] == WHOLE
    assert counts["spans.hold_full"] > 0
    assert counts["spans.sampled_out"] + counts["spans.hold_full"] == 2000 + 1001 + 1000


def test_long_prompts_are_held_within_a_bound_in_bytes(monkeypatch):
    monkeypatch.setattr(sampling, "GRACE", 900)
    monkeypatch.setattr(sampling, "MAX_HELD_BYTES", 1 << 20)
    with testing.record(sample_ratio=0, slow_request=900) as seen:
        tracemalloc.start()
        for number in range(500):
            request(request_id=number, prompt=f"{number:60000}")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        request(fail)
    assert peak < 5 << 20  # of 30 MB
    assert [span.name for span in seen.spans] == WHOLE


def test_threads_keep_exactly_their_failed_requests():
    together = threading.Barrier(4)

    def work(_):
        together.wait()
        outcomes = [request(fail) if n % 10 == 0 else request() for n in range(200)]
        return [parent.trace_id for parent in outcomes[::10]]

    with testing.record(sample_ratio=0, slow_request=900) as seen, ThreadPoolExecutor(4) as pool:
        failed = [trace for traces in pool.map(work, range(4)) for trace in traces]
    assert sorted(int(span.trace_id, 16) for span in seen.spans) == sorted(failed * 4)
    assert tap.counters() == {"spans.sampled_out": 4 * 180 * 4}
