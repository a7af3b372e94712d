"""Reads OTLP values, of whatever type and size a sender chose, as bounded values."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from tensortap_proto import attributes as names

Attributes = Mapping[str, AnyValue]

MAX_NAME = 256
MAX_MESSAGE = 4_000
MAX_STACK = 16_000
MAX_ELEMENTS = 256

MAX_CLOCK_LEAD = 3600 * 10**6


def by_key(attributes: Sequence[KeyValue]) -> Attributes:
    # A slice, since protobuf ends each loop over its own list by raising an exception.
    return {attribute.key: attribute.value for attribute in attributes[:]}


def plain(value: AnyValue | None) -> Any:
    """The value as JSON can hold it."""
    if value is None:
        return None
    match kind := value.WhichOneof("value"):
        case "string_value" | "int_value" | "bool_value":
            return getattr(value, kind)
        case "double_value":
            return json_number(value.double_value)
        case "array_value":
            return [plain(element) for element in value.array_value.values]
        case "kvlist_value":
            return {pair.key: plain(pair.value) for pair in value.kvlist_value.values}
        case "bytes_value":
            return base64.b64encode(value.bytes_value).decode()
        case _:
            return None


def json_number(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)


def whole_text(value: AnyValue | None) -> str:
    found = plain(value)
    if found is None:
        return ""
    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)


def text(value: AnyValue | None, limit: int = MAX_NAME) -> str:
    if value is None:
        return ""
    string = value.string_value or whole_text(value)
    return string if len(string) <= limit else clip(string, limit)


def clip(string: str, limit: int = MAX_NAME) -> str:
    """Keeps both ends: a stack ends with its cause, and an id with what sets it apart."""
    if len(string) <= limit:
        return string
    return f"{string[: limit // 2]}…{string[-(limit - limit // 2 - 1) :]}"


def integer(value: AnyValue | None) -> int | None:
    return value.int_value if value is not None and value.HasField("int_value") else None


def number(value: AnyValue | None) -> float | None:
    if value is not None and value.HasField("double_value"):
        return value.double_value
    return integer(value)


def boolean(value: AnyValue | None) -> bool | None:
    return value.bool_value if value is not None and value.HasField("bool_value") else None


def elements(value: AnyValue | None, most: int = MAX_ELEMENTS) -> list[AnyValue]:
    """An array's first elements. A lone value is an array of one."""
    if value is None:
        return []
    return value.array_value.values[:most] if value.HasField("array_value") else [value]


def integers(value: AnyValue | None) -> list[int]:
    return [element.int_value for element in elements(value) if element.HasField("int_value")]


def texts(value: AnyValue | None, most: int = MAX_ELEMENTS) -> list[str]:
    return [string for element in elements(value, most) if (string := text(element))]


def believable_time(nanoseconds: int, received: int) -> int:
    """In microseconds. A time that is missing or far ahead would top or end every list for good."""
    time = nanoseconds // 1000
    return time if 0 < time <= received + MAX_CLOCK_LEAD else received


WARNING = 13
ERROR = 17
MAX_SEVERITY = 24
SEVERITIES = {
    "trace": 1,
    "verbose": 1,
    "debug": 5,
    "info": 9,
    "warn": WARNING,
    "warning": WARNING,
    "error": ERROR,
    "critical": 21,
    "fatal": 21,
}


def time_of(record: LogRecord, received: int) -> int:
    return believable_time(record.time_unix_nano or record.observed_time_unix_nano, received)


def event_name(record: LogRecord, attributes: Attributes) -> str:
    """Older SDKs send it as an attribute, and older releases of OTLP's messages lack the field."""
    name = getattr(record, "event_name", "")
    return clip(name) if name else text(attributes.get(names.EVENT_NAME))


def severity_of(record: LogRecord) -> int:
    """0 when unknown. Senders that tail files often give only the text."""
    number = record.severity_number
    return number if 0 < number <= MAX_SEVERITY else SEVERITIES.get(record.severity_text.lower(), 0)
