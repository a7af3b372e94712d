"""Encodes spans and log records as OTLP, and wraps them into export requests."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from sys import getsizeof
from typing import Any

from tensortap.delivery.attributes import AttributeEncoder, Limits, shorten
from tensortap.delivery.wire import delimited, tag, utf8, varint
from tensortap.logs.record import LogRecord, Severity
from tensortap.profiler.span import Attributes, FullSpan, PlainSpan
from tensortap_proto import __version__
from tensortap_proto import attributes as names

_MAX_NAME = 1024
_MAX_MESSAGE = 65536
_CACHE_BYTES = 1 << 21

# Traces and logs nest alike: request.1 > resource group (1, 2) > scope group (1, 2) > record.
_FIRST, _SECOND = tag(1), tag(2)
_RECORD = _SECOND

# Fields of Span, Span.Event and Status. A tag followed by a length starts an id.
_TRACE_ID, _SPAN_ID, _PARENT_ID = 0x0A10, 0x1208, 0x2208
_TRACE_STATE, _NAME, _SPAN_EVENT, _STATUS = tag(3), tag(5), tag(11), tag(15)
_START, _END, _EVENT_TIME = 0x39, 0x41, 0x09
_INTERNAL_KIND, _ERROR_CODE = b"\x30\x01", b"\x18\x02"
_root_ids = struct.Struct(">H16sHQ")
_child_ids = struct.Struct(">H16sHQHQ")
_times = struct.Struct("<BQBQ")
_time = struct.Struct("<BQ")

# Fields of LogRecord.
_LOG_TIME, _OBSERVED_TIME, _BODY = 0x09, 0x59, tag(5)
_LOG_TRACE_ID, _LOG_SPAN_ID = 0x4A10, 0x5208
_LOG_FLAGS = (b"", b"\x45\x01\x00\x00\x00")  # by whether the trace is sampled
_SEVERITY = {
    severity: b"\x10" + varint(severity) + delimited(tag(3), severity.name.encode())
    for severity in Severity
}


class Envelope:
    """Wraps encoded records, of either signal, into an export request."""

    def __init__(self, resource: Attributes) -> None:
        attributes = AttributeEncoder(1, Limits(count=1024, length=4096)).encode(resource)
        self._resource = delimited(_FIRST, attributes)
        scope = delimited(_FIRST, b"tensortap") + delimited(_SECOND, __version__.encode())
        self._scope = delimited(_FIRST, scope)

    def wrap(self, records: Sequence[bytes], size: int) -> bytes:
        """`size` is the records' total length."""
        inner = self._resource + _SECOND + varint(len(self._scope) + size) + self._scope
        return b"".join([_FIRST, varint(len(inner) + size), inner, *records])


class SpanEncoder:
    def __init__(self, limits: Limits, event_limits: Limits, breathe: Callable[[], None]) -> None:
        self._attributes = AttributeEncoder(9, limits)
        self._event_attributes = AttributeEncoder(3, event_limits)
        self._breathe = breathe
        self._cached_head = lru_cache(maxsize=None, typed=True)(self._head)
        self._cached_bytes = 0

    def encode(self, spans: Sequence[PlainSpan | FullSpan]) -> list[bytes]:
        head, times = self._cached_head, _times.pack
        root_ids, child_ids = _root_ids.pack, _child_ids.pack
        encoded = []
        for span in spans:
            if type(span) is not tuple:
                encoded.append(self._full(span))  # type: ignore[arg-type]
                continue
            category, name, attributes, trace, span_id, parent_id, start, end = span
            as_root, as_child = head(category, name, **attributes)
            trace_id = trace[0].to_bytes(16)
            if parent_id:
                ids = child_ids(_TRACE_ID, trace_id, _SPAN_ID, span_id, _PARENT_ID, parent_id)
                encoded.append(as_child + (ids + times(_START, start, _END, end)))
            else:
                ids = root_ids(_TRACE_ID, trace_id, _SPAN_ID, span_id)
                encoded.append(as_root + (ids + times(_START, start, _END, end)))
        return encoded

    def _head(self, category: str, name: str, /, **attributes: Any) -> tuple[bytes, bytes]:
        """Return all that precedes the ids and times of a root span, and of a child span."""
        fields = _name_and_kind(name[:_MAX_NAME]) + self._attributes.encode(
            {names.CATEGORY: category, **attributes}
        )
        # The cache is bounded by bytes, since its keys hold whole values, such as prompts.
        self._cached_bytes += 2 * len(fields) + sum(map(getsizeof, attributes.values())) + 400
        if self._cached_bytes > _CACHE_BYTES:
            self._cached_head.cache_clear()
            self._cached_bytes = 0
        size = len(fields) + _times.size
        return (
            _RECORD + varint(size + _root_ids.size) + fields,
            _RECORD + varint(size + _child_ids.size) + fields,
        )

    def _full(self, span: FullSpan) -> bytes:
        record = span.record
        parts = [
            _root_ids.pack(_TRACE_ID, span.trace_id.to_bytes(16), _SPAN_ID, span.span_id),
            _name_and_kind(record.name[:_MAX_NAME]),
            _times.pack(_START, record.start_ns, _END, record.end_ns),
            self._attributes.encode(record.attributes),
        ]
        if span.parent_id:
            parts.append(delimited(tag(4), span.parent_id.to_bytes(8)))
        if span.trace_state:
            parts.append(delimited(_TRACE_STATE, utf8(span.trace_state)))
        for event in record.events:
            fields = (
                _time.pack(_EVENT_TIME, event.time_ns)
                + delimited(_SECOND, utf8(event.name[:_MAX_NAME]))
                + self._event_attributes.encode(event.attributes)
            )
            parts.append(delimited(_SPAN_EVENT, fields))
            self._breathe()
        if record.error is not None:
            message = delimited(_SECOND, utf8(record.error[:_MAX_MESSAGE]))
            parts.append(delimited(_STATUS, message + _ERROR_CODE))
        return delimited(_RECORD, b"".join(parts))


class LogEncoder:
    def __init__(self, limits: Limits) -> None:
        self._attributes = AttributeEncoder(6, limits)
        self._observed_ns = 0

    def encode(self, records: Sequence[LogRecord]) -> list[bytes]:
        return [self._record(record) for record in records]

    def _record(self, record: LogRecord) -> bytes:
        time_ns, severity, message, attributes, parent = record
        # The collector takes identical batches for retries, so no two records may be identical,
        # however coarse the clock.
        self._observed_ns = max(time_ns, self._observed_ns + 1)
        fields = (
            _times.pack(_LOG_TIME, time_ns, _OBSERVED_TIME, self._observed_ns)
            + _SEVERITY[severity]
            + delimited(_BODY, delimited(_FIRST, utf8(shorten(message, _MAX_MESSAGE))))
            + self._attributes.encode(attributes)
        )
        if parent is not None:
            trace_id = parent.trace_id.to_bytes(16)
            fields += _root_ids.pack(_LOG_TRACE_ID, trace_id, _LOG_SPAN_ID, parent.span_id)
            fields += _LOG_FLAGS[parent.sampled]
        return delimited(_RECORD, fields)


@lru_cache(maxsize=1024)
def _name_and_kind(name: str) -> bytes:
    return delimited(_NAME, utf8(name)) + _INTERNAL_KIND
