"""Starting and stopping, the settings of batches, models, finished trees and log lines."""

import logging
import math
import subprocess
import sys
import time

import numpy as np
import pytest

import tensortap as tap
from tensortap import testing
from tensortap._base import context
from tensortap._base.records import SpanRecord, TreeSpan
from tensortap._core import agent as _agent
from tensortap_proto import attributes as names


def test_the_profiler_is_started_from_init_until_stop_or_shutdown(sink):
    tap.profiler.start()
    assert not tap.profiler.started()
    tap.init(endpoint=sink.endpoint)
    assert tap.profiler.started()
    tap.begin("op", "before").end()
    straddling = tap.begin("op", "straddling")
    assert tap.profiler.stop()
    assert not tap.profiler.started()
    assert [span.name for span in sink.spans] == ["before"]

    straddling.end()
    unseen = tap.begin("op", "stopped")
    assert tap.event("op", "stopped")(lambda: 7)() == 7
    tap.profiler.start()
    unseen.end()
    tap.begin("op", "after").end()
    assert tap.shutdown()
    assert not tap.profiler.started()
    assert [span.name for span in sink.spans] == ["before", "straddling", "after"]


def test_logs_errors_and_anomalies_carry_on_while_stopped():
    with testing.record() as seen:
        tap.profiler.stop()
        with tap.event("session", "request", request_id="r1"):
            tap.logger().warning("careful")
            tap.capture_exception(ValueError("bad"))
            tap.observe("logits", np.array([np.nan], dtype=np.float32))
        tap.logger().warning("outside")
    assert not seen.spans
    assert [log.request_id for log in seen.logs] == ["r1", "r1", None]
    assert [error.message for error in seen.errors] == ["bad"]
    assert [anomaly.kind for anomaly in seen.anomalies] == ["nan"]


@pytest.mark.parametrize("options", [{}, {"request_id": "r1"}, {"device": True}])
def test_an_exception_leaves_a_stopped_event_untouched(options):
    error = ValueError("bad")
    with testing.record() as seen:
        tap.profiler.stop()
        with pytest.raises(ValueError, match="bad") as caught, tap.event("op", "x", **options):
            raise error
    assert caught.value is error
    assert vars(error) == {}
    assert (seen.spans, seen.errors) == ([], [])


