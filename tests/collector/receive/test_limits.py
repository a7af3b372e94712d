"""Requests past a limit, or full of absurd values, against a real collector."""

import json
import math
import os
import random

import grpc
import pytest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.json import to_json
from tensortap_collector.receive.validate import MAX_PARTS
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Heartbeat
from tensortap_proto.wire import delimited, tag
from tests.support.collector import running_collector
from tests.support.otlp_client import logs_request, send, spans_of, spans_request

JSON = {"content-type": "application/json"}
PROTOBUF = {"content-type": "application/x-protobuf"}
TIMES = [0, 1, 999, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1]
VALUES = [
    *(AnyValue(double_value=n) for n in (math.nan, math.inf, -math.inf, 1.7e308, 5e-324)),
    *(AnyValue(int_value=n) for n in (-(2**63), -1, 0, 2**31, 2**53 + 1, 2**63 - 1)),
    *(AnyValue(string_value=text) for text in ("", "\0", "nan", "\U0010ffff" * 300)),
    AnyValue(bytes_value=b"\xff"),
    AnyValue(),
]
VALUES += [AnyValue(array_value={"values": [value] * 2}) for value in VALUES]
KEYS = sorted(
    {value for name, value in vars(names).items() if name.isupper() and isinstance(value, str)}
    | set(names.TENSOR_STATISTICS.values())
)


@pytest.fixture(scope="module")
def collector():
    with running_collector(config="heartbeat_seconds = 0.2") as running:
        yield running
        assert "Traceback" not in running.output()


def nested(*fields, content):
    for field in reversed(fields):
        content = delimited(tag(field), content)
    return content


def log_with_arrays(depth):
    return nested(1, 2, 2, 5, *(5, 1) * depth, content=b"")


def read(collector, path):
    """As a browser would, to which NaN and Infinity are not JSON."""
    reply = collector.client.get(f"/api/v1/{path}").raise_for_status()
    return json.loads(reply.text, parse_constant=lambda word: pytest.fail(f"{word} in {path}"))


def test_a_small_request_of_very_many_parts_is_refused_before_it_is_decoded(collector):
    answer = send(collector, nested(1, 2, content=b"\x12\0" * (MAX_PARTS + 1)))
    assert (answer.status, answer.retry_seconds) == (grpc.StatusCode.RESOURCE_EXHAUSTED, None)
    assert "1,000,000" in answer.message


def test_text_that_looks_like_very_many_parts_is_accepted(collector):
    request = logs_request("\x12\0" * (MAX_PARTS + 1))
    assert send(collector, request, signal=Signal.LOGS, over="http").status == 200


def test_json_of_very_many_parts_is_refused(collector):
    body = b'{"resourceSpans": [' + b"{}," * MAX_PARTS + b"{}]}"
    reply = collector.client.post("/v1/traces", content=body, headers=JSON)
    assert (reply.status_code, "1,000,000" in reply.json()["message"]) == (413, True)


def test_very_many_errors_are_refused_whole(collector):
    request = spans_request("retrying")
    for _ in range(50_001):
        spans_of(request)[0].events.add(name=names.EXCEPTION_EVENT)
    before = collector.api("status")["stored"]
    answer = send(collector, request, over="http")
    assert (answer.status, "50,000 errors" in answer.message) == (413, True)
    assert collector.api("status")["stored"] == before


def test_too_deep_a_nesting_is_named(collector):
    answer = send(collector, log_with_arrays(5000), signal=Signal.LOGS)
    assert answer.status == grpc.StatusCode.INVALID_ARGUMENT
    assert "nested more than 100 deep" in answer.message
    for depth in (60, 5000):
        value = '{"arrayValue": {"values": [' * depth + "]}}" * depth
        body = '{"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": ' + value + "}]}]}]}"
        reply = collector.client.post("/v1/logs", content=body, headers=JSON)
        assert (reply.status_code, "deep" in reply.json()["message"]) == (400, True)


def test_the_deepest_nesting_that_is_accepted_can_be_read(collector):
    assert send(collector, log_with_arrays(48), signal=Signal.LOGS, over="http").status == 200
    assert any(log["message"].startswith("[" * 48) for log in read(collector, "logs")["logs"])
    request = spans_request("deep")
    value = spans_of(request)[0].attributes.add(key="deep").value
    for _ in range(47):
        value = value.array_value.values.add()
    assert send(collector, request, over="http").status == 200
    assert read(collector, f"traces/{spans_of(request)[0].trace_id.hex()}")["resourceSpans"]


def test_an_id_that_is_not_hexadecimal_costs_only_its_span(collector):
    document = to_json(spans_request("good", "bad"))
    good, bad = document["resourceSpans"][0]["scopeSpans"][0]["spans"]
    bad["spanId"] = "7uGbfsPBsXQ="
    reply = collector.client.post("/v1/traces", json=document)
    assert (reply.status_code, reply.json()["partialSuccess"]["rejectedSpans"]) == (200, "1")
    stored = read(collector, f"traces/{good['traceId']}")
    assert stored["resourceSpans"][0]["scopeSpans"][0]["spans"] == [good]


