"""One page of a list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: Sequence[T]
    next: bytes | None  # pass it as `after` for the following page; any bytes are safe there

    @classmethod
    def first(cls, found: Sequence[tuple[bytes, T]], limit: int) -> "Page[T]":
        """The first `limit` of (position, item) pairs."""
        last = found[limit - 1][0] if len(found) > limit else None
        return cls([item for _, item in found[:limit]], last)
