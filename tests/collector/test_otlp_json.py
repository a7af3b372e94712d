import json
import math

import pytest

from tensortap_collector.analyze.values import plain
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.json import from_json, to_json
from tensortap_collector.receive import validate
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
        (b"\xff\xfe\xfd", "Expecting"),
        (b"[]", "not a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (document(traceId="W47/95gDgQPSabYzgT/GDA=="), "not hexadecimal"),
        (document(spanId=7), "spanId|spans"),
        (document(name=["x"]), "name"),
        (document(endTimeUnixNano="noon"), "endTimeUnixNano"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_otlp_json_raises_value_error_with_the_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        from_json(data, TRACES)


@pytest.mark.parametrize(
    ("value", "read"),
    [
        ({"stringValue": "ok \ud83e"}, "ok \ufffd"),
        ({"stringValue": "\udd16 🤖"}, "\ufffd 🤖"),
        ({"intValue": 2**63}, "9223372036854775808"),
        ({"intValue": "-99999999999999999999"}, "-99999999999999999999"),
        ({"intValue": 1e21}, "1e+21"),
        ({"intValue": 1.5}, "1.5"),
        ({"doubleValue": math.nan}, "NaN"),
        ({"bytesValue": {"0": 7}}, '{"0": 7}'),
        ({"arrayValue": {"values": [{"intValue": 2**64}, {"intValue": 1}]}}, [str(2**64), 1]),
        ({"arrayValue": {"values": [None, {"intValue": 1}]}}, [None, 1]),
        ({"kvlistValue": {"values": [{"key": "\ud83e", "value": {"intValue": 1}}]}}, {"\ufffd": 1}),
    ],
    ids=ascii,
)
def test_a_value_that_protobuf_cannot_hold_costs_no_other(value, read):
    attributes = [{"key": "odd", "value": value}, {"key": "sound", "value": {"intValue": "7"}}]
    (span,) = spans_of(from_json(document(spanId="ab" * 8, attributes=attributes), TRACES))
    assert [plain(pair.value) for pair in span.attributes] == [read, 7]
    assert span.span_id == b"\xab" * 8


def test_so_it_is_with_a_name_a_key_a_time_and_a_byte_that_is_no_character():
    odd = {"\ud83e": 1, "kind": 1e400, "startTimeUnixNano": "-1", "endTimeUnixNano": 5}
    data = document(name="a\ud83e", status={"message": "X"}, **odd).replace(b"X", b"\xf0\x9f")
    (span,) = spans_of(from_json(data, TRACES))
    assert (span.name, span.status.message) == ("a\ufffd", "\ufffd")
    assert (span.start_time_unix_nano, span.end_time_unix_nano) == (0, 5)


@pytest.mark.anyio
async def test_protobuf_with_text_cut_inside_a_character_loses_only_that():
    request = spans_request("näme XX")
    data = request.SerializeToString().replace(b"XX", b"\xf0\x9f")
    spans_of(request)[0].name = "näme \ufffd"
    assert await validate.decode(data, TRACES, "traces") == request
