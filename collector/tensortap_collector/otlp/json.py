"""OTLP/JSON: protobuf's JSON mapping, except that ids are hex and enums are integers."""

import base64
import json
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

M = TypeVar("M", bound=Message)

_ID_FIELDS = frozenset({"trace_id", "span_id", "parent_span_id"})


def to_json(message: Message) -> dict[str, Any]:
    """Return `message` as an OTLP/JSON document. Non-finite doubles become strings."""
    document = json_format.MessageToDict(message, use_integers_for_enums=True)
    _recode_ids(document, message.DESCRIPTOR, _base64_to_hex)
    return document


def from_json(data: bytes, message_type: type[M], *, keep_bad_ids: bool = False) -> M:
    """Parse an OTLP/JSON document, ignoring unknown keys. Raise `ValueError` if it is not one.

    With `keep_bad_ids`, an id that is not hexadecimal becomes one of an invalid length.
    """
    try:
        document = json.loads(data)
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
        return json_format.ParseDict(document, message, ignore_unknown_fields=True)
    except RecursionError:
        raise ValueError("the document is nested too deeply") from None
    except SystemError:  # what protobuf raises for a name that it cannot encode
        raise ValueError("a key holds an unpaired surrogate") from None
    except (json_format.ParseError, OverflowError) as error:
        # Protobuf says so only after the name of every field on the way down.
        too_deep = "Message too deep" in str(error)
        raise ValueError("the document is nested too deeply" if too_deep else str(error)) from None


def _recode_ids(node: object, schema: Any, recode: Callable[[str], str]) -> None:
    if isinstance(node, list):
        for item in node:
            _recode_ids(item, schema, recode)
    elif isinstance(node, dict):
        for key, value in node.items():
            # Protobuf's parser also takes snake_case names, and would read their hex as base64.
            field = schema.fields_by_camelcase_name.get(key) or schema.fields_by_name.get(key)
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
