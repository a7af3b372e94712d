"""What any sender's batch holds is redacted before it is stored."""

import asyncio
import random
import time

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from benchmarks import traffic
from tensortap_collector.analyze import analyze, grouping
from tensortap_collector.analyze.values import plain
from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_collector.otlp.redaction import read_redacted, redacted
from tensortap_collector.store import Store
from tensortap_proto.fleet_pb2 import Check, Heartbeat
from tensortap_proto.redaction import MARK, redact
from tests.support.collector import running_collector
from tests.support.credentials import BODY, CREDENTIALS, HARMLESS
from tests.support.redis_server import RedisServer


def value(given):
    if isinstance(given, dict):
        return AnyValue(kvlist_value=KeyValueList(values=pairs(given)))
    if isinstance(given, list):
        return AnyValue(array_value=ArrayValue(values=map(value, given)))
    kinds = {str: "string_value", bytes: "bytes_value", int: "int_value", bool: "bool_value"}
    return AnyValue(**{kinds[type(given)]: given})


def pairs(given):
    return [KeyValue(key=key, value=value(each)) for key, each in given.items()]


def logs(*bodies, resource=None, attributes=None):
    request = ExportLogsServiceRequest()
    group = request.resource_logs.add(resource={"attributes": pairs(resource or {})})
    add = group.scope_logs.add().log_records.add
    for body in bodies:
        add(severity_number=17, body=value(body), attributes=pairs(attributes or {}))
    return request.SerializeToString()


def stored_id(message):
    """The id by which an issue from before the collector's redaction is found."""
    cause = grouping.cause_of("", message)
    return grouping.by_cause("llm", cause.listed or cause).issue_id


def test_every_credential_is_found_in_the_bytes_of_a_batch():
    sent = logs(*(around.format(secret) for around, secret in CREDENTIALS), *HARMLESS)
    kept = read_redacted(sent, ExportLogsServiceRequest).resource_logs[0].scope_logs[0].log_records
    wanted = [around.format(MARK) for around, _ in CREDENTIALS]
    assert [record.body.string_value for record in kept] == wanted + HARMLESS


def test_binary_values_stay_whole_and_the_text_in_them_is_redacted():
    noise = logs(random.Random(1).randbytes(1 << 20), b"\xfa\x08pw=\xb9y\xa6")
    assert redacted(noise, ExportLogsServiceRequest) is noise
    pickled = b"\x80\x04password=%s\x94."
    sent = logs(pickled % b"hunter2", b"pwd=hunter2")
    kept = read_redacted(sent, ExportLogsServiceRequest).resource_logs[0].scope_logs[0].log_records
    mark = MARK.encode()
    assert [record.body.bytes_value for record in kept] == [pickled % mark, b"pwd=" + mark]


def test_a_batch_without_credentials_keeps_its_bytes():
    spans = traffic.spans(512, random.Random(1), failed=0.1)
    assert redacted(spans, ExportTraceServiceRequest) is spans
    records = logs(*HARMLESS, attributes={"gen_ai.usage.input_tokens": 5, "has_password": True})
    assert redacted(records, ExportLogsServiceRequest) is records


@pytest.mark.parametrize("around", [around for around, secret in CREDENTIALS if secret == BODY])
def test_an_error_keeps_the_issue_id_that_it_has_with_its_secret(around):
    sent, other = (f"call failed: {around.format(secret)}" for secret in (BODY, "Xy8" * 12))
    assert redact(sent) == redact(other)
    # The mark's brackets are a third level of a list in one, and part a word in the other.
    if stored_id(sent) == stored_id(other) and not around.startswith(("map[", "mysql")):
        assert stored_id(redact(sent)) == stored_id(sent)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"db.password": 1234, "max_tokens": 5}, {"db.password": MARK, "max_tokens": 5}),
        ({"http.request.header.cookie": ["a=1"]}, {"http.request.header.cookie": MARK}),
        ({"args": ["vllm", "--api-key", "x"]}, {"args": ["vllm", "--api-key", MARK]}),
        ({"a": {"b": [{"secret": "x", "n": 1}]}}, {"a": {"b": [{"secret": MARK, "n": 1}]}}),
        ({"e": {"name": "HF_TOKEN", "value": "x"}}, {"e": {"name": "HF_TOKEN", "value": MARK}}),
        ({"token": [BODY], "eos_token": "</s>"}, {"token": MARK, "eos_token": "</s>"}),
        ({f"hf_{BODY}": 1}, {MARK: 1}),
        ({"raw": b"\xff password=x"}, {"raw": b"\xff password=[REDACTED]"}),
    ],
)
def test_values_are_redacted_by_their_names_at_any_depth(given, kept):
    sent = logs(given, resource=given, attributes=given)
    assert redacted(sent, ExportLogsServiceRequest) == logs(kept, resource=kept, attributes=kept)


