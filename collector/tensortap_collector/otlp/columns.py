"""A view of a trace request that spares Python an object for each span and attribute.

Protobuf merges the repeats of a single message and joins their lists. So reading a scope's spans as
one span turns each of their fields into a column, and checks every byte as OTLP's own types do.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import compress, count
from typing import Any, Generic, TypeVar

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

T = TypeVar("T")

_MOST_KEPT = 32  # groups of a request, and scopes of a group

_ONE, _MANY = Field(label=Field.LABEL_OPTIONAL), Field(label=Field.LABEL_REPEATED)
_ONE_RAW = Field(type=Field.TYPE_BYTES, label=Field.LABEL_OPTIONAL)
_ALL_RAW = Field(type=Field.TYPE_BYTES, label=Field.LABEL_REPEATED)
_COLUMNS = ("trace_id", "span_id", "parent_span_id", "trace_state", "name")
_TIMES = ("start_time_unix_nano", "end_time_unix_nano")
_MARKED = ("trace_state", "events", "status")

# Each is one of OTLP's messages, with some fields read differently.
_VARIANTS: dict[str, tuple[Any, dict[str, Field]]] = {
    "Merged": (ExportTraceServiceRequest, {"resource_spans": Field(type_name="MergedResource")}),
    "MergedResource": (ResourceSpans, {"scope_spans": Field(type_name="MergedScope")}),
    "MergedScope": (ScopeSpans, {"spans": Field(type_name="Columns", label=_ONE.label)}),
    "Columns": (
        Span,
        {
            **dict.fromkeys(_COLUMNS + _TIMES, _MANY),
            "attributes": _ONE,
            "status": Field(type_name="Statuses"),
        },
    ),
    "Statuses": (Status, {"code": _MANY}),
    "Encoded": (ExportTraceServiceRequest, {"resource_spans": Field(type_name="EncodedResource")}),
    "EncodedResource": (ResourceSpans, {"scope_spans": Field(type_name="EncodedScope")}),
    "EncodedScope": (ScopeSpans, {"spans": _ALL_RAW}),
    "Marks": (Span, {**dict.fromkeys(_MARKED, _ALL_RAW), "attributes": _ONE_RAW}),
    "Attributes": (Span, {"attributes": _ALL_RAW, "events": _ONE_RAW}),
}


def _build() -> dict[str, Any]:
    file = FileDescriptorProto(
        name="tensortap/columns.proto",
        package="tensortap.columns",
        syntax="proto3",
        dependency=[
            each.name for each in (Span.DESCRIPTOR.file, *Span.DESCRIPTOR.file.dependencies)
        ],
    )
    for name, (original, changes) in _VARIANTS.items():
        original.DESCRIPTOR.CopyToProto(message := file.message_type.add())
        message.name = name
        del message.nested_type[:], message.enum_type[:]
        for field in message.field:
            field.MergeFrom(changes.get(field.name, Field()))
            if field.type == Field.TYPE_BYTES:
                field.ClearField("type_name")
    built = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return {n: message_factory.GetMessageClass(built.message_types_by_name[n]) for n in _VARIANTS}


_TYPES = _build()

# Goes between spans, to show in a column where each ends. It is neither a text nor a message.
_END = b"\xff"
_ENDS = b"".join(
    bytes([Span.DESCRIPTOR.fields_by_name[name].number << 3 | 2, 1]) + _END for name in _MARKED
)
_ATTRIBUTES_END = bytes([Span.DESCRIPTOR.fields_by_name["attributes"].number << 3 | 2, 1]) + _END


class AttributeNames:
    """The names that `ScopeColumns.attributes` looks for."""

    def __init__(self, names: Iterable[str]) -> None:
        # Encoders write a pair's key first, so these begin the wanted pairs.
        starts = (re.escape(KeyValue(key=name).SerializeToString()) for name in names)
        self.begins = re.compile(b"|".join(starts)).match


class ScopeColumns:
    """The spans of one scope."""

    __slots__ = ("_columns", "_trace_column", "encoded", "ends", "lines_up", "starts", "trace_ids")

    def __init__(self, columns: Any, encoded: Sequence[bytes]) -> None:
        self._columns = columns
        self.encoded = encoded
        self._trace_column: list[bytes] = columns.trace_id[:]
        self.trace_ids = set(self._trace_column)
        self.starts: Sequence[int] = columns.start_time_unix_nano
        self.ends: Sequence[int] = columns.end_time_unix_nano
        # A span that lacks a field has no entry, so only a full column lines up with the spans.
        self.lines_up = len(columns.name) == len(self.starts) == len(self.ends) == len(encoded)

    @property
    def names(self) -> list[str]:
        found: list[str] = self._columns.name[:]
        return found

    def span(self, index: int) -> Span:
        return Span.FromString(self.encoded[index])

    def attributes(self, wanted: AttributeNames) -> list[tuple[KeyValue, list[int]]]:
        """Each distinct attribute with one of these names, and the indexes of its spans."""
        column = _TYPES["Attributes"].FromString(_ATTRIBUTES_END.join(self.encoded)).attributes[:]
        spans: dict[bytes, list[int]] = {pair: [] for pair in filter(wanted.begins, set(column))}
        if spans:
            index = 0
            for pair in filter({_END, *spans}.__contains__, column):
                if pair == _END:
                    index += 1
                else:
                    spans[pair].append(index)
        in_order = sorted(spans.items(), key=lambda item: item[1][0])
        return [(KeyValue.FromString(pair), indexes) for pair, indexes in in_order]

    def traces_and_times(self) -> tuple[Sequence[bytes], Sequence[int], Sequence[int]]:
        """Each span's trace id, start and end."""
        if self.lines_up and len(self._trace_column) == len(self.encoded):
            return self._trace_column, self.starts[:], self.ends[:]
        spans = list(map(Span.FromString, self.encoded))
        starts = [span.start_time_unix_nano or span.end_time_unix_nano for span in spans]
        return [s.trace_id for s in spans], starts, [s.end_time_unix_nano for s in spans]

    def of_traces(self, traces: Set[bytes]) -> dict[bytes, bytes]:
        """Their encoded spans, each under its trace's id followed by its own."""
        trace_ids, span_ids = self._trace_column, self._columns.span_id[:]
        if not len(trace_ids) == len(span_ids) == len(self.encoded):
            spans = list(map(Span.FromString, self.encoded))
            trace_ids, span_ids = [s.trace_id for s in spans], [s.span_id for s in spans]
        rows = zip(trace_ids, span_ids, self.encoded, strict=True)
        return {trace + span: encoded for trace, span, encoded in rows if trace in traces}

    def has_plain_ids(self) -> bool:
        """Whether all ids are valid, each span has its two, and none has links.

        The ids are only counted, so a span that repeats a field can cover for one that lacks it.
        """
        columns = self._columns
        span_ids = columns.span_id[:]
        return (
            len(columns.trace_id) == len(span_ids) == len(self.encoded)
            and not columns.links
            and set(map(len, self.trace_ids)) <= {16}
            and set(map(len, span_ids)) <= {8}
            and set(map(len, columns.parent_span_id[:])) <= {0, 8}
            and bytes(16) not in self.trace_ids
            and bytes(8) not in span_ids
        )

    def unusual(self, *, with_state: bool) -> set[int]:
        """The indexes of the spans that failed or have events or, `with_state`, a trace state."""
        columns = self._columns
        has_failures = Status.STATUS_CODE_ERROR in columns.status.code[:]
        has_states = with_state and bool(columns.trace_state)
        if not (has_failures or has_states or columns.events):
            return set()
        marks = _TYPES["Marks"].FromString(_ENDS.join(self.encoded))
        found = {index for index, _ in _entries(marks.events)}
        if has_states:
            found.update(index for index, _ in _entries(marks.trace_state))
        if has_failures:
            found.update(
                index
                for index, status in _entries(marks.status)
                if Status.FromString(status).code == Status.STATUS_CODE_ERROR
            )
        return found


