"""Finished spans, as they wait to be encoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensortap.profiler.context import Parent
from tensortap.profiler.shape import Shape
from tensortap_proto import attributes as names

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
    """One span of a finished tree, for `Agent.record_tree`. The record's `parent` is not read."""

    record: SpanRecord
    span_id: int  # from 1 to 2**64 - 1, and unique in the trace, such as `ids.random_bits(64)`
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
