"""Finished spans, as they wait to be encoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensortap.profiler.context import Parent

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
class FullSpan:
    """A record with its ids."""

    record: SpanRecord
    trace_id: int
    span_id: int
    parent_id: int  # 0 for a root
    trace_state: str = ""


# An event with no span events and no error, which is nearly every one, is a bare tuple because
# nothing is cheaper to build: category, name, attributes, trace, span id, parent id, start, end.
PlainSpan: TypeAlias = tuple[str, str, dict[str, Any], tuple[int, bool, str], int, int, int, int]