def test_invalid_ids_of_links_and_exemplars_are_cleared_with_a_warning(collector):
    request = spans_request("linked")
    spans_of(request)[0].links.add(trace_id=b"abc", span_id=os.urandom(8))
    partial = send(collector, request).response.partial_success
    assert (partial.rejected_spans, "links" in partial.error_message) == (0, True)
    stored = read(collector, f"traces/{spans_of(request)[0].trace_id.hex()}")
    assert stored["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["links"] == [{}]

    metrics = Signal.METRICS.request_type()
    metric = metrics.resource_metrics.add().scope_metrics.add().metrics.add()
    metric.sum.data_points.add().exemplars.add(span_id=b"abc")
    partial = send(collector, metrics, signal=Signal.METRICS).response.partial_success
    assert "exemplars" in partial.error_message


def test_absurd_numbers_and_times_are_stored_and_break_no_query(collector):
    choose = random.Random(1)

    def fill(attributes, value, *, without=(names.ERROR_ECHO,)):
        for key in KEYS:
            if key not in without and choose.random() < 0.7:
                attributes.add(key=key, value=value)

    before, traces = collector.api("status")["stored"], []
    for value in VALUES:
        spans = spans_request("op", names.INVENTORY_SPAN, *[names.TENSOR_STATS_SPAN] * 2)
        fill(spans.resource_spans[0].resource.attributes, value)
        for number, span in enumerate(spans_of(spans)):
            span.start_time_unix_nano, span.end_time_unix_nano = choose.choices(TIMES, k=2)
            span.status.code = span.kind = choose.choice([2, -1, 2**31 - 1])
            fill(span.attributes, value, without=[names.ANOMALY_KIND] * (number % 2))
            event = span.events.add(name=names.EXCEPTION_EVENT, time_unix_nano=choose.choice(TIMES))
            fill(event.attributes, value)
        logs = logs_request(*["failed"] * 3)
        records = logs.resource_logs[0].scope_logs[0].log_records
        for record, severity in zip(records, (17, -1, 2**31 - 1), strict=True):
            record.time_unix_nano, record.severity_number = choose.choice(TIMES), severity
            record.body.CopyFrom(value)
            fill(record.attributes, value)
        assert send(collector, spans, over="http").status == 200
        assert send(collector, logs, over="http", signal=Signal.LOGS).status == 200
        traces.append(spans_of(spans)[0].trace_id.hex())

    status = read(collector, "status")
    assert status["index_errors"] == 0
    assert status["stored"]["spans"] == before["spans"] + 4 * len(VALUES)
    for path in ("logs", "tensors", "workers", "models", "issues"):
        assert read(collector, f"{path}?limit=1000")[path]
    for issue in read(collector, "issues?limit=1000")["issues"]:
        assert 0 < read(collector, f"issues/{issue['id']}")["count"] < 2**53
    for trace in traces:
        assert read(collector, f"traces/{trace}")["resourceSpans"]


def test_absurd_heartbeats_are_stored_and_break_no_query(collector):
    extremes = [(-(2**63), math.nan), (2**63 - 1, math.inf), (0, -math.inf), (2**57 - 1, 3e38)]
    for number, (time, rms) in enumerate(extremes):
        resource = Resource()
        resource.attributes.add(key=names.SERVICE_NAME).value.string_value = "absurd"
        resource.attributes.add(key=names.SERVICE_INSTANCE_ID).value.int_value = number
        most = 2**64 - 1
        beat = Heartbeat(resource=resource.SerializeToString(), started_unix_micro=time)
        beat.sequence = beat.steps = beat.dropped = beat.spool_bytes = beat.counters["\0"] = most
        beat.gpus.add(memory_used_bytes=most, memory_total_bytes=0).xids.add(time_unix_micro=time)
        model = beat.models.add(name="m", steps=most, step_kind="\0")
        beat.checks.add(state=2**31 - 1)
        model.weights.layout = model.weights.digest = model.weights.bytes = most
        model.weights.parameters.add(name="w", checksum=most)
        model.layers.add(name="l", rms=[rms] * 3)
        body = beat.SerializeToString()
        assert collector.client.post("/v1/heartbeat", content=body, headers=PROTOBUF).is_success
    workers = read(collector, "workers?service=absurd")["workers"]
    assert [worker["heartbeat"]["dropped"] for worker in workers] == [2**64 - 1] * 4


def test_requests_past_the_rate_are_told_when_to_come_back():
    with running_collector(config="max_requests_per_second = 1") as limited:
        for over, status in (("http", 429), ("grpc", grpc.StatusCode.UNAVAILABLE)):
            answers = (send(limited, spans_request("x"), over=over) for _ in range(50))
            refused = next(answer for answer in answers if answer.response is None)
            assert (refused.status, refused.retry_seconds) == (status, 1)
            assert "1 requests a second" in refused.message
        assert limited.metric("tensortap_receive_requests_total", outcome="rate_limited") == 2
