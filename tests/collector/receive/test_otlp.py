"""The protocol, as a sender sees it from a real collector."""

import gzip
import json
from pathlib import Path

import grpc
import pytest

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.json import from_json, to_json
from tensortap_proto.wire import delimited, tag
from tests.support.collector import running_collector
from tests.support.otlp_client import logs_request, send, spans_of, spans_request

EXAMPLES = Path(__file__).parents[4] / "shared" / "data" / "otlp"
LIMIT = 256 << 10
OK = {"grpc": grpc.StatusCode.OK, "http": 200}
JSON = {"content-type": "application/json; charset=utf-8"}

both_transports = pytest.mark.parametrize("over", ["grpc", "http"])


@pytest.fixture(scope="module")
def collector():
    with running_collector(config=f"max_request_bytes = {LIMIT}") as running:
        yield running
        assert "Traceback" not in running.output()


def stored_spans(collector, trace_id):
    document = collector.api(f"traces/{trace_id.hex()}")
    return spans_of(from_json(json.dumps(document).encode(), Signal.TRACES.request_type))


@both_transports
@pytest.mark.parametrize("compress", [False, True])
def test_acknowledged_spans_can_be_read_at_once(collector, over, compress):
    request = spans_request("prefill")
    answer = send(collector, request, over=over, compress=compress)
    assert answer.status == OK[over]
    assert not answer.response.HasField("partial_success")
    assert stored_spans(collector, spans_of(request)[0].trace_id) == spans_of(request)


def test_json_is_answered_in_json(collector):
    request = spans_request("prefill")
    body = gzip.compress(json.dumps(to_json(request)).encode())
    headers = JSON | {"content-encoding": "gzip"}
    reply = collector.client.post("/v1/traces", content=body, headers=headers)
    assert (reply.status_code, reply.json()) == (200, {})
    assert stored_spans(collector, spans_of(request)[0].trace_id) == spans_of(request)


def test_a_retry_over_any_transport_counts_once(collector):
    before = collector.api("status")["stored"]["logs"]
    request = logs_request("one", "two")
    for over, compress in [("grpc", False), ("grpc", True), ("http", True)]:
        answer = send(collector, request, over=over, compress=compress, signal=Signal.LOGS)
        assert answer.status == OK[over]
    assert collector.api("status")["stored"]["logs"] == before + 2


@both_transports
@pytest.mark.parametrize("signal", Signal)
def test_an_empty_request_succeeds(collector, over, signal):
    assert send(collector, b"", over=over, signal=signal).status == OK[over]


@pytest.mark.skipif(not EXAMPLES.is_dir(), reason="OpenTelemetry's example files are absent")
@pytest.mark.parametrize(
    ("name", "signal"),
    [("trace", "traces"), ("logs", "logs"), ("events", "logs"), ("metrics", "metrics")],
)
def test_opentelemetrys_examples_are_accepted(collector, name, signal):
    body = (EXAMPLES / f"{name}.json").read_bytes()
    before = collector.api("status")["stored"]
    reply = collector.client.post(f"/v1/{signal}", content=body, headers=JSON)
    assert (reply.status_code, reply.json()) == (200, {})
    assert collector.api("status")["stored"] != before


@both_transports
def test_spans_with_invalid_ids_are_rejected_and_the_rest_kept(collector, over):
    request = spans_request("good", "zero", "short")
    good, zero, short = spans_of(request)
    zero.span_id, short.trace_id = bytes(8), b"abc"
    before = collector.api("status")["stored"]["spans"]
    answer = send(collector, request, over=over)
    assert (answer.status, answer.response.partial_success.rejected_spans) == (OK[over], 2)
    assert "id" in answer.response.partial_success.error_message
    assert stored_spans(collector, good.trace_id) == [good]
    assert collector.api("status")["stored"]["spans"] == before + 1


