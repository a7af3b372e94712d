"""The user's values, made safe to keep: plain, immutable and never read from a tensor.

This runs on the caller's thread, so that the background thread runs no user code, sees no later
change to a list, and holds no tensor.
"""

import dataclasses
import numbers
import sys
from collections import deque
from collections.abc import ItemsView, Iterable, Mapping, ValuesView
from types import SimpleNamespace
from typing import Any

from tensortap._base.guard import count, reraise_interruption

PLAIN_TYPES = frozenset({str, int, float, bool})

# The encoder redacts this far past its own cut, and counts a value that is longer still.
_PAST_THE_LIMIT = 4096 + 1
_LONGEST_MESSAGE = 65536 + _PAST_THE_LIMIT
_longest_value = _LONGEST_MESSAGE

_MAX_ITEMS = 4096
_MAX_LIST_TEXT = 1 << 20
_MAX_DEPTH = 6
_COLLECTIONS = (list, tuple, set, frozenset, deque, ValuesView, ItemsView)


class _Verbatim(str):
    """Text that stands for an object, so `repr` adds no quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str.__str__(self)


def limit_values(length: int) -> None:
    """Have `clean_value` keep only as much of a text as an encoder with this limit needs."""
    global _longest_value
    _longest_value = length + _PAST_THE_LIMIT


def cut_message(message: str) -> str:
    """Return as much of a message, name or status as the encoder needs."""
    return message[:_LONGEST_MESSAGE]


def clean_attributes(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a copy with text keys and plain values. A value of None is left out."""
    try:
        pairs = attributes.items()
        return {
            text(key)[:_LONGEST_MESSAGE]: clean_value(value)
            for key, value in pairs
            if value is not None
        }
    except Exception as error:  # noqa: BLE001 - it may be no mapping, or raise anything
        reraise_interruption(error)
        count("attributes.unprintable")
        return {}


def clean_value(value: Any) -> Any:
    """Return a bool, int, float or str, or a tuple of them, cut to what may wait in a buffer."""
    kind = type(value)
    if kind is str:
        return value[:_longest_value]
    if kind in PLAIN_TYPES:
        return value
    if issubclass(kind, list | tuple | range):
        try:
            return _items(value)
        except Exception as error:  # noqa: BLE001 - the user's __iter__ may raise anything
            reraise_interruption(error)
    return _scalar(value)


def _items(values: Iterable[Any]) -> tuple[Any, ...]:
    items: list[Any] = []
    room = _MAX_LIST_TEXT
    for value in values:
        if len(items) == _MAX_ITEMS or room < 0:
            count("attributes.truncated")
            break
        items.append(item := _scalar(value))
        if type(item) is str:
            room -= len(item)
    return tuple(items)


def text(value: object) -> str:
    """Return `str(value)`, without ever raising or reading a tensor."""
    if type(value) is str:
        return value
    try:
        return str.__str__(str(without_tensors(value)))
    except Exception as error:  # noqa: BLE001 - the user's __str__ may raise anything
        reraise_interruption(error)
        count("attributes.unprintable")
        return f"<unprintable {type(value).__name__}>"


def without_tensors(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Return `value`, or a stand-in that only describes the tensors and arrays in it.

    Printing a tensor would wait for its GPU, and would put its contents into telemetry.
    """
    kind = type(value)
    if kind in PLAIN_TYPES or value is None:
        return value
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        dtype = str(value.dtype).removeprefix("torch.")
        shape = "nested" if value.is_nested else list(value.shape)
        return _Verbatim(f"Tensor(shape={shape}, dtype={dtype}, device={value.device})")
    if _is_array(kind):
        return _Verbatim(f"{kind.__name__}(shape={list(value.shape)}, dtype={value.dtype})")

    if isinstance(value, Mapping):
        keys, parts = list(value), list(value.values())
    elif isinstance(value, _COLLECTIONS):
        keys, parts = None, list(value)
    elif isinstance(value, BaseException):
        keys, parts = None, list(value.args)
    elif isinstance(value, SimpleNamespace):
        keys, parts = list(vars(value)), list(vars(value).values())
    elif dataclasses.is_dataclass(kind):
        keys = [field.name for field in dataclasses.fields(value) if field.repr]
        parts = [getattr(value, key, None) for key in keys]
    else:
        return value
    if PLAIN_TYPES.issuperset(map(type, parts)):
        return value
    if len(within) == _MAX_DEPTH or id(value) in within:
        return _Verbatim("...")
    within = (*within, id(value))
    safe = [without_tensors(part, within) for part in parts]
    if all(new is old for new, old in zip(safe, parts, strict=True)):
        return value
    if isinstance(value, BaseExceptionGroup):  # Its `str` leaves the members out.
        return _Verbatim(value)
    if isinstance(value, BaseException):
        return _Verbatim(safe[0] if len(safe) == 1 else tuple(safe))
    if keys is not None:
        return dict(zip(keys, safe, strict=True))
    return tuple(safe) if isinstance(value, tuple) else safe


def _is_array(kind: type) -> bool:
    """NumPy's, CuPy's, JAX's and the like. NumPy's scalars have no DLPack, and stay numbers."""
    return hasattr(kind, "__dlpack__") and hasattr(kind, "dtype") and hasattr(kind, "shape")


def _scalar(value: Any) -> Any:
    kind = type(value)
    if kind is str:
        return value[:_longest_value]
    if kind in PLAIN_TYPES:
        return value
    try:
        if issubclass(kind, numbers.Integral):
            return int(value)
        if issubclass(kind, numbers.Real):
            return float(value)
    except Exception as error:  # noqa: BLE001 - the user's __int__ may raise anything
        reraise_interruption(error)
    if kind is getattr(sys.modules.get("numpy"), "bool_", None):
        return bool(value)
    return text(value)[:_longest_value]
