"""Encodes spans and log records as OTLP, redacted and within limits."""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import isfinite
from typing import Any, cast

from tensortap._base import redaction
from tensortap._base.guard import count
from tensortap._base.records import (
    Attributes,
    FullSpan,
    LogRecord,
    PlainSpan,
    QueuedSpan,
    Severity,
    Shape,
)
from tensortap._base.redaction import may_need_redaction, redact
from tensortap._base.values import clean_value
from tensortap_proto import __version__
from tensortap_proto import attributes as names
from tensortap_proto.redaction import (
    MARK,
    SHORTEST_TOKEN,
    is_secret,
    may_name_secret,
    secret_arguments,
)
from tensortap_proto.wire import delimited, tag, utf8, varint

_KEY, _VALUE = tag(1), tag(2)
_STRING, _ARRAY, _BYTES, _ITEM = tag(1), tag(5), tag(7), tag(1)
_pack_double = struct.Struct("<d").pack

# Counting and grouping errors depends on these, so the count limit spares them.
_PROTECTED = ("tensortap.", "exception.", "error.", "code.")
_STANDARD = (*_PROTECTED, "service.", "host.", "process.", "hw.", "k8s.", "thread.")
# The agent's own words and identifiers. A pattern for UUIDs must not make all workers one.
_NEVER_REDACTED = frozenset(
    {names.SERVICE_INSTANCE_ID, names.GPU_ID, names.ISSUE_KIND, names.ANOMALY_KIND}
)
_PACKED = (
    names.REQUESTS_ROWS,
    names.REQUESTS_STALLS,
    names.LAST_STEPS,
)  # numbers, and text that has been redacted
_MAX_KEY = 1024
_LONGEST_CACHED = 256
_MAX_ARRAY_BYTES = 1 << 20
_OVERLAP = 4096  # Redaction looks this far past a cut, for a secret that the cut would split.


@dataclass(frozen=True, slots=True)
class Limits:
    count: int
    length: int  # of a text value, in characters


