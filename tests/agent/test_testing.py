import contextlib
import logging
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensortap as tap
from tensortap import testing


def test_spans_logs_errors_and_tensors_come_back_as_records():
    with testing.record() as seen, tap.event("session", "request", request_id="r1") as request:
        request.add_event("first token", {"ids": [1, 2]})
        tap.logger("kv").warning("at %d", 90)
        tap.observe("logits", np.array([[1, 3]], dtype=np.float32))
        tap.observe("hidden", np.array([[np.nan]], dtype=np.float32))
        with contextlib.suppress(KeyError), tap.event("op", "outer"), tap.event("op", "inner"):
            raise KeyError("cache")
        tap.logger().error("gave up")

    root, inner = seen.span("request"), seen.span("inner")
    assert [span.name for span in seen.spans] == ["request", "outer", "inner"]
    assert (root.category, root.parent_id, root.error) == ("session", None, None)
    assert root.events[0].attributes == {"ids": (1, 2)}
    assert (inner.parent_id, inner.error) == (seen.span("outer").span_id, "KeyError: 'cache'")
    log = seen.logs[0]
    assert (log.message, log.severity, log.category) == ("at 90", "warning", "kv")
    assert (log.trace_id, log.span_id) == (root.trace_id, root.span_id)
    errors = [(error.type, error.message, error.request_id) for error in seen.errors]
    assert errors == [("KeyError", "'cache'", "r1"), (None, "gave up", "r1")]
    logits = seen.tensors[0]
    assert (logits.name, logits.shape, logits.stats["mean"]) == ("logits", (1, 2), 2)
    (anomaly,) = seen.anomalies
    assert (anomaly.kind, anomaly.tensor, anomaly.request_ids) == ("nan", "hidden", ("r1",))
    assert anomaly.stats["nan"] == 1


def test_records_can_be_read_inside_the_block():
    with testing.record() as seen:
        for expected in (1, 2):
            tap.begin("op", "step").end()
            assert len(seen.spans) == expected
        with pytest.raises(LookupError, match="2 spans are named 'step'"):
            seen.span("step")
    assert not tap.profiler.started()


def test_the_earlier_agent_is_restored_as_it_was_even_after_an_exception(sink):
    tap.init(endpoint=sink.endpoint, log_level="info")
    tap.begin("op", "before").end()
    with contextlib.suppress(KeyError), testing.record() as outer:
        tap.profiler.stop()
        with testing.record() as inner:
            tap.begin("op", "inner").end()
        assert not tap.profiler.started()
        tap.logger().info("below the default level")
        tap.logger().warning("outer")
        raise KeyError
    tap.logger().info("after")
    tap.begin("op", "after").end()
    assert tap.shutdown()
    assert [span.name for span in inner.spans] == ["inner"]
    assert [log.message for log in outer.logs] == ["outer"]
    assert [span.name for span in sink.spans] == ["before", "after"]
    assert [log.body.string_value for log in sink.logs] == ["after"]


def test_a_bad_option_leaves_the_earlier_agent_running(agent):
    with pytest.raises(ValueError, match="batch_size"), testing.record(batch_size=0):
        pass
    tap.begin("op", "after").end()
    assert tap.flush()
    assert agent.named("after")


def test_the_programs_own_init_and_environment_do_not_leave_memory(sink, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    with testing.record() as seen:
        tap.init(endpoint=sink.endpoint)
        tap.begin("op", "served").end()
        tap.shutdown()
    assert (len(seen.spans), sink.requests) == (1, [])


def test_the_manuals_example_passes_without_grpc():
    manual = (Path(__file__).parents[2] / "docs/instrumenting.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    example = next(each for each in examples if "def test_" in each)
    test = re.search(r"def (test_\w+)", example)[1]
    script = f"import tensortap as tap\n{example}\n{test}()\nimport sys\n"
    script += "assert 'grpc' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


@pytest.mark.parametrize("inside", [None, "verbose"])
def test_log_levels_are_afterwards_as_they_were_before(sink, monkeypatch, inside):
    tap.init(endpoint=sink.endpoint, log_level="error,kv=error,net=verbose")
    tap.logs.configure(level="info")
    with testing.record(log_level=inside):
        assert tap.logger().is_enabled("verbose") is (inside == "verbose")
        tap.logs.configure("new", level="verbose")
        monkeypatch.setenv("TENSORTAP_LOG_LEVEL", "no level")
    for category in (None, "kv", "net", "new"):
        tap.logger(category).verbose("verbose %s", category)
        tap.logger(category).info("info %s", category)
    logging.getLogger("standard").error("captured")
    assert tap.shutdown()
    assert {log.body.string_value for log in sink.logs} == {
        *("info None", "verbose net", "info net", "verbose new", "info new", "captured")
    }