@dataclass(frozen=True, slots=True)
class ResourceColumns:
    """The spans of one resource."""

    resource: Resource
    scopes: Iterable[ScopeColumns]  # those that have any


@dataclass(frozen=True, slots=True)
class _Remade(Generic[T]):
    """An iterable that makes its items anew for each pass."""

    make: Callable[[], Iterator[T]]

    def __iter__(self) -> Iterator[T]:
        return self.make()


def columns_of(data: bytes) -> Iterable[ResourceColumns]:
    """Raises protobuf's DecodeError if `data` is not a trace request."""
    try:
        return _columns_of(data)
    except DecodeError:  # What OTLP skips as an unknown field can be a broken list here.
        request = ExportTraceServiceRequest.FromString(data)
        request.DiscardUnknownFields()
        return _columns_of(request.SerializeToString())


def has_plain_ids(groups: Iterable[ResourceColumns]) -> bool:
    return all(scope.has_plain_ids() for group in groups for scope in group.scopes)


def _columns_of(data: bytes) -> Iterable[ResourceColumns]:
    merged, encoded = (_TYPES[n].FromString(data).resource_spans for n in ("Merged", "Encoded"))
    return _views(_groups, merged, encoded)


def _views(make: Callable[[Any, Any], Iterator[T]], merged: Any, encoded: Any) -> Iterable[T]:
    """Many are made anew for each pass, since one takes a kilobyte for a few bytes of request."""
    if len(merged) <= _MOST_KEPT:
        return list(make(merged, encoded))
    return _Remade(lambda: make(merged, encoded))


def _groups(merged: Iterable[Any], encoded: Iterable[Any]) -> Iterator[ResourceColumns]:
    for one, other in zip(merged, encoded, strict=True):
        yield ResourceColumns(one.resource, _views(_scopes, one.scope_spans, other.scope_spans))


def _scopes(merged: Iterable[Any], encoded: Iterable[Any]) -> Iterator[ScopeColumns]:
    for one, other in zip(merged, encoded, strict=True):
        if spans := other.spans[:]:
            yield ScopeColumns(one.spans, spans)


def _entries(column: Any) -> Iterator[tuple[int, bytes]]:
    """Each of a marked column's own entries, with the index of its span."""
    entries: list[bytes] = column[:]
    for earlier, place in enumerate(compress(count(), map(_END.__ne__, entries))):
        yield place - earlier, entries[place]
