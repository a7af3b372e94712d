"""Takes credentials out of an encoded message, whoever sent it.

RE2 seeks the signs of one in the bytes, and only the fields that hold a sign are decoded. So a
batch without any costs one pass, and keeps its bytes.
"""

import functools
import re
from typing import Any, TypeVar

import re2
import xxhash
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from tensortap_proto import attributes as names
from tensortap_proto import redaction
from tensortap_proto.redaction import MARK, redact
from tensortap_proto.wire import varint

M = TypeVar("M", bound=Message)

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type
_GROUP_STEPS = {3: 1, 4: -1}
# Workers must stay apart, whatever is taken out of their names.
_IDENTITIES = (names.SERVICE_INSTANCE_ID, names.POD_NAME)
# The text in a value of bytes. Binary data spells something like `pw=` by chance, but no long run.
_READABLE = r"[^\x00-\x08\x0e-\x1f\udc80-\udcff]"
_TEXT = re.compile(rf"{_READABLE}{{10,}}|\A{_READABLE}+\Z")


def redacted(data: bytes, message_type: type[Message]) -> bytes:
    """`data` must be a valid message. It is returned itself if it holds no credential."""
    found = _Rewriter(data).message(message_type.DESCRIPTOR, 0, len(data))
    return data if found is None else found


def read_redacted(data: bytes, message_type: type[M]) -> M:
    """Raises protobuf's DecodeError."""
    message = message_type.FromString(data)
    new = redacted(data, message_type)
    return message if new is data else message_type.FromString(new)


class _Rewriter:
    """Redacts one message. Each method returns the new bytes of a part, or None if it stays."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._sign = -1  # where the next one starts
        self._known: dict[tuple[Any, bytes], bytes | None] = {}  # Records repeat their texts.

    def message(self, descriptor: Any, at: int, end: int) -> bytes | None:
        data, fields = self._data, _fields_of(descriptor)
        parts: list[bytes] = []
        copied, groups = at, 0
        while at < end:
            if self._sign < at:
                match = _signs().search(data, at)
                self._sign = match.start() if match else len(data)
            if self._sign >= end:
                break
            tag, after_tag = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
            if (kind := tag & 7) == _DELIMITED:
                size, start = _varint(data, after_tag)
                at = start + size
                if self._sign < at and tag in fields and not groups:
                    new = self._field(fields[tag], start, at)
                    if new is not None:
                        parts += data[copied:after_tag], varint(len(new)), new
                        copied = at
            elif kind == _VARINT:
                at = _varint(data, after_tag)[1]
            else:  # What a group holds is unknown to OTLP, and was never checked.
                at = after_tag + _FIXED_SIZES.get(kind, 0)
                groups += _GROUP_STEPS.get(kind, 0)
        return b"".join([*parts, data[copied:end]]) if parts else None

    def _field(self, descriptor: Any, start: int, end: int) -> bytes | None:
        if descriptor not in (None, KeyValue.DESCRIPTOR, AnyValue.DESCRIPTOR):
            return self.message(descriptor, start, end)
        key = (descriptor, self._data[start:end])
        if key not in self._known:
            self._known[key] = _rewritten(*key)
        return self._known[key]


def _rewritten(descriptor: Any, data: bytes) -> bytes | None:
    if descriptor is None:
        new = redact(data.decode()).encode()
        return None if new == data else new
    if descriptor is KeyValue.DESCRIPTOR:
        pair = KeyValue.FromString(data)
        return pair.SerializeToString() if _redact_pair(pair) else None
    value = AnyValue.FromString(data)
    return value.SerializeToString() if _redact_value(value) else None


def _redact_pair(pair: KeyValue) -> bool:
    """In place. Returns whether anything changed."""
    key, value = pair.key, pair.value
    if redaction.may_name_secret(key) and redaction.is_secret(key, _plain(value)):
        changed = _hide(value)
    else:
        before = value.string_value
        changed = _redact_value(value, are_ids=key in redaction.LISTS_OF_IDS)
        if changed and before and key in _IDENTITIES:
            digest = xxhash.xxh32_hexdigest(before.encode())
            value.string_value = f"{digest} {value.string_value}"
    pair.key = redact(key)
    return changed or pair.key != key


def _redact_value(value: AnyValue, *, are_ids: bool = False) -> bool:
    match value.WhichOneof("value"):
        case "string_value":
            text = value.string_value
            value.string_value = redact(text)
            return value.string_value != text
        case "bytes_value":
            data = value.bytes_value
            value.bytes_value = _redacted_bytes(data)
            return value.bytes_value != data
        case "array_value":
            items = value.array_value.values
            secret = () if are_ids else redaction.secret_arguments([i.string_value for i in items])
            changes = [
                _hide(item) if place in secret else _redact_value(item)
                for place, item in enumerate(items)
            ]
            return any(changes)
        case "kvlist_value":
            pairs = value.kvlist_value.values
            changes = [_redact_pair(pair) for pair in pairs]
            fields = {pair.key: pair.value for pair in pairs}
            if "value" in fields and (name := fields.get("name") or fields.get("key")):
                is_secret = redaction.is_secret(name.string_value, _plain(fields["value"]))
                changes.append(is_secret and _hide(fields["value"]))
            return any(changes)
    return False


def _hide(value: AnyValue) -> bool:
    if value.string_value == MARK or value.WhichOneof("value") is None:
        return False
    value.string_value = MARK
    return True


def _plain(value: AnyValue) -> object:
    if value.HasField("array_value"):
        return [item.string_value for item in value.array_value.values]
    return value.bool_value if value.HasField("bool_value") else value.string_value


def _redacted_bytes(data: bytes) -> bytes:
    text = _TEXT.sub(lambda run: redact(run[0]), data.decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 127:
        number |= (byte & 127) << shift
        shift, at = shift + 7, at + 1
    return number | byte << shift, at + 1


@functools.cache
def _fields_of(descriptor: Any) -> dict[int, Any]:
    """By tag, the type of each field that holds a message, and None for each that holds text."""
    return {
        field.number << 3 | _DELIMITED: field.message_type
        for field in descriptor.fields
        if field.type in (FieldDescriptor.TYPE_MESSAGE, FieldDescriptor.TYPE_STRING)
    }


@functools.cache
def _signs() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.case_sensitive = False
    return re2.compile(redaction.SIGNS.encode(), options)
