"""The rules that every sender shares, against receivers that are plain functions."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from tensortap_proto import otlp
from tensortap_proto.otlp import (
    Accepted,
    Backoff,
    Cause,
    Delivery,
    GrpcCode,
    Objection,
    Refused,
    TryAgain,
)
from tensortap_proto.wire import Batch, halves


def _described(payload):
    return [
        (group.schema_url, scope.scope.name, record.time_unix_nano)
        for group in ExportLogsServiceRequest.FromString(payload).resource_logs
        for scope in group.scope_logs
        for record in scope.log_records
    ]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 4), max_size=3), max_size=3))
def test_halves_hold_each_record_once_under_its_own_resource_and_scope(groups):
    request = ExportLogsServiceRequest()
    for g, sizes in enumerate(groups):
        group = request.resource_logs.add(schema_url=f"group {g}")
        for s, size in enumerate(sizes):
            scope = group.scope_logs.add(scope={"name": f"scope {s}"})
            for number in range(size):
                scope.log_records.add(time_unix_nano=number)
    payload = request.SerializeToString()
    records, both = _described(payload), halves(payload)
    if len(records) < 2:
        assert both is None
    else:
        assert [each for half in both for each in _described(half.payload)] == records
        assert [half.records for half in both] == [len(records) // 2, (len(records) + 1) // 2]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.binary(max_size=40))
def test_other_bytes_are_left_whole_or_made_smaller(payload):
    assert all(len(half.payload) < len(payload) for half in halves(payload) or ())


FAILED = TryAgain("HTTP 503", Cause.FAILED)
TEMPO = "RATE_LIMITED: ingestion rate limit (local: 15000000 bytes) exceeded while adding 99 bytes"
ROTEL = "Error, decoded message length too large: found 5000000 bytes, the limit is: 4194304 bytes"


def _batch(records, *, size=100, poison=None):
    request = ExportLogsServiceRequest()
    scope = request.resource_logs.add().scope_logs.add()
    for number in range(records):
        text = "poison" if number == poison else "x" * size
        scope.log_records.add(time_unix_nano=number, body={"string_value": text})
    return Batch(request.SerializeToString(), records)


def _drive(delivery, answer, *, attempts=1000, others_pass=False):
    """Return the parts that were sent."""
    sent = []
    while len(sent) < attempts and (part := delivery.next_part()):
        sent.append(part)
        if delivery.record(answer(part)) and delivery.is_stuck and others_pass:
            delivery.note_overtaken()
    return sent


@pytest.mark.parametrize(
    ("code", "message", "meaning"),
    [
        (GrpcCode.RESOURCE_EXHAUSTED, TEMPO, Cause.THROTTLED),
        (GrpcCode.RESOURCE_EXHAUSTED, "received message larger than max", Objection.SIZE),
        (GrpcCode.OUT_OF_RANGE, ROTEL, Objection.SIZE),
        (GrpcCode.OUT_OF_RANGE, "", Cause.FAILED),
        (GrpcCode.UNAVAILABLE, "", Cause.FAILED),
        (GrpcCode.DEADLINE_EXCEEDED, "", Cause.UNANSWERED),
        (GrpcCode.INTERNAL, "rate limit", Objection.CONTENT),
        (GrpcCode.UNIMPLEMENTED, "", Objection.SIGNAL),
        (GrpcCode.PERMISSION_DENIED, "", Objection.CREDENTIALS),
        (99, "", Objection.CONTENT),
    ],
)
def test_what_a_grpc_status_means(code, message, meaning):
    outcome = otlp.grpc_failure(code, message, b"\xff is no status")
    assert (outcome.cause if isinstance(outcome, TryAgain) else outcome.objection) is meaning


def test_what_an_http_status_means():
    assert otlp.http_outcome(204, b"plain text") == Accepted()
    assert otlp.http_outcome(429, b"") == TryAgain("HTTP 429", Cause.THROTTLED)
    assert otlp.http_outcome(503, b"", "7") == TryAgain("HTTP 503", Cause.THROTTLED, 7)
    assert otlp.http_outcome(503, b"", "soon") == FAILED
    assert otlp.http_outcome(500, b"\x12\x03bad") == Refused("HTTP 500: bad")
    assert otlp.http_outcome(413, b"<p>") == Refused("HTTP 413: <p>", Objection.SIZE)


@pytest.mark.parametrize(
    ("message", "objection"),
    [
        (b"http: request body too large", Objection.SIZE),
        (b"cannot read data: too big decompressed data size exceeding 9 bytes", Objection.SIZE),
        (b'unsupported path requested: "/v1/traces"', Objection.SIGNAL),
        (b"a label is too large", Objection.CONTENT),
    ],
)
def test_a_bad_request_may_be_about_the_size_or_the_signal(message, objection):
    assert otlp.http_outcome(400, message).objection is objection


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.binary(max_size=40))
def test_any_bytes_may_be_an_answer(body):
    assert otlp.accepted(body).rejected >= 0
    assert isinstance(otlp.grpc_failure(GrpcCode.UNAVAILABLE, "", body), TryAgain)
    assert isinstance(otlp.http_outcome(400, body, body.decode("latin-1")), Refused)


def test_the_backoff_grows_to_its_limit_and_obeys_a_requested_delay():
    backoff = Backoff()
    delays = [backoff.next_delay(FAILED) for _ in range(2000)]
    assert delays[0] <= 0.1 < 2.5 <= min(delays[6:]) <= max(delays) <= 5
    assert 30 <= backoff.next_delay(TryAgain("", Cause.THROTTLED, 30)) <= 36
    assert 60 <= backoff.next_delay(TryAgain("", Cause.THROTTLED, float("inf"))) <= 72


@pytest.mark.parametrize(("records", "size"), [(10_000, 1), (100, 70_000)])
def test_requests_are_capped_before_they_are_sent(records, size):
    delivery = Delivery(_batch(records, size=size))
    sent = _drive(delivery, lambda part: Accepted())
    assert (len(sent), delivery.accepted) == (4, records)
    assert all(part.records <= 4096 and len(part.payload) <= 3 << 20 for part in sent)


@pytest.mark.parametrize("cause", [Cause.THROTTLED, Cause.UNREACHABLE, Cause.UNANSWERED])
def test_a_throttle_or_an_outage_never_changes_the_bytes(cause):
    batch = _batch(100)
    assert set(_drive(Delivery(batch, patience=3), lambda part: TryAgain("", cause))) == {batch}


def test_a_receiver_that_fails_everything_causes_few_splits_and_no_loss():
    delivery = Delivery(_batch(1000))
    _drive(delivery, lambda part: FAILED)
    assert len(_drive(delivery, lambda part: Accepted())) == 16
    assert (delivery.accepted, delivery.lost) == (1000, 0)


def test_a_lone_batch_that_fails_for_an_unstated_size_arrives_in_parts():
    delivery = Delivery(_batch(1000))
    _drive(delivery, lambda part: FAILED if part.records > 200 else Accepted(), attempts=40)
    assert (delivery.accepted, delivery.lost) == (1000, 0)


@pytest.mark.parametrize("cause", [Cause.FAILED, Cause.UNANSWERED])
def test_only_the_record_that_fails_while_others_pass_is_given_up(cause):
    def answer(part):
        return TryAgain("", cause) if b"poison" in part.payload else Accepted()

    delivery = Delivery(_batch(1000, poison=321))
    _drive(delivery, answer, attempts=60, others_pass=True)
    ((refused, _),) = delivery.refused
    assert (delivery.accepted, [time for *_, time in _described(refused.payload)]) == (999, [321])


def test_a_receiver_that_loses_half_its_answers_gets_the_same_bytes_each_time():
    chance, batch = random.Random(0), _batch(10)

    def answer(part):
        return FAILED if chance.random() < 0.5 else Accepted()

    for _ in range(1000):
        assert set(_drive(Delivery(batch), answer, others_pass=True)) == {batch}


def test_a_size_that_was_refused_is_not_tried_again():
    delivery = Delivery(_batch(256, size=5000))
    sent = _drive(delivery, lambda part: Refused("quota", Objection.SIZE))
    assert len(sent) <= 10
    assert delivery.lost == 256


@pytest.mark.parametrize(
    ("message", "rejected"),
    [
        ("entry with timestamp 1 ignored,\nuser 'a', total ignored: 7 out of 90 for stream: {}", 7),
        ("entry for stream '{a=\"b\"}' has timestamp too new: 2999-01-01", 1),
        (
            "3 errors like: entry for stream '{}' has timestamp too old: 1; 2 errors like:"
            " Max entry size '262144' bytes exceeded for stream '{}' while adding an entry",
            5,
        ),
    ],
)
def test_lokis_400_about_some_records_is_a_partial_success(message, rejected):
    assert otlp.http_outcome(400, message.encode()).rejected == rejected


def test_lokis_400_about_its_own_settings_is_a_refusal():
    message = b"stream '{}' includes structured metadata, but this feature is disallowed."
    assert otlp.http_outcome(400, message).objection is Objection.CONTENT


def test_a_limit_behind_the_receiver_is_about_size():
    message = "code = ResourceExhausted desc = grpc: received message larger than max (5 vs. 4)"
    assert otlp.http_outcome(503, message.encode()).objection is Objection.SIZE
    assert otlp.grpc_failure(GrpcCode.UNAVAILABLE, message).objection is Objection.SIZE


@pytest.mark.parametrize(
    "message",
    [
        "RATE_LIMITED: ingestion rate limit (local: 900 bytes/s, global: 0 bytes/s, burst: 950"
        " bytes) exceeded while adding {} bytes for user a",
        "Ingestion rate limit exceeded for user a (limit: 900 bytes/sec) while attempting to"
        " ingest '5000' lines totaling '{}' bytes",
    ],
)
def test_a_throttled_request_may_be_split_only_if_it_exceeds_a_seconds_allowance(message):
    for size, cause in [(800, Cause.THROTTLED), (1000, Cause.FAILED)]:
        assert otlp.http_outcome(429, message.format(size).encode()).cause is cause
        assert otlp.grpc_failure(GrpcCode.RESOURCE_EXHAUSTED, message.format(size)).cause is cause


@pytest.mark.parametrize("message", ["Quota exceeded", "Concurrent RPC limit exceeded!"])
def test_exhaustion_of_something_else_than_size_is_a_throttle(message):
    assert otlp.grpc_failure(GrpcCode.RESOURCE_EXHAUSTED, message).cause is Cause.THROTTLED
