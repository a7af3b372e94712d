import asyncio
import contextlib
import random
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from opentelemetry import propagate
from opentelemetry.sdk.trace import TracerProvider

import tensortap as tap
from tensortap_proto import attributes as names
from tests.support.memory import is_freed
from tests.support.otlp_sink import attributes

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_ids_parents_and_times_arrive_intact(agent):
    with tap.event("session", "outer") as outer:
        part = tap.begin("op", "part")
        part.set_attribute("tokens", 3)
        part.end()
        part.end()
    assert tap.flush()
    root, child = agent.span("outer"), agent.span("part")
    assert outer.traceparent == f"00-{root.trace_id.hex()}-{root.span_id.hex()}-01"
    assert (root.parent_span_id, child.parent_span_id) == (b"", root.span_id)
    assert child.trace_id == root.trace_id
    assert root.start_time_unix_nano <= child.start_time_unix_nano <= child.end_time_unix_nano
    assert child.end_time_unix_nano <= root.end_time_unix_nano
    assert attributes(child) == {names.CATEGORY: "op", "tokens": 3}


def test_equal_values_of_different_types_stay_apart(agent):
    values = [1, 1.0, True, [1], [1.0], [True], -(2**63), "", "é", "x" * 300]
    for value in values:
        tap.begin("op", "typed", value=value).end()
    assert tap.flush()
    assert repr([attributes(span)["value"] for span in agent.spans]) == repr(values)


def test_a_bad_value_costs_only_itself(agent):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    odd = {"bad": Unprintable(), "lone": "\ud800", "huge": 10**5000, "long": "x" * 5_000_000}
    tap.begin("op", "odd", attributes=odd, number=np.float32(0.5), nothing=None).end()
    assert tap.flush()
    assert attributes(agent.span("odd")) == {
        names.CATEGORY: "op",
        "bad": "<unprintable Unprintable>",
        "lone": "\\ud800",
        "huge": "<integer of 16610 bits>",
        "long": "x" * 65536,
        "number": 0.5,
    }


def test_tasks_nest_in_their_own_contexts_under_a_decorator_made_before_init(sink):
    @tap.event("op", "step")
    async def step():
        await asyncio.sleep(0)

    async def request():
        with tap.event("session", "request"):
            await step()

    async def serve():
        await asyncio.gather(*(request() for _ in range(5)))

    tap.init(endpoint=sink.endpoint)
    asyncio.run(serve())
    assert tap.shutdown()
    requests = {span.span_id for span in sink.named("request")}
    assert len(requests) == 5
    assert {span.parent_span_id for span in sink.named("step")} == requests


