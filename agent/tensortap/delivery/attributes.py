"""Encodes attributes, redacted and within limits."""

import json
import struct
from dataclasses import dataclass
from functools import lru_cache
from math import isfinite
from typing import Any

from tensortap import _redaction
from tensortap._guard import count
from tensortap._redaction import MARK, is_secret, may_name_secret, redact
from tensortap._values import clean_value
from tensortap.delivery.wire import delimited, tag, utf8, varint
from tensortap.profiler.span import Attributes
from tensortap_proto import attributes as names

_KEY, _VALUE = tag(1), tag(2)
_STRING, _ARRAY, _ITEM = tag(1), tag(5), tag(1)
_pack_double = struct.Struct("<d").pack

# Counting and grouping errors depends on these, so the count limit spares them.
_PROTECTED = ("tensortap.", "exception.", "error.", "code.")
_STANDARD = (*_PROTECTED, "service.", "host.", "process.", "hw.", "k8s.", "thread.")
# The agent's own words and identifiers. A pattern for UUIDs must not make all workers one.
_NEVER_REDACTED = frozenset(
    {names.SERVICE_INSTANCE_ID, names.GPU_ID, names.ISSUE_KIND, names.ANOMALY_KIND}
)
_MAX_KEY = 1024
_LONGEST_CACHED = 256
_MAX_ARRAY_BYTES = 1 << 20
_OVERLAP = 4096  # Redaction looks this far past a cut, for a secret that the cut would split.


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
        self._before_float = lru_cache(maxsize=1024)(self._float_prefix)
        self._is_harmless = lru_cache(maxsize=1024)(lambda text: redact(text) == text)
        # A word shorter than this needs no redaction.
        self._short = 0 if _redaction.patterns else _redaction.SHORTEST_TOKEN

    def encode(self, attributes: Attributes) -> bytes:
        if len(attributes) > self._limits.count:
            attributes = self._within_count(attributes)
        longest, short = min(self._limits.length, _LONGEST_CACHED), self._short
        parts: list[bytes] = []
        value: Any
        for key, value in attributes.items():
            kind = type(value)
            if (
                kind is str
                and (length := len(value)) <= longest
                and value.isascii()
                and ((length < short and value.isalnum()) or self._is_harmless(value))
                and (prefix := self._before_text(key, length))
            ):
                parts += prefix, value.encode()
            elif kind is int or kind is bool:
                parts.append(self._whole_number(key, value))
            elif kind is float and isfinite(value) and (prefix := self._before_float(key)):
                parts += prefix, _pack_double(value)
            else:
                parts.append(self._pair(key, clean_value(value)))
        return b"".join(parts)

    def _text_prefix(self, key: str, length: int) -> bytes:
        """Empty for a key that may name a secret."""
        if may_name_secret(key):
            return b""
        pair = self._join(key, delimited(_STRING, bytes(length)))
        return pair[: len(pair) - length]

    def _float_prefix(self, key: str) -> bytes:
        return b"" if may_name_secret(key) else self._pair(key, 0.0)[:-8]

    def _pair(self, key: str, value: Any) -> bytes:
        if key in _NEVER_REDACTED and type(value) is str:
            return self._join(key, delimited(_STRING, utf8(value[: self._limits.length])))
        if not key.startswith(_PROTECTED) and may_name_secret(key) and is_secret(key, value):
            value = MARK
        return self._join(key, self._any_value(value))

    def _join(self, key: str, any_value: bytes) -> bytes:
        key = key[:_MAX_KEY] if key.startswith(_STANDARD) else safe_text(key, _MAX_KEY)
        return delimited(self._tag, delimited(_KEY, utf8(key)) + delimited(_VALUE, any_value))

    def _any_value(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str:
            return delimited(_STRING, utf8(safe_text(value, self._limits.length)))
        if kind is float:
            if isfinite(value):
                return b"\x21" + _pack_double(value)
            # As a number, it would fail Jaeger's answer to every search that finds its trace.
            return delimited(_STRING, json.dumps(value).encode())
        if kind is bool:
            return b"\x10\x01" if value else b"\x10\x00"
        if kind is int:
            if -(1 << 63) <= value < 1 << 63:
                return b"\x18" + varint(value & (1 << 64) - 1)
            bits = value.bit_length()  # Python refuses to print very long integers.
            return self._any_value(str(value) if bits <= 1024 else f"<integer of {bits} bits>")
        items = bytearray()
        for item in value:
            if len(items) > _MAX_ARRAY_BYTES:
                count("attributes.truncated")
                break
            items += delimited(_ITEM, self._any_value(item))
        return delimited(_ARRAY, bytes(items))

    def _within_count(self, attributes: Attributes) -> Attributes:
        surplus = [key for key in attributes if not key.startswith(_PROTECTED)]
        dropped = set(surplus[self._limits.count :])
        if dropped:
            count("attributes.over_limit", len(dropped))
        return {key: value for key, value in attributes.items() if key not in dropped}


def safe_text(text: str, length: int) -> str:
    """Return `text` redacted, and cut to `length` characters."""
    if len(text) <= length:
        return redact(text)[:length]
    count("attributes.truncated")
    if len(text) <= length + _OVERLAP:
        return redact(text)[:length]
    # Redaction shortens the text, which must not bring this new end into view.
    seen = redact(text[: length + _OVERLAP])
    return seen[: min(length, max(len(seen) - _OVERLAP, seen.rfind(MARK) + len(MARK)))]
