"""Encodes spans and log records as OTLP, redacted and within limits.

Records with the same attribute names are encoded together, by column. Each attribute then takes one
look for secrets and a few loops that run in C, where each value would take several Python calls.
"""

import json
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from math import isfinite
from operator import add
from typing import Any, cast

from tensortap._base import redaction
from tensortap._base.guard import count
from tensortap._base.records import (
    NO_HEADS,
    Attributes,
    FullSpan,
    Heads,
    LogRecord,
    PlainSpan,
    QueuedSpan,
    Severity,
    Shape,
)
from tensortap._base.redaction import are_harmless, redact
from tensortap._base.values import clean_value
from tensortap_proto import __version__
from tensortap_proto import attributes as names
from tensortap_proto.redaction import (
    LISTS_OF_IDS,
    MARK,
    SHORTEST_TOKEN,
    is_secret,
    may_name_secret,
    secret_arguments,
)
from tensortap_proto.wire import delimited, tag, utf8, varint

_KEY, _VALUE = tag(1), tag(2)
_STRING, _ARRAY, _BYTES, _ITEM = tag(1), tag(5), tag(7), tag(1)
_INTEGER, _DOUBLE = b"\x18", b"\x21"
_known_varint = lru_cache(maxsize=4096)(varint)
_pack_double = struct.Struct("<d").pack

# Counting and grouping errors depends on these, so the count limit spares them.
_PROTECTED = ("tensortap.", "exception.", "error.", "code.")
_STANDARD = (*_PROTECTED, "service.", "host.", "process.", "hw.", "k8s.", "thread.")
# The agent's own words and identifiers. A pattern for UUIDs must not make all workers one.
_NEVER_REDACTED = frozenset(
    {names.SERVICE_INSTANCE_ID, names.GPU_ID, names.ISSUE_KIND, names.ANOMALY_KIND}
)
# These are sent as bytes: numbers, and text that has been redacted.
_PACKED = (names.REQUESTS_ROWS, names.REQUESTS_STALLS, names.LAST_STEPS)
_MAX_KEY = 1024
_FEWEST_IN_COLUMN = 4
_LONGEST_CACHED = 256
_MAX_ARRAY_BYTES = 1 << 20
_OVERLAP = 4096  # Redaction looks this far past a cut, for a secret that the cut would split.


@dataclass(frozen=True, slots=True)
class Limits:
    """The most that a record's attributes may be."""

    count: int
    length: int  # of a text value, in characters