def test_threads_nest_in_their_own_contexts(agent):
    together = threading.Barrier(4)

    @tap.event("session", "request")
    def request():
        together.wait()
        tap.begin("op", "step").end()

    threads = [threading.Thread(target=request) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert tap.flush()
    assert len({span.parent_span_id for span in agent.named("step")}) == 4


def test_events_and_opentelemetry_spans_nest_both_ways(agent):
    tracer, headers = TracerProvider(shutdown_on_exit=False).get_tracer("app"), {}
    with (
        tap.event("session", "outer", request_id="r1"),
        tracer.start_as_current_span("theirs") as theirs,
        tap.event("op", "inner"),
    ):
        propagate.inject(headers)
        assert headers["traceparent"] == tap.traceparent()
        tap.logger().error("failed")
    assert tap.flush()
    assert theirs.parent.span_id.to_bytes(8) == agent.span("outer").span_id
    assert agent.span("inner").parent_span_id == theirs.context.span_id.to_bytes(8)
    assert attributes(agent.logs[0])[names.REQUEST_ID] == "r1"


def test_a_traceparent_continues_the_callers_trace_and_a_bad_one_starts_anew(agent):
    tap.begin("op", "good", traceparent=f"00-{TRACE}-{CALLER}-01").end()
    tap.begin("op", "unsampled", traceparent=f"00-{TRACE}-{CALLER}-00").end()
    tap.begin("op", "bad", traceparent="00-zz").end()
    assert tap.flush()
    good = agent.span("good")
    assert (good.trace_id.hex(), good.parent_span_id.hex()) == (TRACE, CALLER)
    assert agent.span("bad").parent_span_id == b""
    assert tap.counters() == {"spans.sampled_out": 1, "parents.invalid": 1}


def test_seeding_random_repeats_no_id(agent):
    for _ in range(2):
        random.seed(0)
        tap.begin("op", "seeded").end()
    assert tap.flush()
    assert len({span.span_id for span in agent.spans}) == 2


def test_one_failure_in_many_forms_counts_once_with_its_request(agent):
    def serve():
        with tap.event("session", "request", request_id="r1"):
            try:
                with tap.event("op", "decode"):
                    raise KeyError("cache")
            except KeyError as error:
                tap.logger("engine").error("decode failed")
                tap.capture_exception(error)
                raise RuntimeError("wrapped") from error

    with pytest.raises(RuntimeError):
        serve()
    assert tap.flush()
    events = [event for span in agent.spans for event in span.events if event.name == "exception"]
    forms = [attributes(form) for form in (*agent.logs, *events)]
    (counted,) = [form for form in forms if names.ERROR_ECHO not in form]
    assert len(forms) == 5
    assert counted[names.REQUEST_ID] == "r1"
    assert "KeyError: 'cache'" in counted[names.EXCEPTION_STACKTRACE]
    assert [span.status.code for span in agent.spans] == [2, 2]


def test_a_warning_has_its_trace_and_location_and_shows_on_the_span(agent):
    with tap.event("op", "schedule"):
        tap.logger("scheduler").info("below the threshold")
        tap.logger("scheduler").warning("queue at %d", 90)
    assert tap.flush()
    (log,), span = agent.logs, agent.span("schedule")
    assert (log.body.string_value, log.severity_number) == ("queue at 90", 13)
    assert (log.trace_id, log.span_id) == (span.trace_id, span.span_id)
    assert attributes(log)[names.CODE_FILE].endswith("agent/test_event.py")
    assert [event.name for event in span.events] == ["queue at 90"]


def test_a_tensor_is_described_and_never_printed(agent, monkeypatch):
    torch = pytest.importorskip("torch")
    for method in ("__repr__", "__float__", "__format__"):
        monkeypatch.setattr(torch.Tensor, method, lambda *_, **__: pytest.fail("read a tensor"))
    tensor = torch.ones(1)
    with tap.event("op", "probe", value=tensor):
        tap.logger().warning("%.2f %r", tensor, {"in": [tensor]})
    assert tap.flush()
    described = "Tensor(shape=[1], dtype=float32, device=cpu)"
    assert attributes(agent.span("probe"))["value"] == described
    assert agent.logs[0].body.string_value == f"{described} {{'in': [{described}]}}"


def test_compiled_code_records_nothing_and_has_no_graph_break(agent):
    torch = pytest.importorskip("torch")

    @tap.event("op", "decorated")
    def double(x):
        return x * 2

    def forward(x):
        with tap.event("op", "block", size=2) as block:
            block.set_attribute("x", x)
            part = tap.begin("op", "part")
            tap.logger("model").error("at %s", x)
            part.end()
            return double(x) + 1

    compiled = torch.compile(forward, fullgraph=True, backend="eager")
    assert compiled(torch.ones(2)).tolist() == [3, 3]
    assert tap.flush()
    assert not agent.requests


def test_before_init_recording_does_nothing_and_imports_nothing_heavy():
    script = """
import sys, tensortap as tap
with tap.event("op", "x") as event:
    event.set_attribute("a", 1)
    tap.begin("op", "y").end()
    tap.logger().fatal("z")
assert tap.flush() and tap.traceparent() is None
assert not {"grpc", "numpy", "opentelemetry", "torch"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_graph_break_inside_an_event_changes_no_result(agent):
    torch = pytest.importorskip("torch")

    def forward(x):
        with tap.event("op", "block", value=x):
            x = x + 1
            torch._dynamo.graph_break()
            return x * 2

    with tap.event("session", "outside") as outside:
        assert torch.compile(forward, backend="eager")(torch.ones(1)).tolist() == [4]
        assert tap.traceparent() == outside.traceparent
    assert tap.flush()
    assert agent.named("outside")


def test_an_event_entered_twice_does_not_adopt_later_ones(agent):
    shared = tap.event("op", "shared")

    def enter():
        with shared:
            pass

    with shared:
        enter()
    assert tap.traceparent() is None
    with shared:
        thread = threading.Thread(target=enter)
        thread.start()
        thread.join()
    assert tap.traceparent() is None
    assert tap.counters() == {"events.reentered": 2}


@pytest.mark.usefixtures("_no_collections")
def test_no_value_or_exception_is_kept_alive(agent):
    class Value:
        pass

    def serve(value):
        with tap.event("op", "holds", value=value, request_id=value, values=[value]):
            tap.logger().error("%s", value, value=value)
            raise ValueError(value)

    value = Value()
    alive = weakref.ref(value)
    with contextlib.suppress(ValueError):
        serve(value)
    del value
    assert is_freed(alive, collect=False)


def test_a_tensor_in_an_exceptions_cause_is_not_printed(agent):
    torch = pytest.importorskip("torch")
    error = RuntimeError("wrapped")
    error.__cause__ = ValueError(torch.tensor([12345]))
    tap.capture_exception(error)
    assert tap.flush()
    assert "12345" not in attributes(agent.logs[0])[names.EXCEPTION_STACKTRACE]


def test_an_opentelemetry_span_may_be_given_as_the_parent(agent):
    theirs = TracerProvider(shutdown_on_exit=False).get_tracer("app").start_span("theirs")
    tap.begin("op", "ours", parent=theirs).end()
    assert tap.flush()
    assert agent.span("ours").parent_span_id == theirs.context.span_id.to_bytes(8)
