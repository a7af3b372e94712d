"""Views of a trace request that spare Python an object for each span and attribute."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_Field = descriptor_pb2.FieldDescriptorProto
_BYTES, _TEXT, _TIME = _Field.TYPE_BYTES, _Field.TYPE_STRING, _Field.TYPE_FIXED64
_ONE, _MANY = _Field.LABEL_OPTIONAL, _Field.LABEL_REPEATED

# OTLP's field numbers. Protobuf merges the repeats of a single message and joins their lists, so
# reading a scope's spans as one span turns each of their fields into a column.
_MESSAGES: dict[str, list[tuple[str, int, Any, Any]]] = {
    "Encoded": [("resources", 1, _MANY, "EncodedResource")],
    "EncodedResource": [("scopes", 2, _MANY, "EncodedScope")],
    "EncodedScope": [("spans", 2, _MANY, _BYTES)],
    "Merged": [("resources", 1, _MANY, "MergedResource")],
    "MergedResource": [("scopes", 2, _MANY, "MergedScope")],
    "MergedScope": [("spans", 2, _ONE, "Columns")],
    "Columns": [
        ("trace_ids", 1, _MANY, _BYTES),
        ("trace_states", 3, _MANY, _TEXT),
        ("names", 5, _MANY, _TEXT),
        ("starts", 7, _MANY, _TIME),
        ("ends", 8, _MANY, _TIME),
        ("events", 11, _MANY, _BYTES),
        ("statuses", 15, _ONE, "Statuses"),
    ],
    "Statuses": [("codes", 3, _MANY, _Field.TYPE_INT32)],
    "Ids": [("resources", 1, _ONE, "IdsResource")],
    "IdsResource": [("scopes", 2, _ONE, "IdsScope")],
    "IdsScope": [("spans", 2, _MANY, "IdsSpan")],
    "IdsSpan": [
        ("trace_id", 1, _ONE, _BYTES),
        ("span_id", 2, _ONE, _BYTES),
        ("parent_span_id", 4, _ONE, _BYTES),
        ("links", 13, _MANY, _BYTES),
    ],
}

# An encoded IdsSpan: its tag and length, then each id's tag, length and value.
_PLAIN_IDS = re.compile(
    rb"\x12[\x1c\x26]\x0a\x10(?!\0{16}).{16}\x12\x08(?!\0{8}).{8}(?:\x22\x08.{8})?", re.DOTALL
)


class Columns(Protocol):
    """A span that lacks a field has no entry, so only a full column lines up with the spans."""

    trace_ids: Sequence[bytes]
    trace_states: Sequence[str]
    names: Sequence[str]
    starts: Sequence[int]
    ends: Sequence[int]
    events: Sequence[bytes]
    statuses: Any  # with `codes`


def columns(data: bytes) -> Iterator[Columns]:
    """Of each scope's spans."""
    try:
        return _spans(_TYPES["Merged"].FromString(data))
    except DecodeError:  # what OTLP skips as an unknown field can be a broken list here
        return itertools.repeat(_TYPES["Columns"]())


def encoded_spans(data: bytes) -> Iterator[Sequence[bytes]]:
    """Of each scope."""
    return _spans(_TYPES["Encoded"].FromString(data))


def has_plain_ids(data: bytes) -> bool:
    """Whether every span of a well-formed request has valid ids and no links."""
    ids = _TYPES["Ids"].FromString(data).resources.scopes
    ids.DiscardUnknownFields()
    return not _PLAIN_IDS.sub(b"", ids.SerializeToString())


def _spans(request: Any) -> Iterator[Any]:
    return (scope.spans for resource in request.resources for scope in resource.scopes)


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="outline.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        add = file.message_type.add(name=message).field.add
        for name, number, label, kind in fields:
            field = add(name=name, number=number, label=label)
            if isinstance(kind, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, kind
            else:
                field.type = kind
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _MESSAGES}


_TYPES = _build()