class AttributeEncoder:
    """Encodes attributes as the repeated KeyValue field with number `field`."""

    def __init__(self, field: int, limits: Limits) -> None:
        self._tag = tag(field)
        self._limits = limits
        # Each of these remembers the latest results of a function below.
        self._whole_number = lru_cache(maxsize=4096, typed=True)(self._pair)  # True == 1
        self._one_text = lru_cache(maxsize=256)(self._pair)  # such as a list of finish reasons
        self._key = lru_cache(maxsize=1024)(_key)
        self._known_prefix = lru_cache(maxsize=4096)(self._prefix)
        self._longest = min(limits.length, _LONGEST_CACHED)
        self._is_harmless = lru_cache(maxsize=1024)(lambda text: redact(text) == text)
        # A word shorter than this needs no redaction.
        self._short = 0 if redaction.patterns else SHORTEST_TOKEN

    def encode(self, attributes: Attributes) -> bytes:
        if len(attributes) > self._limits.count:
            attributes = self._within_count(attributes)
        longest, short = self._longest, self._short
        parts: list[bytes] = []
        value: Any
        for key, value in attributes.items():
            kind = type(value)
            if (
                kind is str
                and (length := len(value)) <= longest
                and value.isascii()
                and ((length < short and value.isalnum()) or self._is_harmless(value))
                and (prefix := self._known_prefix(key, _STRING, length))
            ):
                parts += prefix, value.encode()
            elif kind is int or kind is bool:
                parts.append(self._whole_number(key, value))
            elif (
                kind is float
                and isfinite(value)
                and (prefix := self._known_prefix(key, _DOUBLE, 8))
            ):
                parts += prefix, _pack_double(value)
            elif (
                kind is tuple
                and len(value) == 1
                and type(value[0]) is str
                and len(value[0]) <= longest
            ):
                parts.append(self._one_text(key, value))
            elif kind is bytes and key in _PACKED:
                parts.append(self._join(key, delimited(_BYTES, value)))
            else:
                parts.append(self._pair(key, clean_value(value)))
        return b"".join(parts)

    def encode_many(self, many: Sequence[Attributes]) -> list[bytes]:
        """Return what `encode` would for each."""
        if len(many) < _FEWEST_IN_COLUMN:
            return list(map(self.encode, many))
        layouts = list(map(tuple, many))
        if layouts.count(layouts[0]) == len(many):
            return list(self._by_column(layouts[0], many))
        groups: dict[tuple[str, ...], list[Attributes]] = {layout: [] for layout in layouts}
        for layout, attributes in zip(layouts, many, strict=True):
            groups[layout].append(attributes)
        encoded = {layout: iter(self._by_column(layout, group)) for layout, group in groups.items()}
        return [next(encoded[layout]) for layout in layouts]

    def _by_column(self, keys: tuple[str, ...], many: Sequence[Attributes]) -> Iterable[bytes]:
        """Encode records that all have these `keys`, in this order."""
        if len(many) < _FEWEST_IN_COLUMN or not 0 < len(keys) <= self._limits.count:
            return map(self.encode, many)
        columns: list[Iterable[bytes]] = []
        for key in keys:
            columns += self._columns(key, [attributes[key] for attributes in many])
        return map(b"".join, zip(*columns, strict=True))

    def _columns(self, key: str, values: list[Any]) -> list[Iterable[bytes]]:
        """Encode one attribute of many records. Each column has one piece for each record."""
        first, size = values[0], len(values)
        kind = type(first) if list(map(type, values)).count(type(first)) == size else None
        contents: list[bytes] | None = None
        if kind is bool:
            return [map(self._whole_number, repeat(key), values)]
        is_short = kind is int or (kind is str and len(first) <= self._longest)
        if is_short and first == values[-1] and values.count(first) == size:
            return [repeat(self.encode({key: first}), size)]
        if kind is str:
            field, contents = _STRING, self._plain_texts(values)
        elif kind is int and min(values) >= 0 and max(values) < 1 << 63:
            field, contents = _INTEGER, list(map(_known_varint, values))
        elif kind is float and isfinite(sum(values)):
            field, contents = _DOUBLE, list(map(_pack_double, values))
        if contents is not None:
            lengths = list(map(len, contents))
            prefixes = {length: self._known_prefix(key, field, length) for length in set(lengths)}
            if all(prefixes.values()):
                return [map(prefixes.__getitem__, lengths), contents]
        return [[self.encode({key: value}) for value in values]]

    def _plain_texts(self, texts: Sequence[str]) -> list[bytes] | None:
        """Encode texts, unless one may need to be cut or redacted."""
        if max(map(len, texts)) <= self._longest and are_harmless(texts):
            try:
                return list(map(str.encode, texts))
            except UnicodeEncodeError:
                return None
        return None

    def _prefix(self, key: str, field: bytes, length: int) -> bytes:
        """All that precedes a value of `length` bytes. Empty if the key may make it a secret."""
        if is_secret(key, 0) or (field == _STRING and may_name_secret(key)):
            return b""
        value = delimited(field, bytes(length)) if field == _STRING else field + bytes(length)
        pair = self._join(key, value)
        return pair[: len(pair) - length]

    def _pair(self, key: str, value: Any) -> bytes:
        """Encode any attribute. Every faster way must give the same bytes as this one."""
        if key in _NEVER_REDACTED and type(value) is str:
            return self._join(key, delimited(_STRING, utf8(value[: self._limits.length])))
        if not key.startswith(_PROTECTED) and is_secret(key, value):
            value = MARK
        return self._join(key, self._any_value(value, are_ids=key in LISTS_OF_IDS))

    def _join(self, key: str, any_value: bytes) -> bytes:
        encoded = self._key(key) if len(key) <= _LONGEST_CACHED else _key(key)
        return delimited(self._tag, encoded + delimited(_VALUE, any_value))

    def _any_value(self, value: Any, *, are_ids: bool = False) -> bytes:
        kind = type(value)
        if kind is str:
            return delimited(_STRING, utf8(safe_text(value, self._limits.length)))
        if kind is float:
            if isfinite(value):
                return _DOUBLE + _pack_double(value)
            # As a number, it would fail Jaeger's answer to every search that finds its trace.
            return delimited(_STRING, json.dumps(value).encode())
        if kind is bool:
            return b"\x10\x01" if value else b"\x10\x00"
        if kind is int:
            if -(1 << 63) <= value < 1 << 63:
                return _INTEGER + varint(value & (1 << 64) - 1)
            bits = value.bit_length()  # Python refuses to print very long integers.
            return self._any_value(str(value) if bits <= 1024 else f"<integer of {bits} bits>")
        secret = () if are_ids else secret_arguments(value)
        if not secret and (words := self._plain_words(value)) is not None:
            return delimited(_ARRAY, words)
        items = bytearray()
        for place, item in enumerate(value):
            if len(items) > _MAX_ARRAY_BYTES:
                count("attributes.truncated")
                break
            items += delimited(_ITEM, self._any_value(MARK if place in secret else item))
        return delimited(_ARRAY, bytes(items))

    def _plain_words(self, items: Sequence[Any]) -> bytes | None:
        """Encode a long list of texts at once. None if it is not one, or needs a closer look."""
        if len(items) < _FEWEST_IN_COLUMN or set(map(type, items)) != {str}:
            return None
        contents = self._plain_texts(items)
        if contents is None:
            return None
        encoded = b"".join(map(add, map(_before_item, map(len, contents)), contents))
        return encoded if len(encoded) <= _MAX_ARRAY_BYTES else None

    def _within_count(self, attributes: Attributes) -> Attributes:
        surplus = [key for key in attributes if not key.startswith(_PROTECTED)]
        dropped = set(surplus[self._limits.count :])
        if dropped:
            count("attributes.over_limit", len(dropped))
        return {key: value for key, value in attributes.items() if key not in dropped}