def test_a_forked_child_stays_stopped(sink):
    script = """
import os, sys, tensortap as tap
tap.init(endpoint=sys.argv[1])
tap.profiler.stop()
if not os.fork():
    stopped = not tap.profiler.started()
    tap.profiler.start()
    os._exit(0 if stopped and tap.profiler.started() else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script, sink.endpoint], timeout=60).returncode == 0


def test_a_step_of_the_wall_clock_changes_no_duration(monkeypatch):
    with testing.record() as seen:
        before = time.time_ns()
        with tap.event("op", "timed"):
            monkeypatch.setattr(time, "time_ns", lambda: 0)
            monkeypatch.setattr("tensortap._base.clock.time_ns", lambda: 0)
    span = seen.span("timed")
    assert before - 10**9 < span.start_ns <= span.end_ns


def test_the_flush_interval_fires_with_no_further_event_and_beats_the_variable(sink, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "900000")
    tap.init(endpoint=sink.endpoint, flush_interval=0.02)
    tap.begin("op", "alone").end()
    sink.wait_for(lambda: sink.named("alone"))
    assert tap.shutdown()


def test_a_full_batch_goes_before_the_interval(sink):
    tap.init(endpoint=sink.endpoint, batch_size=5, flush_interval=900)
    for _ in range(12):
        tap.begin("op", "batched").end()
    sink.wait_for(lambda: len(sink.spans) >= 5)
    assert tap.shutdown(20)
    assert (len(sink.spans), len(sink.requests)) == (12, 3)


def test_events_past_the_most_buffered_are_dropped_and_counted():
    with testing.record(max_buffered_events=8) as seen:
        for _ in range(2000):
            tap.begin("op", "burst").end()
    assert len(seen.spans) + tap.counters()["spans.queue_full"] == 2000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_buffered_events", 0),
        ("max_buffered_events", True),
        ("batch_size", 1.5),
        ("flush_interval", -1),
        ("flush_interval", math.inf),
        ("flush_interval", "5"),
        ("sample_ratio", 1.1),
        ("sample_ratio", math.nan),
        ("slow_request", -1),
        ("log_events", "no"),
        ("log_level", "loud"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_the_running_agent_alone(agent, name, value):
    running = _agent.current()
    with pytest.raises(ValueError, match=name):
        tap.init(endpoint=agent.endpoint, **{name: value})
    assert _agent.current() is running


def test_events_carry_the_model_that_was_in_use_when_they_began():
    with testing.record() as seen:
        for model in [("a", "1"), ("b", None), None]:
            token = context.model.set(model)
            event = tap.begin("op", "run")
            context.model.reset(token)
            event.end()
    found = [(span.model, span.attributes.get(names.MODEL_VERSION)) for span in seen.spans]
    assert found == [("a", "1"), ("b", None), (None, None)]


def test_a_finished_tree_keeps_its_ids_and_may_keep_its_trace():
    tree = [TreeSpan(SpanRecord("leaf", 2, 3), 2, 1), TreeSpan(SpanRecord("top", 1, 4), 1)]
    with testing.record(sample_ratio=0) as seen:
        for keep in (False, True):
            with tap.event("session", f"keep={keep}"):
                _agent.current().record_tree(tree, context.current_parent(), keep=keep)
    top, leaf, root = seen.spans
    assert (root.name, top.parent_id, leaf.parent_id) == ("keep=True", root.span_id, f"{1:016x}")
    assert top.trace_id == leaf.trace_id == root.trace_id


def test_events_print_as_verbose_lines_of_their_category(capsys):
    tap.logs.configure("Profiler.*", sinks=["console", "collector"])
    tap.logs.configure("Profiler.node", level="warning")
    with testing.record(log_events=True) as seen, tap.event("session", "run", request_id="r1"):
        tap.begin("node", "quiet").end()
        tap.begin("op", "matmul", size=4).end()
        tap.logger("other").verbose("still off")
    line, _ = seen.logs
    assert (line.category, line.severity, line.request_id) == ("Profiler.op", "verbose", "r1")
    assert (line.span_id, line.attributes["size"]) == (seen.span("matmul").span_id, 4)
    assert "[Profiler.session] run took" in capsys.readouterr().err
    assert len(seen.spans) == 3


def test_a_verbose_level_alone_prints_no_events():
    with testing.record(log_level="verbose") as seen:
        tap.begin("op", "quiet").end()
    assert (len(seen.spans), seen.logs) == (1, [])


def test_end_hides_no_error_and_makes_no_negative_duration():
    with testing.record() as seen:
        tap.begin("op", "failed").end(KeyError("cache"))
        tap.begin("op", "early").end(5)
    assert [error.type for error in seen.errors] == ["KeyError"]
    assert seen.span("early").end_ns == seen.span("early").start_ns


def test_a_logging_filter_that_raises_on_the_agents_warning_stops_no_delivery(monkeypatch):
    def needs_a_request(record):
        return record.request_id

    monkeypatch.setattr(logging.getLogger("tensortap"), "filters", [needs_a_request])
    with testing.record(max_buffered_events=4) as seen:
        while "spans.queue_full" not in tap.counters():
            tap.begin("op", "flood").end()
        assert not tap.flush()
        tap.begin("op", "after").end()
        assert seen.span("after")
    assert tap.counters()["logs.unprinted"] == 1


def test_a_second_init_delivers_the_events_that_were_open():
    @tap.event("session", "main")
    def main():
        with tap.event("session", "load"):
            tap.init()
            tap.init()
        raise KeyError("cache")

    with testing.record() as seen, pytest.raises(KeyError):
        main()
    assert seen.span("load").parent_id == seen.span("main").span_id
    assert [error.type for error in seen.errors] == ["KeyError"]


def test_a_forked_childs_crash_counts_though_it_leaves_an_inherited_event(sink):
    script = f"""
import os
import tensortap as tap
tap.init(endpoint={sink.endpoint!r})
with tap.event("session", "main"):
    if not (child := os.fork()):
        raise KeyError("in the child")
    os.waitpid(child, 0)
"""
    subprocess.run([sys.executable, "-c", script], timeout=60, check=True, capture_output=True)
    (crash,) = sink.logs
    assert names.ERROR_ECHO not in {pair.key for pair in crash.attributes}
    assert [span.name for span in sink.spans] == ["main"]
