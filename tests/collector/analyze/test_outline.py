from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from tensortap_collector.analyze import outline
from tensortap_collector.batch import Signal
from tensortap_collector.receive.ids import remove_invalid_ids

GOOD = {"trace_id": b"\n" * 16, "span_id": b"\x12" * 8, "name": "step"}
IDS = st.sampled_from([0, 7, 8, 9, 16, 18]).flatmap(
    lambda size: st.just(bytes(size)) | st.binary(min_size=size, max_size=size)
)
CHANGES = st.dictionaries(
    st.sampled_from(["trace_id", "span_id", "parent_span_id"]), IDS, max_size=2
) | st.just({"links": [Span.Link()]})


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(changes=CHANGES, place=st.integers(0, 7))
def test_ids_are_plain_exactly_when_a_full_check_has_nothing_to_do(changes, place):
    spans = [Span(**(GOOD | changes if number == place else GOOD)) for number in range(8)]
    scopes = [ScopeSpans(spans=spans[start : start + 2]) for start in range(0, 8, 2)]
    request = ExportTraceServiceRequest(
        resource_spans=[ResourceSpans(scope_spans=each) for each in (scopes[:2], scopes[2:])]
    )
    is_plain = outline.has_plain_ids(request.SerializeToString())
    has_changed = remove_invalid_ids(Signal.TRACES, request).HasField("partial_success")
    assert is_plain == (not has_changed and "links" not in changes)


def test_an_id_that_is_sent_twice_counts_as_its_last_value():
    span = Span(**GOOD).SerializeToString() + Span(trace_id=b"short").SerializeToString()
    for tag in (b"\x12", b"\x12", b"\x0a"):  # within a scope, a resource and a request
        span = tag + bytes([len(span)]) + span
    assert not outline.has_plain_ids(span)