@lru_cache(maxsize=1024)
def _before_item(length: int) -> bytes:
    """All that precedes a text of `length` bytes in a list."""
    text_start = _STRING + varint(length)
    return _ITEM + varint(len(text_start) + length) + text_start


def _key(key: str) -> bytes:
    safe = key[:_MAX_KEY] if key.startswith(_STANDARD) else safe_text(key, _MAX_KEY)
    return delimited(_KEY, utf8(safe))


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
_SEEN_ONCE: Heads = (object(), b"", b"")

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
_LOG_TRACE_ID, _LOG_SPAN_ID = tag(9) + varint(16), tag(10) + varint(8)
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
    """Encodes queued spans, and lets the events that repeat encode themselves from then on.

    A span is a head, with its name and attributes, and a tail, with its ids and times. The encoder
    leaves the heads on a shared shape that it sees again, marked with its `key`, so that later
    events add only a tail.
    """

    def __init__(self, limits: Limits, event_limits: Limits, yield_gil: Callable[[], None]) -> None:
        self._attributes = AttributeEncoder(9, limits)
        self._event_attributes = AttributeEncoder(3, event_limits)
        self._yield_gil = yield_gil
        self._known_name = lru_cache(maxsize=1024)(_name)
        self.key = object()  # Not self: shapes outlive the agent, and must not keep it alive.

    def encode(self, spans: Sequence[QueuedSpan]) -> list[bytes]:
        try:
            return [b"".join(cast("Sequence[bytes]", spans))]
        except TypeError:  # Not all have encoded themselves.
            pass
        plain = [span for span in spans if isinstance(span, tuple)]
        encoded = self._plain(plain) if plain else []
        if len(plain) == len(spans):
            return encoded
        take = iter(encoded).__next__
        return [
            span
            if isinstance(span, bytes)
            else take()
            if isinstance(span, tuple)
            else self._full(span)
            for span in spans
        ]

    def _plain(self, spans: Sequence[PlainSpan]) -> list[bytes]:
        attributes = self._attributes.encode_many([span[0].attributes for span in spans])
        encoded = []
        labels: dict[tuple[str, str | None], bytes] = {}
        for span, own in zip(spans, attributes, strict=True):
            shape, trace_id, span_id, parent_id, start, end = span
            named = (shape.name, None if names.CATEGORY in shape.attributes else shape.category)
            label = labels.get(named) or labels.setdefault(named, self._label(*named))
            if shape.heads is NO_HEADS:  # One with a unique value never comes again.
                shape.heads = _SEEN_ONCE
            elif shape.heads and shape.heads[0] is not self.key:
                self._give_heads(shape, label + own)
            if parent_id:
                tail = child_tail(
                    trace_id, SPAN_ID, span_id, PARENT_ID, parent_id, START, start, END, end
                )
            else:
                tail = root_tail(trace_id, SPAN_ID, span_id, START, start, END, end)
            fields = b"".join((label, own, _TRACE_ID, tail))
            encoded.append(_record_start(len(fields)) + fields)
        return encoded

    def _label(self, name: str, category: str | None) -> bytes:
        own = {} if category is None else {names.CATEGORY: category}
        return self._name_and_kind(name) + self._attributes.encode(own)

    def _give_heads(self, shape: Shape, fields: bytes) -> None:
        if len(fields) <= _LONGEST_COPIED_HEAD:
            fields += _TRACE_ID
            shape.heads = (
                self.key,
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
    """Encodes queued log records. Those that are bytes are encoded already."""

    def __init__(self, limits: Limits) -> None:
        self._attributes = AttributeEncoder(6, limits)
        self._observed_ns = 0

    def encode(self, records: Sequence[LogRecord | bytes]) -> list[bytes]:
        waiting = [record for record in records if not isinstance(record, bytes)]
        encoded = self._records(waiting)
        if len(waiting) == len(records):
            return encoded
        take = iter(encoded).__next__
        return [record if isinstance(record, bytes) else take() for record in records]

    def _records(self, records: Sequence[LogRecord]) -> list[bytes]:
        if not records:
            return []
        times, severities, messages, attributes, parents = zip(*records, strict=True)
        if (
            len(records) == 1
            or sum(map(len, messages)) > _MAX_MESSAGE
            or not are_harmless(messages)
        ):
            messages = tuple(map(safe_text, messages, repeat(_MAX_MESSAGE)))
        encoded = []
        for time_ns, severity, body, own, parent in zip(
            times,
            severities,
            map(utf8, messages),
            self._attributes.encode_many(attributes),
            parents,
            strict=True,
        ):
            # The collector takes identical batches for retries, so no two records may be
            # identical, however coarse the clock.
            latest = self._observed_ns
            observed_ns = self._observed_ns = time_ns if time_ns > latest else latest + 1
            when = _times.pack(_LOG_TIME, time_ns, _OBSERVED_TIME, observed_ns)
            fields = b"".join((when, _before_body(severity, len(body)), body, own))
            if parent is not None:
                fields += _LOG_TRACE_ID + parent.trace_id.to_bytes(16)
                fields += _LOG_SPAN_ID + parent.span_id.to_bytes(8) + _LOG_FLAGS[parent.sampled]
            encoded.append(_record_start(len(fields)) + fields)
        return encoded


@lru_cache(maxsize=1024)
def _before_body(severity: Severity, size: int) -> bytes:
    text_start = _FIRST + varint(size)
    return _SEVERITY[severity] + _BODY + varint(len(text_start) + size) + text_start


@lru_cache(maxsize=1024)
def _record_start(size: int) -> bytes:
    return _RECORD + varint(size)


def _name(name: str) -> bytes:
    return utf8(safe_text(name, _MAX_NAME))