def test_every_text_of_a_span_is_redacted_and_unknown_fields_stay():
    request, text = ExportTraceServiceRequest(), f"password={BODY}"
    scope = request.resource_spans.add().scope_spans.add(scope={"name": text})
    span = scope.spans.add(name=text, status={"message": text}, trace_id=b"password=1234567")
    span.events.add(name=text, attributes=pairs({"exception.stacktrace": text}))
    span.links.add(attributes=pairs({"a": text}))
    unknown = b"\x7b\x0a\x04key=\x7c"  # a group, whose first field is no resource
    kept = redacted(unknown + request.SerializeToString(), ExportTraceServiceRequest)
    assert kept.startswith(unknown)
    assert kept.count(MARK.encode()) == 6
    assert span.trace_id in kept
    assert ExportTraceServiceRequest.FromString(kept).resource_spans


def test_workers_whose_ids_are_redacted_stay_apart():
    sent = (logs("x", resource={"service.instance.id": f"sk-{BODY}{n}"}) for n in range(2))
    kept = (read_redacted(data, ExportLogsServiceRequest) for data in sent)
    ids = {plain(each.resource_logs[0].resource.attributes[0].value) for each in kept}
    assert len(ids) == 2
    assert BODY not in str(ids)


def test_no_view_of_a_running_collector_has_another_sdks_secret():
    named = {"service.name": f"llm hf_{BODY}", "host.name": f"password={BODY}"}
    data = logs(f"cannot reach redis://:{BODY}@db", resource=named, attributes={"request_id": "r1"})
    with running_collector() as collector:
        protobuf = {"content-type": "application/x-protobuf"}
        for _ in range(2):
            assert collector.client.post("/v1/logs", content=data, headers=protobuf).is_success
        beat = Heartbeat(resource=Resource(attributes=pairs(named)).SerializeToString())
        beat.checks.add(name="load", state=Check.UNAVAILABLE, reason=f"api_key={BODY}")
        posted = collector.client.post(
            "/v1/heartbeat", content=beat.SerializeToString(), headers=protobuf
        )
        assert posted.is_success
        (issue,) = collector.api("issues")["issues"]
        assert (issue["title"], issue["count"]) == (f"cannot reach redis://:{MARK}@db", 1)
        views = ("logs", "workers", "requests/r1", f"issues/{issue['id']}")
        for path in ("/", "/fleet", "/metrics", *(f"/api/v1/{view}" for view in views)):
            answer = collector.client.get(path)
            assert (path, answer.status_code, BODY in answer.text) == (path, 200, False)


def test_what_an_earlier_version_stored_is_redacted_as_it_is_read():
    async def store_as_it_came(url):
        store = await Store.open(url)
        named = {"service.instance.id": f"w?password={BODY}", "host.name": f"password={BODY}"}
        batch = Batch(Signal.LOGS, logs(f"cannot reach redis://:{BODY}@db", resource=named))
        await store.add(batch, analyze(batch, time.time_ns()))
        await store.close()

    with RedisServer() as redis:
        asyncio.run(store_as_it_came(redis.url))
        with running_collector(redis=redis.url) as collector:
            (issue,) = collector.api("issues")["issues"]
            shown = str([collector.api(f"issues/{issue['id']}"), issue, collector.api("workers")])
            assert BODY not in shown
            (record,) = collector.api("logs")["logs"]
            assert MARK in str(record)
            assert BODY not in str(record)


def test_one_requests_id_does_not_hide_the_next():
    ids = ["--token", "cmpl-5f3a9c41d7e2b6a0", f"hf_{BODY}"]
    sent = logs("failed", attributes={"tensortap.request.id": ids, "command": ids})
    (kept,) = (
        read_redacted(sent, ExportLogsServiceRequest).resource_logs[0].scope_logs[0].log_records
    )
    found = [
        [item.string_value for item in one.value.array_value.values] for one in kept.attributes
    ]
    assert found == [[*ids[:2], MARK], [ids[0], MARK, MARK]]
