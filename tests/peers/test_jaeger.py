"""What docs/investigating.md promises, asked of a real Jaeger that our collector exports to."""

import contextlib
import math
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tensortap as tap
from tensortap_collector.otlp.batch import Signal
from tests.peers.servers import Jaeger, settled
from tests.support.collector import running_collector
from tests.support.otlp_client import logs_request, send, spans_request
from tests.tensors.models import batch, corrupted, net

MANUAL = (Path(__file__).parents[2] / "docs/investigating.md").read_text()
GPU = "GPU-5fd4a3c1-0b7e-4c55-9a41-7d2f6e8b9c10"
LAYER = "blocks.2"

# The manual's searches, and the root spans of the traces that each must find.
NANS = {"bad row", "bad rows", "bad weight"}
SEARCHES = {
    "error=true": {*NANS, "raises", "elsewhere"},
    "tensortap.request.id=r1": {"bad row", "warns"},
    "error.type=tensor.nan tensortap.model.name=llama": NANS,
    "tensortap.anomaly.tensor=transformer.h.3.mlp.c_fc": {"bad weight"},
    "tensortap.anomaly.kind=nan tensortap.request.id=r1": {"bad row"},
    "error.type=KeyError": {"raises"},
    "tensortap.log.severity=WARNING": {"warns"},
    "tensortap.log.severity=ERROR": {"logs", "reports"},
    "tensortap.status.code=UNSUPPORTED_NODE": {"reports"},
    "error=true host.name=gpu-17": {*NANS, "raises"},
    "error=true hw.id=GPU-...": {*NANS, "raises"},
}


@contextlib.contextmanager
def worker(collector, service, resource):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_RESOURCE_ATTRIBUTES", resource)
        tap.init(service=service, endpoint=collector.grpc)
    try:
        yield
        assert tap.flush(timeout=30)
    finally:
        tap.shutdown()


def step(name, requests, *, nan_rows=(), bad_weight=None):
    model = net()
    with contextlib.ExitStack() as stack:
        if bad_weight:
            stack.enter_context(corrupted(model, bad_weight))
        watch = stack.enter_context(tap.watch(model, name="llama"))
        with tap.event("session", name), watch.step(request_ids=requests):
            model(batch(len(requests), nan_rows=nan_rows))


def serve(collector):
    with worker(collector, "gateway", "host.name=web-1"), tap.event("api", "calls"):
        caller = tap.traceparent()
    with worker(collector, "llm", f"host.name=gpu-17,hw.id={GPU}"):
        step("healthy", ["h1", "h2"])
        step("bad row", ["r0", "r1"], nan_rows=[1])
        step("bad rows", ["a", "b", "c"], nan_rows=[0, 2])
        step("bad weight", ["w"], bad_weight=f"{LAYER}.up.weight")
        with pytest.raises(KeyError), tap.event("session", "raises", request_id="r2"):
            raise KeyError("adapter")
        with tap.event("session", "warns", request_id="r1"):
            tap.logger("Cache").warning("cache is nearly full")
        with tap.event("session", "logs"):
            tap.logger("Cache").error("cache is full")
        with tap.event("session", "reports"):
            tap.ErrorRecorder().report("UNSUPPORTED_NODE", "no kernel for Einsum")
        with tap.event("session", "diverges", score=-math.inf, shape=[2, 8]):
            tap.logger("Model").info("diverged", loss=math.nan)
        with tap.event("session", "is called", traceparent=caller):
            pass
    with worker(collector, "llm", "host.name=gpu-18,hw.id=GPU-other"):  # noqa: SIM117
        with pytest.raises(ValueError, match="empty"), tap.event("session", "elsewhere"):
            raise ValueError("empty prompt")


@pytest.fixture(scope="module", params=["memory", "badger"])
def jaeger(request):
    with Jaeger(request.param) as server:
        yield server


@pytest.fixture(scope="module")
def collector(jaeger):
    config = f'[[export]]\nendpoint = "grpc://{jaeger.grpc}"\nsignals = ["traces"]'
    with running_collector(config=config) as running:
        serve(running)
        assert settled(running) == {"exported": running.api("status")["stored"]["spans"]}
        yield running


@pytest.fixture
def find(jaeger, collector):
    """The traces that some tags find, by the names of their root spans."""

    def traces(tags=""):
        found = jaeger.search("llm", tags)
        return {
            span["operationName"]: t for t in found for span in t["spans"] if not span["references"]
        }

    return traces


def pairs(listed):
    return {pair["key"]: pair["value"] for pair in listed}


def span_in(trace, name):
    (span,) = (span for span in trace["spans"] if span["operationName"] == name)
    return span


def logs_of(span):
    return [pairs(log["fields"]) for log in span["logs"]]


def test_no_search_in_the_manual_is_left_out():
    table = MANUAL.partition("## Searching in Jaeger")[2].partition("##")[0]
    rows = "\n".join(line for line in table.splitlines() if line.startswith("|"))
    shown = re.findall(r"`([^`]+=[^`]+)`", rows)
    assert shown
    assert [tags for tags in shown if not any(tags in search for search in SEARCHES)] == []


