import json
import math

import pytest

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.json import from_json, to_json
from tests.support.otlp_client import spans_of, spans_request

TRACES = Signal.TRACES.request_type


def document(**span):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode()


def test_ids_are_hex_enums_are_numbers_and_everything_comes_back():
    request = spans_request("näme")
    (span,) = spans_of(request)
    span.kind, span.parent_span_id = 2, b"\xab" * 8
    span.links.add(trace_id=b"\x01" * 16, span_id=b"\x02" * 8)
    span.attributes.add(key="traceId").value.bytes_value = b"raw"
    span.attributes.add(key="max").value.double_value = math.inf

    written = to_json(request)
    (shown,) = written["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert (shown["traceId"], shown["parentSpanId"]) == (span.trace_id.hex(), "ab" * 8)
    assert shown["links"] == [{"traceId": "01" * 16, "spanId": "02" * 8}]
    assert (shown["kind"], shown["endTimeUnixNano"]) == (2, str(span.end_time_unix_nano))
    assert shown["attributes"][0]["value"] == {"bytesValue": "cmF3"}
    assert from_json(json.dumps(written, allow_nan=False).encode(), TRACES) == request


def test_readers_take_upper_case_ids_bare_integers_unknown_keys_and_a_bom():
    data = document(spanId="AB" * 8, endTimeUnixNano=1798198166123456789, later={"spanId": "?"})
    (span,) = spans_of(from_json(b"\xef\xbb\xbf" + data, TRACES))
    assert (span.span_id, span.end_time_unix_nano) == (b"\xab" * 8, 1798198166123456789)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"{", "Expecting"),
        (b"\xff\xfe\xfd", "decode"),
        (b"[]", "not a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (document(traceId="W47/95gDgQPSabYzgT/GDA=="), "not hexadecimal"),
        (document(spanId=7), "spanId|spans"),
        (document(name=["x"]), "name"),
        (document(endTimeUnixNano=1e400), "endTimeUnixNano"),
        (document(kind=1e400), "kind|infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_otlp_json_raises_value_error_with_the_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        from_json(data, TRACES)
