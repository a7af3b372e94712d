"""The worker's configuration, and the rule for what of it may leave the process.

The rule has to hold for flags that nobody here has seen, so text is withheld unless it is known to
be a choice from a fixed list. Numbers and switches say nothing about a user, and are kept.
"""

import dataclasses
from collections.abc import Iterator, Mapping

from tensortap._core.agent import beat_soon

_WITHHELD = "(set)"
_MAX_DEPTH, _MAX_ITEMS = 4, 8

# What an engine's plugin knows. Replaced, never changed, so reading it takes no lock.
_noted: dict[str, str] = {}


def note(prefix: str, values: object) -> None:
    """Add to this process's configuration what `flatten` makes of a mapping or a dataclass."""
    global _noted
    _noted = _noted | flatten(prefix, values)
    beat_soon()


def flatten(prefix: str, values: object) -> dict[str, str]:
    return dict(_entries(prefix, values, _MAX_DEPTH))


def _entries(name: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {one.name: getattr(value, one.name, None) for one in dataclasses.fields(value)}
    if isinstance(value, Mapping) and depth:
        for key, inner in value.items():
            yield from _entries(f"{name}.{key}", inner, depth - 1)
    elif value is None or isinstance(value, bool | int | float):
        yield name, str(value)
    else:
        yield name, _WITHHELD
