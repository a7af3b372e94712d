"""Protobuf's wire format, and the export requests that are joined and split in it.

Messages concatenate, so parts that repeat are encoded once and joined. That is several times
cheaper than building the generated classes.

Every signal nests alike: request.1 > resource group.2 > scope group.2 > record. All of this works
on the bytes, so that any process, of any version, makes the same bytes of the same request.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_ONE_BYTE = [bytes([value]) for value in range(128)]


def varint(value: int) -> bytes:
    if value < 128:
        return _ONE_BYTE[value]
    digits = bytearray()
    while value >= 128:
        digits.append(value & 127 | 128)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def tag(field: int) -> bytes:
    """Return the tag of a message, text or bytes field."""
    return varint(field << 3 | 2)


def delimited(tag: bytes, content: bytes) -> bytes:
    return tag + varint(len(content)) + content


def utf8(text: str) -> bytes:
    # A lone surrogate would make the receiver refuse the whole batch.
    return text.encode("utf-8", "backslashreplace")


def contents(message: bytes, field: int) -> list[bytes]:
    """Return each value of a message, text or bytes field. Raises ValueError."""
    wanted = tag(field)
    return [each.content for each in _fields(message) if each.tag == wanted]


def number(message: bytes, field: int) -> int:
    """Return the value of a signed integer field. Raises ValueError."""
    found = [each.content for each in _fields(message) if each.tag == varint(field << 3)]
    value = _varint(found[-1], 0)[0] if found else 0
    return value - (1 << 64) if value >> 63 else value


_LEVELS = (tag(1), tag(2), tag(2))
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type


@dataclass(frozen=True, slots=True)
class Batch:
    """An export request. Each attempt sends the same bytes, so a collector can drop repeats."""

    payload: bytes
    records: int


class _Field(NamedTuple):
    tag: bytes
    content: bytes
    whole: bytes


def halves(payload: bytes) -> tuple[Batch, Batch] | None:
    """Split a request by records. Returns None if it has a single one, or is no request."""
    try:
        total = _count(payload, 0)
        if total < 2:
            return None
        half = total // 2
        first, second = _slice(payload, 0, 0, half), _slice(payload, 0, half, total)
    except ValueError:
        return None
    return Batch(first, half), Batch(second, total - half)


def extended(payload: bytes, records: bytes, level: int = 0) -> bytes:
    """Add encoded records to the last scope group. Raises ValueError if there is none."""
    if level == len(_LEVELS) - 1:
        return payload + records
    *before, last = _fields(payload)
    if last.tag != _LEVELS[level]:
        raise ValueError("the request ends with no scope group")
    return _joined(before) + delimited(last.tag, extended(last.content, records, level + 1))


def _count(message: bytes, level: int) -> int:
    if level == len(_LEVELS):
        return 1
    nested = (field for field in _fields(message) if field.tag == _LEVELS[level])
    return sum(_count(field.content, level + 1) for field in nested)


def _slice(message: bytes, level: int, start: int, stop: int) -> bytes:
    """Keep the records from `start` up to `stop`, with all that describes them."""
    parts, seen = [], 0
    for field in _fields(message):
        if field.tag != _LEVELS[level]:
            parts.append(field.whole)
            continue
        first, seen = seen, seen + _count(field.content, level + 1)
        if start <= first < seen <= stop:
            parts.append(field.whole)
        elif max(first, start) < min(seen, stop):
            content = _slice(field.content, level + 1, start - first, stop - first)
            parts.append(delimited(field.tag, content))
    return b"".join(parts)


def _joined(fields: Sequence[_Field]) -> bytes:
    return b"".join(field.whole for field in fields)


def _fields(message: bytes) -> Iterator[_Field]:
    end = 0
    while end < len(message):
        begin = end
        key, after_tag = _varint(message, begin)
        start, kind = after_tag, key & 7
        if kind == 0:
            end = _varint(message, start)[1]
        elif kind == 2:
            size, start = _varint(message, start)
            end = start + size
        elif kind in _FIXED_SIZES:
            end = start + _FIXED_SIZES[kind]
        else:
            raise ValueError(f"OTLP has no wire type {kind}")
        if end > len(message):
            raise ValueError("a field is cut short")
        yield _Field(message[begin:after_tag], message[start:end], message[begin:end])


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for position, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * position
        if byte < 128:
            return value, start + position + 1
    raise ValueError("a number is cut short")
