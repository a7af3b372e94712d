"""Numbered pages of a list that is wholly in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tensortap_collector.query.parameters import BadParameter, Parameters

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Part(Generic[T]):
    items: Sequence[T]
    number: int
    pages: int
    skipped: int
    total: int


def part_of(items: Sequence[T], given: Parameters, *, size: int, holding: int = 0) -> Part[T]:
    """The page that was asked for, or else the one with the item at `holding`."""
    wanted = given.text("page") or str(holding // size + 1)
    if not wanted.isdecimal() or int(wanted) < 1:
        raise BadParameter("page must be a whole number from 1")
    pages = max(math.ceil(len(items) / size), 1)
    number = min(int(wanted), pages)  # the list may have shrunk since the link was made
    skipped = (number - 1) * size
    return Part(items[skipped : skipped + size], number, pages, skipped, len(items))