@pytest.mark.parametrize("tags", SEARCHES)
def test_each_search_finds_its_traces_and_no_others(jaeger, find, tags, request):
    if jaeger.storage == "memory" and "error=true" in tags:
        reason = "this version's memory store reads the text 'true' as false"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    typed = tags.replace("GPU-...", GPU).replace("transformer.h.3.mlp.c_fc", LAYER)
    assert set(find(typed)) == SEARCHES[tags]


def test_each_of_several_spoiled_requests_finds_the_anomaly_and_their_neighbour_does_not(find):
    for request, expected in {"a": {"bad rows"}, "b": set(), "c": {"bad rows"}}.items():
        assert set(find(f"tensortap.anomaly.kind=nan tensortap.request.id={request}")) == expected
    trace = find()["bad rows"]
    child = span_in(trace, "tensor.requests")
    assert child["references"][0]["spanID"] == span_in(trace, "tensor.stats")["spanID"]
    assert [log["tensortap.request.id"] for log in logs_of(child)] == ["a", "c"]


def test_an_anomaly_has_its_title_and_its_last_log_is_the_blamed_tensor(find):
    span = span_in(find()["bad weight"], "tensor.stats")
    tags = pairs(span["tags"])
    assert (tags["error"], tags["otel.status_description"]) == (True, f"NaN in {LAYER}")
    *before, blamed = (log["tensortap.tensor.name"] for log in logs_of(span))
    assert blamed == LAYER
    assert "blocks.1" in before


@pytest.mark.usefixtures("collector")
def test_healthy_tensors_have_a_log_for_each_layer(jaeger):
    spans = [s for trace in jaeger.search("llm", operation="tensor.stats") for s in trace["spans"]]
    (span,) = (span for span in spans if "tensortap.steps" in pairs(span["tags"]))
    assert "error" not in pairs(span["tags"])
    layers = {log["tensortap.tensor.name"] for log in logs_of(span)}
    assert layers >= {f"blocks.{n}" for n in range(4)}


def test_an_exception_has_its_description_and_its_stack(find):
    span = span_in(find()["raises"], "raises")
    assert pairs(span["tags"])["otel.status_description"] == "KeyError: 'adapter'"
    assert 'raise KeyError("adapter")' in logs_of(span)[0]["exception.stacktrace"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("warns", "cache is nearly full"), ("logs", "cache is full"), ("reports", "no kernel for")],
)
def test_what_is_logged_shows_on_its_span_without_failing_it(find, name, message):
    span = span_in(find()[name], name)
    assert "error" not in pairs(span["tags"])
    assert message in logs_of(span)[0]["event"]


def test_the_agents_infinity_can_be_found_and_an_array_is_one_text(find):
    tags = pairs(span_in(find("score=-Infinity")["diverges"], "diverges")["tags"])
    assert tags["shape"] == "[2,8]"
    assert not find("shape=2")


def test_the_routes_that_grafanas_data_source_calls(jaeger, find):
    assert set(jaeger.api("services")) >= {"gateway", "llm"}  # also its health check
    assert set(jaeger.api("services/llm/operations")) >= {"raises", "tensor.stats"}
    (found,) = jaeger.search("llm", operation="raises", minDuration="1us", maxDuration="60s")
    (trace,) = jaeger.api(f"traces/{found['traceID']}")
    assert pairs(trace["processes"]["p1"]["tags"])["host.name"] == "gpu-17"
    links = jaeger.api("dependencies", endTs=time.time_ns() // 10**6, lookback=3_600_000)
    assert {"parent": "gateway", "child": "llm", "callCount": 1} in links


def test_a_nan_that_is_sent_as_a_number_still_fails_a_search(jaeger, collector):
    request = spans_request("scores")
    (group,) = request.resource_spans
    group.resource.attributes.add(key="service.name").value.string_value = "stock"
    group.scope_spans[0].spans[0].attributes.add(key="loss").value.double_value = math.nan
    send(collector, request)
    settled(collector)
    with pytest.raises(AssertionError, match="unsupported value: NaN"):
        jaeger.search("stock")


@pytest.mark.parametrize("over", ["grpc", "http"])
def test_a_replay_gives_a_new_jaeger_the_same_traces(collector, jaeger, over):
    with Jaeger("memory") as new:
        command = [sys.executable, "-m", "tensortap_collector", "export", "--url", collector.url]
        options = ["--since", "1h", "--signal", "traces", "--to", f"{over}://{getattr(new, over)}"]
        subprocess.run([*command, *options], check=True)
        replayed = {trace["traceID"]: len(trace["spans"]) for trace in new.search("llm")}
    assert replayed == {trace["traceID"]: len(trace["spans"]) for trace in jaeger.search("llm")}


@pytest.mark.parametrize("over", ["grpc", "http"])
def test_logs_that_jaeger_has_no_use_for_are_parked_and_do_not_hold_up_spans(over):
    with (
        Jaeger("memory") as jaeger,
        running_collector("--export", f"{over}://{getattr(jaeger, over)}") as collector,
    ):
        send(collector, logs_request("queue at 90"), signal=Signal.LOGS)
        send(collector, spans_request("generate"))
        assert settled(collector) == {"exported": 1, "parked": 1}
        assert "set the destination's `signals`" in collector.output()
