"""Finished spans and log records, as they wait to be encoded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from tensortap._base.context import Parent
from tensortap_proto import attributes as names

_ITEM_BYTES = 32


# Who encoded a shape, and all that precedes the ids of its root spans and of its child spans.
Heads: TypeAlias = tuple[object, bytes, bytes]
NO_HEADS: Heads = (None, b"", b"")


class Shape:
    """An event's category, name and attributes.

    After `share`, an event's repeats use the same one, on any thread. Only the encoder may then
    change it, and only its `heads`. One that `is_short` has too little text to be worth weighing.
    """

    __slots__ = ("_of_model", "attributes", "category", "heads", "is_short", "name", "request_id")

    _of_model: tuple[object, Shape | None]  # the latest `under_model` of a shared one

    def __init__(
        self, category: str, name: str, attributes: dict[str, Any], is_short: bool = False
    ) -> None:
        self.category = category
        self.name = name
        self.attributes = attributes
        self.is_short = is_short
        self.heads: Heads | None = None
        named = attributes.get(names.REQUEST_ID)
        self.request_id = named if type(named) is str else None  # not a batch's ids

    def share(self) -> Shape:
        """Mark this shape as one that repeats, so that the encoder gives it heads."""
        self.heads, self._of_model = NO_HEADS, (None, None)
        return self

    def with_attributes(self, attributes: dict[str, Any]) -> Shape:
        return Shape(self.category, self.name, {**self.attributes, **attributes})

    def under_model(self, model: tuple[str, str | None]) -> Shape:
        """Add a model's name and version, unless the event names a model itself."""
        known, shape = self._of_model if self.heads else (None, None)
        if shape is None or known != model:
            if names.MODEL_NAME in self.attributes:
                return self
            added = {names.MODEL_NAME: model[0]}
            if model[1] is not None:
                added[names.MODEL_VERSION] = model[1]
            shape = self.with_attributes(added)
            if self.heads:
                self._of_model = (model, shape.share())
        return shape


AttributeValue: TypeAlias = bool | int | float | str | Sequence[bool | int | float | str]
Attributes: TypeAlias = Mapping[str, AttributeValue]


@dataclass(frozen=True, slots=True)
class SpanEvent:
    """Something that happened at one moment of a span."""

    name: str
    time_ns: int
    attributes: Attributes


@dataclass(frozen=True, slots=True)
class SpanRecord:
    """A finished span. Its attributes are read later, so they must not change."""

    name: str
    start_ns: int
    end_ns: int
    parent: Parent | None = None
    attributes: Attributes = field(default_factory=dict)
    events: Sequence[SpanEvent] = ()
    error: str | None = None


@dataclass(frozen=True, slots=True)
class TreeSpan:
    """One span of a finished tree, for `record_tree`. The record's `parent` is not read."""

    record: SpanRecord
    span_id: int  # from 1 to 2**64 - 1, and unique in the trace, such as `context.random_bits(64)`
    parent_id: int | None = None  # another span's id, or None at the top of the tree


@dataclass(frozen=True, slots=True)
class FullSpan:
    """A record with its ids."""

    record: SpanRecord
    trace_id: bytes
    span_id: bytes
    parent_id: bytes  # empty for a root
    trace_state: str = ""


# An event with no span events and no error, which is nearly every one, is a bare tuple because
# nothing is cheaper to build: shape, trace id, span id, parent id (empty for a root), start, end.
PlainSpan: TypeAlias = tuple[Shape, bytes, bytes, bytes, int, int]
QueuedSpan: TypeAlias = bytes | PlainSpan | FullSpan  # Bytes are encoded already.


class EndedEvent(NamedTuple):
    """An event that needs more than a place in the queue. It begins as a `PlainSpan` does."""

    shape: Shape
    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    start_ns: int
    end_ns: int
    sampled: bool
    trace_state: str
    events: Sequence[SpanEvent]
    error: str | None

    def queued(self) -> QueuedSpan:
        if self.error is None and not (self.events or self.trace_state):
            return self[:6]
        attributes = {names.CATEGORY: self.shape.category, **self.shape.attributes}
        record = SpanRecord(
            self.shape.name, self.start_ns, self.end_ns, None, attributes, self.events, self.error
        )
        return FullSpan(record, self.trace_id, self.span_id, self.parent_id, self.trace_state)


class Severity(IntEnum):
    """The five severities, with their OTLP numbers."""

    VERBOSE = 5
    INFO = 9
    WARNING = 13
    ERROR = 17
    FATAL = 21


class LogRecord(NamedTuple):
    """A finished log record. `parent` is the span that was open."""

    time_ns: int
    severity: Severity
    message: str
    attributes: Attributes
    parent: Parent | None = None


def weight(record: Any) -> int:
    """Estimate the bytes in the texts and lists of a queued span or log record."""
    kind = type(record)
    if kind is tuple:
        return _weight_of(record[0].attributes) + len(record[0].name)
    if kind is LogRecord:
        return _weight_of(record.attributes) + len(record.message)
    if kind is FullSpan:
        span = record.record
        events = sum(_ITEM_BYTES + _weight_of(event.attributes) for event in span.events)
        return _weight_of(span.attributes) + events + len(span.name) + len(span.error or "")
    return len(record)


def _weight_of(attributes: Attributes) -> int:
    total = 0
    value: Any
    for value in attributes.values():
        kind = type(value)
        if kind is str:
            total += len(value)
        elif kind is tuple or kind is list:
            total += _ITEM_BYTES * len(value) + sum(len(v) for v in value if type(v) is str)
    return total