@pytest.mark.parametrize("field", ["trace_id", "span_id"])
def test_a_span_that_repeats_an_id_which_another_lacks_harms_no_other(collector, field):
    repeating, lacking, good = spans = spans_of(spans_request("repeating", "lacking", "good"))
    lacking.status.code, lacking.parent_span_id = 2, good.span_id
    lacking.ClearField(field)
    repeat = type(good)(**{field: getattr(repeating, field)}).SerializeToString()
    first, *others = (span.SerializeToString() for span in spans)
    scope = b"".join(delimited(tag(2), span) for span in (repeat + first, *others))
    assert send(collector, delimited(tag(1), delimited(tag(2), scope))).status == OK["grpc"]

    stored = stored_spans(collector, good.trace_id)
    assert [span for span in stored if span.name != "lacking"] == [repeating, good]
    pages = [f"/issues/{issue['id']}" for issue in collector.api("issues")["issues"]]
    for page in (f"/traces/{good.trace_id.hex()}", *pages):
        assert collector.client.get(page).status_code == 200
    assert collector.api("status")["index_errors"] == 0


def test_a_log_record_with_an_invalid_id_is_kept_with_a_warning(collector):
    request = logs_request("odd id")
    request.resource_logs[0].scope_logs[0].log_records[0].trace_id = b"abc"
    before = collector.api("status")["stored"]["logs"]
    partial = send(collector, request, signal=Signal.LOGS).response.partial_success
    assert (partial.rejected_log_records, "id" in partial.error_message) == (0, True)
    assert collector.api("status")["stored"]["logs"] == before + 1


@pytest.mark.parametrize(
    ("over", "status"), [("grpc", grpc.StatusCode.INVALID_ARGUMENT), ("http", 400)]
)
def test_undecodable_protobuf_is_refused_for_good_and_counted(collector, over, status):
    labels = {"transport": over, "outcome": "malformed"}
    before = collector.metric("tensortap_receive_requests_total", **labels)
    answer = send(collector, b"\xff\xff\xff", over=over)
    assert (answer.status, answer.retry_seconds) == (status, None)
    assert "not OTLP traces" in answer.message
    assert collector.metric("tensortap_receive_requests_total", **labels) == before + 1


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("over", "status"), [("grpc", grpc.StatusCode.RESOURCE_EXHAUSTED), ("http", 413)]
)
def test_the_size_limit_applies_after_decompression(collector, over, status, compress):
    answer = send(collector, spans_request("x" * LIMIT), over=over, compress=compress)
    assert (answer.status, answer.retry_seconds) == (status, None)
    assert str(LIMIT) in answer.message
    within = spans_request("x" * (LIMIT - 100))
    assert send(collector, within, over=over, compress=compress).status == OK[over]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b'{"resourceSpans": 1}', {}, 400, "not OTLP/JSON traces"),
        (b"{}", {"content-encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(b"{}", mtime=0)[:-3], {"content-encoding": "gzip"}, 400, "not valid gzip"),
        (b"{}", {"content-encoding": "br"}, 415, "gzip"),
        ([b" " * LIMIT, b"{}"], {}, 413, str(LIMIT)),  # chunked, so of no declared length
    ],
    ids=["shape", "not gzip", "cut gzip", "brotli", "chunked"],
)
def test_a_bad_json_request_gets_a_json_status(collector, body, headers, status, cause):
    reply = collector.client.post("/v1/traces", content=body, headers=JSON | headers)
    assert reply.status_code == status
    assert cause in reply.json()["message"]


def test_other_content_types_are_refused(collector):
    headers = {"content-type": "text/plain"}
    assert collector.client.post("/v1/logs", content=b"{}", headers=headers).status_code == 415


@pytest.mark.parametrize("over", ["grpc", "http"])
def test_text_cut_inside_a_character_is_stored_mended_and_still_redacted(collector, over):
    request = spans_request("cut")
    (span,) = spans_of(request)
    span.attributes.add(key="prompt").value.string_value = "password=hunter2hunter2 XXXX"
    send(collector, request.SerializeToString().replace(b"XXXX", b"ok\xf0\x9f"), over=over)
    stored = str(collector.api(f"traces/{span.trace_id.hex()}"))
    assert "ok\ufffd" in stored
    assert "hunter2" not in stored
