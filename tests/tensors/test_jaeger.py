"""What Jaeger can find and show of the agent's spans, as in docs/investigating.md."""

import json
import math

import pytest

import tensortap as tap
from tests.support.otlp_sink import attributes
from tests.tensors.models import batch, net


def tags_of(span):
    """Jaeger matches whole values as text, in a span's attributes, its status and its events."""
    pairs = [pair for holder in (span, *span.events) for pair in attributes(holder).items()]
    pairs += [("error", True)] * (span.status.code == span.status.STATUS_CODE_ERROR)
    return {f"{key}={value if type(value) is str else json.dumps(value)}" for key, value in pairs}


def search(sink, query):
    assert tap.flush(timeout=20)
    return [span for span in sink.spans if set(query.split()) <= tags_of(span)]


def run_step(requests, bad_rows):
    model = net()
    with tap.watch(model, name="net") as watch, tap.event("session", "step"):  # noqa: SIM117
        with watch.step(request_ids=requests):
            model(batch(len(requests), nan_rows=bad_rows))


def test_an_anomaly_is_a_failed_span_with_a_title_that_its_request_finds(agent):
    run_step(["a", "b", "c"], [1])
    query = "error=true error.type=tensor.nan tensortap.model.name=net tensortap.request.id=b"
    (found,) = search(agent, query)
    assert found.status.message == f"NaN in {attributes(found)['tensortap.anomaly.tensor']}"
    assert found.parent_span_id == agent.span("step").span_id
    assert not agent.named("tensor.requests")


@pytest.mark.parametrize("sample_ratio", [1, 0])
def test_each_of_several_spoiled_requests_finds_the_anomaly_and_no_other_does(sink, sample_ratio):
    tap.init(service="test", endpoint=sink.endpoint, sample_ratio=sample_ratio)
    run_step(["a", "b", "c"], [0, 2])
    (anomaly,) = search(sink, "error=true")
    for request, parents in {"a": [anomaly.span_id], "b": [], "c": [anomaly.span_id]}.items():
        found = search(sink, f"tensortap.anomaly.kind=nan tensortap.request.id={request}")
        assert [span.parent_span_id for span in found] == parents
    assert (anomaly.trace_id, anomaly.parent_span_id) == (
        sink.span("tensor.requests").trace_id,
        sink.span("step").span_id,
    )
    tap.shutdown()


def test_a_warning_shows_on_its_span_without_failing_it(agent):
    with tap.event("session", "generate", request_id="r1"):
        tap.logger("Cache").warning("cache is nearly full")
    query = "tensortap.log.severity=WARNING tensortap.category=Cache tensortap.request.id=r1"
    (found,) = search(agent, query)
    assert [event.name for event in found.events] == ["cache is nearly full"]
    assert not search(agent, "error=true")


def test_an_exception_fails_its_span_and_is_found_by_type_and_request(agent):
    with pytest.raises(KeyError), tap.event("session", "generate", request_id="r1"):
        raise KeyError("adapter")
    (found,) = search(agent, "error=true error.type=KeyError tensortap.request.id=r1")
    assert found.status.message == "KeyError: 'adapter'"
    assert "raise KeyError" in attributes(found.events[0])["exception.stacktrace"]


def test_a_reported_status_is_found_by_its_code(agent):
    with tap.event("session", "load"):
        tap.ErrorRecorder().report("UNSUPPORTED_NODE", "no kernel for Einsum")
    (found,) = search(agent, "tensortap.log.severity=ERROR tensortap.status.code=UNSUPPORTED_NODE")
    assert "no kernel for Einsum" in found.events[0].name


def test_no_number_is_sent_that_would_fail_jaegers_answer(agent):
    with tap.event("session", "generate", score=-math.inf, scale=0.5):
        tap.logger("Model").warning("diverged", loss=math.nan, norms=[1.0, math.inf])
    (found,) = search(agent, "score=-Infinity scale=0.5 loss=NaN")
    json.dumps([attributes(found), attributes(found.events[0])], allow_nan=False)
