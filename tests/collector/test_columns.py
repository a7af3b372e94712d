import tracemalloc

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.columns import columns_of, has_plain_ids
from tensortap_collector.receive.validate import remove_invalid_ids

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)

GOOD = {"trace_id": b"\n" * 16, "span_id": b"\x12" * 8, "name": "step"}
IDS = st.sampled_from([0, 7, 8, 9, 16, 18]).flatmap(
    lambda size: st.just(bytes(size)) | st.binary(min_size=size, max_size=size)
)
CHANGES = st.dictionaries(
    st.sampled_from(["trace_id", "span_id", "parent_span_id"]), IDS, max_size=2
) | st.just({"links": [Span.Link()]})
MARKS = st.fixed_dictionaries(
    {},
    optional={
        "events": st.lists(st.sampled_from([Span.Event(), Span.Event(name="x")]), max_size=3),
        "status": st.builds(Status, code=st.integers(0, 2), message=st.sampled_from(["", "no"])),
        "trace_state": st.sampled_from(["", "ot=th:8"]),
    },
)


def request_of(*spans):
    return ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": spans}]}])


def framed(span):
    for tag in (b"\x12", b"\x12", b"\x0a"):  # within a scope, a resource and a request
        span = tag + bytes([len(span)]) + span
    return span


@seeded
@given(changes=CHANGES, place=st.integers(0, 7))
def test_ids_are_plain_exactly_when_a_full_check_has_nothing_to_do(changes, place):
    spans = [Span(**(GOOD | changes if number == place else GOOD)) for number in range(8)]
    scopes = [ScopeSpans(spans=spans[start : start + 2]) for start in range(0, 8, 2)]
    request = ExportTraceServiceRequest(
        resource_spans=[ResourceSpans(scope_spans=each) for each in (scopes[:2], scopes[2:])]
    )
    is_plain = has_plain_ids(columns_of(request.SerializeToString()))
    has_changed = remove_invalid_ids(Signal.TRACES, request).HasField("partial_success")
    assert is_plain == (not has_changed and "links" not in changes)


def test_an_id_that_is_sent_twice_is_not_plain():
    span = Span(**GOOD).SerializeToString() + Span(trace_id=b"short").SerializeToString()
    assert not has_plain_ids(columns_of(framed(span)))


@seeded
@given(marks=st.lists(MARKS, min_size=1, max_size=6), with_state=st.booleans())
def test_exactly_the_spans_with_more_to_say_are_unusual(marks, with_state):
    spans = [Span(**GOOD, **each) for each in marks]
    (group,) = columns_of(request_of(*spans).SerializeToString())
    (scope,) = group.scopes
    assert scope.unusual(with_state=with_state) == {
        index
        for index, span in enumerate(spans)
        if span.events or span.status.code == 2 or (with_state and span.trace_state)
    }


def test_the_column_view_refuses_exactly_what_otlp_refuses():
    pairs = [KeyValue(key="k", value=AnyValue(array_value=ArrayValue(values=[{"int_value": 1}])))]
    pairs.append(KeyValue(key="é", value=AnyValue(string_value="é")))
    parts = {"attributes": pairs, "start_time_unix_nano": 1, "status": {"message": "no"}}
    span = Span(**GOOD, **parts, events=[{"attributes": pairs}], links=[{"attributes": pairs}])
    request = request_of(span, span)
    request.resource_spans[0].resource.attributes.extend(pairs)
    request.resource_spans[0].scope_spans[0].scope.name = "scope"
    data, refusals = request.SerializeToString(), 0
    for place in range(len(data)):
        for byte in (0, 0x0A, 0x3A, 0x7F, 0xFF, data[place] ^ 1, data[place] ^ 3):
            damaged = data[:place] + bytes([byte]) + data[place + 1 :]
            try:
                ExportTraceServiceRequest.FromString(damaged)
            except DecodeError:
                refusals += 1
                with pytest.raises(DecodeError):
                    columns_of(damaged)
            else:
                columns_of(damaged)
    assert refusals > len(data)


def test_a_time_of_another_wire_type_is_skipped_as_otlp_skips_it():
    (group,) = columns_of(framed(Span(**GOOD).SerializeToString() + b"\x3a\x03abc"))
    assert [scope.names for scope in group.scopes] == [["step"]]


@pytest.mark.parametrize(("resources", "scopes"), [(1, 2000), (2000, 1)])
def test_many_small_scopes_are_all_read_and_take_little_memory(resources, scopes):
    one = ResourceSpans(scope_spans=[ScopeSpans(spans=[Span(**GOOD)])] * scopes)
    data = ExportTraceServiceRequest(resource_spans=[one] * resources).SerializeToString()
    tracemalloc.start()
    try:
        view = columns_of(data)
        assert has_plain_ids(view)
        assert sum(len(scope.encoded) for group in view for scope in group.scopes) == 2000
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/columns.py")])
    finally:
        tracemalloc.stop()
    assert len(held.traces) < 2000
