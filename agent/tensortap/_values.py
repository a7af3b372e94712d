"""The user's values, made safe to keep: plain, immutable and never read from a tensor.

This runs on the caller's thread, so that the background thread runs no user code, sees no later
change to a list, and holds no tensor.
"""

import dataclasses
import numbers
import sys
from collections import deque
from collections.abc import ItemsView, Mapping, ValuesView
from itertools import islice
from typing import Any

from tensortap._guard import count

PLAIN_TYPES = frozenset({str, int, float, bool})

_MAX_ITEMS = 4096
_MAX_DEPTH = 6
_COLLECTIONS = (list, tuple, set, frozenset, deque, ValuesView, ItemsView)


class _Verbatim(str):
    """Text that stands for an object, so `repr` adds no quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str.__str__(self)


def clean_attributes(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a copy with text keys and plain values. A value of None is left out."""
    if not isinstance(attributes, Mapping):
        count("attributes.unprintable")
        return {}
    return {text(key): clean_value(value) for key, value in attributes.items() if value is not None}


def clean_value(value: Any) -> Any:
    """Return a bool, int, float or str, or a tuple of them."""
    if type(value) in PLAIN_TYPES:
        return value
    if issubclass(type(value), list | tuple | range):
        items = tuple(map(_scalar, islice(value, _MAX_ITEMS + 1)))
        if len(items) > _MAX_ITEMS:
            count("attributes.truncated")
        return items[:_MAX_ITEMS]
    return _scalar(value)


def text(value: object) -> str:
    """Return `str(value)`, without ever raising or reading a tensor."""
    if type(value) is str:
        return value
    try:
        return str.__str__(str(without_tensors(value)))
    except Exception:  # noqa: BLE001 - the user's __str__ may raise anything
        count("attributes.unprintable")
        return f"<unprintable {type(value).__name__}>"


def without_tensors(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Return `value`, or a stand-in that only describes the torch tensors in it.

    Printing a tensor would wait for its GPU, and would put its contents into telemetry.
    """
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor is None or type(value) in PLAIN_TYPES:
        return value
    if isinstance(value, tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        shape = "nested" if value.is_nested else list(value.shape)
        return _Verbatim(f"Tensor(shape={shape}, dtype={dtype}, device={value.device})")

    if isinstance(value, Mapping):
        keys, parts = list(value), list(value.values())
    elif isinstance(value, _COLLECTIONS):
        keys, parts = None, list(value)
    elif isinstance(value, BaseException):
        keys, parts = None, list(value.args)
    elif dataclasses.is_dataclass(type(value)):
        keys = [field.name for field in dataclasses.fields(value) if field.repr]
        parts = [getattr(value, key, None) for key in keys]
    else:
        return value
    if depth == 0:
        return _Verbatim("...")
    safe = [without_tensors(part, depth - 1) for part in parts]
    if all(new is old for new, old in zip(safe, parts, strict=True)):
        return value
    if isinstance(value, BaseExceptionGroup):  # Its `str` leaves the members out.
        return _Verbatim(value)
    if isinstance(value, BaseException):
        return _Verbatim(safe[0] if len(safe) == 1 else tuple(safe))
    if keys is not None:
        return dict(zip(keys, safe, strict=True))
    return tuple(safe) if isinstance(value, tuple) else safe


def _scalar(value: Any) -> Any:
    kind = type(value)
    if kind in PLAIN_TYPES:
        return value
    try:
        if issubclass(kind, numbers.Integral):
            return int(value)
        if issubclass(kind, numbers.Real):
            return float(value)
    except Exception:  # noqa: BLE001 - the user's __int__ may raise anything
        return text(value)
    if kind is getattr(sys.modules.get("numpy"), "bool_", None):
        return bool(value)
    return text(value)
