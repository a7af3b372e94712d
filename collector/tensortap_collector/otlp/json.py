"""OTLP/JSON: protobuf's JSON mapping, except that ids are hex and enums are integers."""

import base64
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf import json_format, message_factory
from google.protobuf.message import Message

M = TypeVar("M", bound=Message)

_ID_FIELDS = frozenset({"trace_id", "span_id", "parent_span_id"})
_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"-?[0-9][0-9.eE+-]*")
# Protobuf raises SystemError for a name that it cannot encode.
_UNPARSED = (json_format.ParseError, OverflowError, SystemError, UnicodeError)


def to_json(message: Message) -> dict[str, Any]:
    """Return `message` as an OTLP/JSON document. Non-finite doubles become strings."""
    document = json_format.MessageToDict(message, use_integers_for_enums=True)
    _recode_ids(document, message.DESCRIPTOR, _base64_to_hex)
    return document


def from_json(data: bytes, message_type: type[M], *, keep_bad_ids: bool = False) -> M:
    """Parse an OTLP/JSON document, ignoring unknown keys. Raise `ValueError` if it is not one.

    A value that protobuf cannot hold costs no more than itself: see `_mend`.
    With `keep_bad_ids`, an id that is not hexadecimal becomes one of an invalid length.
    """
    try:
        document = json.loads(data.decode(json.detect_encoding(data), "replace"))
    except RecursionError:
        raise ValueError("the document is nested too deeply") from None
    return from_document(document, message_type, keep_bad_ids=keep_bad_ids)


def from_document(document: object, message_type: type[M], *, keep_bad_ids: bool = False) -> M:
    """As `from_json`, for JSON that is parsed already. It changes the document's ids."""
    if not isinstance(document, dict):
        raise ValueError("the document is not a JSON object")
    recode = _hex_to_base64_or_invalid if keep_bad_ids else _hex_to_base64
    try:
        message = message_type()
        _recode_ids(document, message.DESCRIPTOR, recode)
        with contextlib.suppress(*_UNPARSED):
            return json_format.ParseDict(document, message, ignore_unknown_fields=True)
        _mend(document, message.DESCRIPTOR)
        return json_format.ParseDict(document, message_type(), ignore_unknown_fields=True)
    except RecursionError:
        raise ValueError("the document is nested too deeply") from None
    except _UNPARSED as error:
        # Protobuf says so only after the name of every field on the way down.
        too_deep = "Message too deep" in str(error)
        raise ValueError("the document is nested too deeply" if too_deep else str(error)) from None


def _mend(node: object, schema: Any) -> None:
    """Half a character becomes U+FFFD, an attribute's value that does not fit its type becomes
    text, a null in a list becomes empty, and any other number that does not fit is left out."""
    if isinstance(node, list):
        if schema.name == "AnyValue":
            node[:] = [{} if item is None else item for item in node]
        for item in node:
            _mend(item, schema)
    elif isinstance(node, dict):
        for key, value in list(node.items()):
            if (field := _field(schema, key)) is None:
                del node[key]
            elif field.message_type:
                _mend(value, field.message_type)
            elif field.type == field.TYPE_STRING and isinstance(value, str):
                node[key] = _whole(value)
            elif _fits(schema, key, value):
                continue
            elif schema.name == "AnyValue":
                del node[key]
                node["stringValue"] = _whole(value if isinstance(value, str) else json.dumps(value))
            elif field.type not in (field.TYPE_STRING, field.TYPE_BYTES) and _is_numeric(value):
                del node[key]


def _whole(text: str) -> str:
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def _fits(schema: Any, key: str, value: object) -> bool:
    with contextlib.suppress(*_UNPARSED):
        empty = message_factory.GetMessageClass(schema)()
        json_format.ParseDict({key: value}, empty, ignore_unknown_fields=True)
        return True
    return False


def _is_numeric(value: object) -> bool:
    if isinstance(value, list):
        return all(one is None or _is_numeric(one) for one in value)
    return type(value) in (int, float) or bool(isinstance(value, str) and _NUMBER.fullmatch(value))


def _field(schema: Any, key: str) -> Any:
    """Protobuf's parser also takes snake_case names."""
    if not key.isascii():
        return None
    return schema.fields_by_camelcase_name.get(key) or schema.fields_by_name.get(key)


def _recode_ids(node: object, schema: Any, recode: Callable[[str], str]) -> None:
    if isinstance(node, list):
        for item in node:
            _recode_ids(item, schema, recode)
    elif isinstance(node, dict):
        for key, value in node.items():
            field = _field(schema, key)
            if field is None or field.name == "attributes":  # most of a document, and free of ids
                continue
            if field.message_type:
                _recode_ids(value, field.message_type, recode)
            elif field.name in _ID_FIELDS and isinstance(value, str):
                node[key] = recode(value)


def _base64_to_hex(text: str) -> str:
    return base64.b64decode(text).hex()


def _hex_to_base64(text: str) -> str:
    try:
        return base64.b64encode(bytes.fromhex(text)).decode()
    except ValueError:
        raise ValueError(f"the id {text[:40]!r} is not hexadecimal") from None


def _hex_to_base64_or_invalid(text: str) -> str:
    try:
        return _hex_to_base64(text)
    except ValueError:
        return base64.b64encode(b"?").decode()
