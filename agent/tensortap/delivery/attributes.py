"""Encodes attributes, within limits."""

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tensortap._guard import count
from tensortap._values import clean_value
from tensortap.delivery.wire import delimited, tag, utf8, varint
from tensortap.profiler.span import Attributes

_KEY, _VALUE = tag(1), tag(2)
_STRING, _ARRAY, _ITEM = tag(1), tag(5), tag(1)
_pack_double = struct.Struct("<d").pack

# Counting and grouping errors depends on these, so the count limit spares them.
_PROTECTED = ("tensortap.", "exception.", "error.", "code.")
_MAX_KEY = 1024


@dataclass(frozen=True, slots=True)
class Limits:
    count: int
    length: int  # of a text value, in characters


class AttributeEncoder:
    """Encodes attributes as the repeated KeyValue field with number `field`."""

    def __init__(self, field: int, limits: Limits) -> None:
        self._tag = tag(field)
        self._limits = limits
        self._whole_number = lru_cache(maxsize=4096, typed=True)(self._pair)  # True == 1
        self._before_text = lru_cache(maxsize=4096)(self._text_prefix)
        self._before_float = lru_cache(maxsize=1024)(lambda key: self._pair(key, 0.0)[:-8])

    def encode(self, attributes: Attributes) -> bytes:
        if len(attributes) > self._limits.count:
            attributes = self._within_count(attributes)
        longest = self._limits.length
        parts: list[bytes] = []
        for key, value in attributes.items():
            if type(value) is str and len(value) <= longest and value.isascii():
                parts += self._before_text(key, len(value)), value.encode()
            elif type(value) is int or type(value) is bool:
                parts.append(self._whole_number(key, value))
            elif type(value) is float:
                parts += self._before_float(key), _pack_double(value)
            else:
                parts.append(self._pair(key, clean_value(value)))
        return b"".join(parts)

    def _text_prefix(self, key: str, length: int) -> bytes:
        pair = self._pair(key, " " * length)
        return pair[: len(pair) - length]

    def _pair(self, key: str, value: Any) -> bytes:
        pair = delimited(_KEY, utf8(key[:_MAX_KEY])) + delimited(_VALUE, self._any_value(value))
        return delimited(self._tag, pair)

    def _any_value(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str:
            return delimited(_STRING, utf8(shorten(value, self._limits.length)))
        if kind is float:
            return b"\x21" + _pack_double(value)
        if kind is bool:
            return b"\x10\x01" if value else b"\x10\x00"
        if kind is int:
            if -(1 << 63) <= value < 1 << 63:
                return b"\x18" + varint(value & (1 << 64) - 1)
            bits = value.bit_length()  # Python refuses to print very long integers.
            return self._any_value(str(value) if bits <= 1024 else f"<integer of {bits} bits>")
        items = b"".join([delimited(_ITEM, self._any_value(item)) for item in value])
        return delimited(_ARRAY, items)

    def _within_count(self, attributes: Attributes) -> Attributes:
        surplus = [key for key in attributes if not key.startswith(_PROTECTED)]
        dropped = set(surplus[self._limits.count :])
        if dropped:
            count("attributes.over_limit", len(dropped))
        return {key: value for key, value in attributes.items() if key not in dropped}


def shorten(text: str, length: int) -> str:
    if len(text) > length:
        count("attributes.truncated")
        return text[:length]
    return text