class AttributeEncoder:
    """Encodes attributes as the repeated KeyValue field with number `field`."""

    def __init__(self, field: int, limits: Limits) -> None:
        self._tag = tag(field)
        self._limits = limits
        self._whole_number = lru_cache(maxsize=4096, typed=True)(self._pair)  # True == 1
        self._before_text = lru_cache(maxsize=4096)(self._text_prefix)
        self._before_float = lru_cache(maxsize=1024)(self._float_prefix)
        self._is_harmless = lru_cache(maxsize=1024)(lambda text: redact(text) == text)
        # A word shorter than this needs no redaction.
        self._short = 0 if redaction.patterns else SHORTEST_TOKEN

    def encode(self, attributes: Attributes) -> bytes:
        if len(attributes) > self._limits.count:
            attributes = self._within_count(attributes)
        longest, short = min(self._limits.length, _LONGEST_CACHED), self._short
        parts: list[bytes] = []
        value: Any
        for key, value in attributes.items():
            kind = type(value)
            if (
                kind is str
                and (length := len(value)) <= longest
                and value.isascii()
                and ((length < short and value.isalnum()) or self._is_harmless(value))
                and (prefix := self._before_text(key, length))
            ):
                parts += prefix, value.encode()
            elif kind is int or kind is bool:
                parts.append(self._whole_number(key, value))
            elif kind is float and isfinite(value) and (prefix := self._before_float(key)):
                parts += prefix, _pack_double(value)
            elif kind is bytes and key in _PACKED:
                parts.append(self._join(key, delimited(_BYTES, value)))
            else:
                parts.append(self._pair(key, clean_value(value)))
        return b"".join(parts)

    def _text_prefix(self, key: str, length: int) -> bytes:
        """Empty for a key that may name a secret."""
        if may_name_secret(key):
            return b""
        pair = self._join(key, delimited(_STRING, bytes(length)))
        return pair[: len(pair) - length]

    def _float_prefix(self, key: str) -> bytes:
        return b"" if may_name_secret(key) else self._pair(key, 0.0)[:-8]

    def _pair(self, key: str, value: Any) -> bytes:
        if key in _NEVER_REDACTED and type(value) is str:
            return self._join(key, delimited(_STRING, utf8(value[: self._limits.length])))
        if not key.startswith(_PROTECTED) and is_secret(key, value):
            value = MARK
        return self._join(key, self._any_value(value))

    def _join(self, key: str, any_value: bytes) -> bytes:
        key = key[:_MAX_KEY] if key.startswith(_STANDARD) else safe_text(key, _MAX_KEY)
        return delimited(self._tag, delimited(_KEY, utf8(key)) + delimited(_VALUE, any_value))

    def _any_value(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str:
            return delimited(_STRING, utf8(safe_text(value, self._limits.length)))
        if kind is float:
            if isfinite(value):
                return b"\x21" + _pack_double(value)
            # As a number, it would fail Jaeger's answer to every search that finds its trace.
            return delimited(_STRING, json.dumps(value).encode())
        if kind is bool:
            return b"\x10\x01" if value else b"\x10\x00"
        if kind is int:
            if -(1 << 63) <= value < 1 << 63:
                return b"\x18" + varint(value & (1 << 64) - 1)
            bits = value.bit_length()  # Python refuses to print very long integers.
            return self._any_value(str(value) if bits <= 1024 else f"<integer of {bits} bits>")
        items, secret = bytearray(), secret_arguments(value)
        for place, item in enumerate(value):
            if len(items) > _MAX_ARRAY_BYTES:
                count("attributes.truncated")
                break
            items += delimited(_ITEM, self._any_value(MARK if place in secret else item))
        return delimited(_ARRAY, bytes(items))

    def _within_count(self, attributes: Attributes) -> Attributes:
        surplus = [key for key in attributes if not key.startswith(_PROTECTED)]
        dropped = set(surplus[self._limits.count :])
        if dropped:
            count("attributes.over_limit", len(dropped))
        return {key: value for key, value in attributes.items() if key not in dropped}


def safe_text(text: str, length: int) -> str:
    """Return `text` redacted, and cut to `length` characters."""
    if len(text) <= length:
        return redact(text)[:length]
    count("attributes.truncated")
    if len(text) <= length + _OVERLAP:
        return redact(text)[:length]
    # Redaction shortens the text, which must not bring this new end into view.
    seen = redact(text[: length + _OVERLAP])
    return seen[: min(length, max(len(seen) - _OVERLAP, seen.rfind(MARK) + len(MARK)))]


_MAX_NAME = 1024
_MAX_MESSAGE = 65536
_LONGEST_COPIED_HEAD = 512  # Each queued span has a copy, which the buffer does not weigh.

# Traces and logs nest alike: request.1 > resource group (1, 2) > scope group (1, 2) > record.
_FIRST, _SECOND = tag(1), tag(2)
_RECORD = _SECOND

# Fields of Span, Span.Event and Status. An id's constant is its tag and length, little-endian.
_TRACE_ID, SPAN_ID, PARENT_ID = b"\x0a\x10", 0x0812, 0x0822
_TRACE_STATE, _PARENT, _NAME, _SPAN_EVENT, _STATUS = tag(3), tag(4), tag(5), tag(11), tag(15)
START, END, _EVENT_TIME = 0x39, 0x41, 0x09
_INTERNAL_KIND, _ERROR_CODE = b"\x30\x01", b"\x18\x02"
_root_tail = struct.Struct("<16sH8sBQBQ")
_child_tail = struct.Struct("<16sH8sH8sBQBQ")
root_tail, child_tail = _root_tail.pack, _child_tail.pack
_times = struct.Struct("<BQBQ")
_time = struct.Struct("<BQ")

# Fields of LogRecord.
_LOG_TIME, _OBSERVED_TIME, _BODY = 0x09, 0x59, tag(5)
_LOG_TRACE_ID, _LOG_SPAN_ID = tag(9), tag(10)
_LOG_FLAGS = (b"", b"\x45\x01\x00\x00\x00")  # by whether the trace is sampled
_SEVERITY = {
    severity: b"\x10" + varint(severity) + delimited(tag(3), severity.name.encode())
    for severity in Severity
}


class Envelope:
    """Wraps encoded records, of either signal, into an export request.

    `resource` may be an encoded Resource already.
    """

    def __init__(self, resource: Attributes | bytes) -> None:
        scope = delimited(_FIRST, b"tensortap") + delimited(_SECOND, __version__.encode())
        self._scope = delimited(_FIRST, scope)
        self.set_resource(resource)

    def set_resource(self, resource: Attributes | bytes) -> None:
        if not isinstance(resource, bytes):
            resource = AttributeEncoder(1, Limits(count=1024, length=4096)).encode(resource)
        self.resource = resource
        self._resource = delimited(_FIRST, resource)

    def wrap(self, records: Sequence[bytes], size: int) -> bytes:
        """`size` is the records' total length."""
        inner = self._resource + _SECOND + varint(len(self._scope) + size) + self._scope
        return b"".join([_FIRST, varint(len(inner) + size), inner, *records])


class SpanEncoder:
    """An event whose shape has heads under `key` encodes itself: a head, and then a tail."""

    def __init__(self, limits: Limits, event_limits: Limits, yield_gil: Callable[[], None]) -> None:
        self._attributes = AttributeEncoder(9, limits)
        self._event_attributes = AttributeEncoder(3, event_limits)
        self._yield_gil = yield_gil
        self._known_name = lru_cache(maxsize=1024)(_name)
        self.key = object()  # Not self: shapes outlive the agent, and must not keep it alive.
        self._key_of_long = object()

    def encode(self, spans: Sequence[QueuedSpan]) -> list[bytes]:
        if len(spans) == 1 and not isinstance(only := spans[0], bytes):
            return [self._span(only)]
        try:
            return [b"".join(cast("Sequence[bytes]", spans))]
        except TypeError:  # Not all have encoded themselves.
            return [span if isinstance(span, bytes) else self._span(span) for span in spans]

    def _span(self, span: PlainSpan | FullSpan) -> bytes:
        if not isinstance(span, tuple):
            return self._full(span)
        shape, trace_id, span_id, parent_id, start, end = span
        encoded_by, root_head, child_head = shape.heads
        if encoded_by is not self.key and encoded_by is not self._key_of_long:
            _, root_head, child_head = shape.heads = self._heads(shape)
        if parent_id:
            return child_head + child_tail(
                trace_id, SPAN_ID, span_id, PARENT_ID, parent_id, START, start, END, end
            )
        return root_head + root_tail(trace_id, SPAN_ID, span_id, START, start, END, end)

    def _heads(self, shape: Shape) -> tuple[object, bytes, bytes]:
        attributes = self._attributes.encode({names.CATEGORY: shape.category, **shape.attributes})
        fields = self._name_and_kind(shape.name) + attributes + _TRACE_ID
        return (
            self.key if len(fields) <= _LONGEST_COPIED_HEAD else self._key_of_long,
            _record_start(len(fields) + _root_tail.size) + fields,
            _record_start(len(fields) + _child_tail.size) + fields,
        )

    def _full(self, span: FullSpan) -> bytes:
        record = span.record
        start, end = record.start_ns, record.end_ns
        parts = [
            _TRACE_ID,
            root_tail(span.trace_id, SPAN_ID, span.span_id, START, start, END, end),
            self._name_and_kind(record.name),
            self._attributes.encode(record.attributes),
        ]
        if span.parent_id:
            parts.append(delimited(_PARENT, span.parent_id))
        if span.trace_state:
            parts.append(delimited(_TRACE_STATE, utf8(span.trace_state)))
        for event in record.events:
            fields = (
                _time.pack(_EVENT_TIME, event.time_ns)
                + delimited(_SECOND, self._name(event.name))
                + self._event_attributes.encode(event.attributes)
            )
            parts.append(delimited(_SPAN_EVENT, fields))
            self._yield_gil()
        if record.error is not None:
            message = delimited(_SECOND, utf8(safe_text(record.error, _MAX_MESSAGE)))
            parts.append(delimited(_STATUS, message + _ERROR_CODE))
        return delimited(_RECORD, b"".join(parts))

    def _name(self, name: str) -> bytes:
        return self._known_name(name) if len(name) <= _MAX_NAME else _name(name)

    def _name_and_kind(self, name: str) -> bytes:
        return delimited(_NAME, self._name(name)) + _INTERNAL_KIND


class LogEncoder:
    def __init__(self, limits: Limits) -> None:
        self._attributes = AttributeEncoder(6, limits)
        self._observed_ns = 0

    def encode(self, records: Sequence[LogRecord | bytes]) -> list[bytes]:
        if len(records) == 1 and not isinstance(only := records[0], bytes):
            return [self._record(only, False)]
        # One look at all the messages costs far less than a look at each.
        messages = [record.message for record in records if not isinstance(record, bytes)]
        plain = sum(map(len, messages)) <= _MAX_MESSAGE and not may_need_redaction(
            " ".join(messages)
        )
        return [each if isinstance(each, bytes) else self._record(each, plain) for each in records]

    def _record(self, record: LogRecord, plain: bool) -> bytes:
        time_ns, severity, message, attributes, parent = record
        if not plain:
            message = safe_text(message, _MAX_MESSAGE)
        # The collector takes identical batches for retries, so no two records may be identical,
        # however coarse the clock.
        latest = self._observed_ns
        observed_ns = self._observed_ns = time_ns if time_ns > latest else latest + 1
        body = utf8(message)
        fields = b"".join(
            (
                _times.pack(_LOG_TIME, time_ns, _OBSERVED_TIME, observed_ns),
                _before_body(severity, len(body)),
                body,
                self._attributes.encode(attributes),
            )
        )
        if parent is not None:
            fields += delimited(_LOG_TRACE_ID, parent.trace_id.to_bytes(16))
            fields += delimited(_LOG_SPAN_ID, parent.span_id.to_bytes(8))
            fields += _LOG_FLAGS[parent.sampled]
        return _record_start(len(fields)) + fields


@lru_cache(maxsize=1024)
def _before_body(severity: Severity, size: int) -> bytes:
    text_start = _FIRST + varint(size)
    return _SEVERITY[severity] + _BODY + varint(len(text_start) + size) + text_start


@lru_cache(maxsize=1024)
def _record_start(size: int) -> bytes:
    return _RECORD + varint(size)


def _name(name: str) -> bytes:
    return utf8(safe_text(name, _MAX_NAME))
