"""Reads an issue's slices of time, chooses those that its blame covers, and adds them up.

lua/breakdowns.lua writes them.
"""

import asyncio
import heapq
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from tensortap_collector.store import scripts
from tensortap_collector.store.issue_parts import PERIODS
from tensortap_collector.store.shard import Shard
from tensortap_proto.redaction import redact

WHOLE_LIFE = "all"  # a period that also reaches past a resolve

_MAX_VALUES = 100  # of one breakdown
_ENOUGH = 20  # occurrences; a period with fewer can say little about where they happen
_MINUTE = 60 * 10**6
_HOUR, _DAY = 60 * _MINUTE, 24 * 60 * _MINUTE

scripts.define(
    MAX_BREAKDOWN_VALUES=_MAX_VALUES,
    # For each period, its slices' length, and the age at which one has wholly left it.
    SLICE_SCALES=[(10 * _MINUTE, 70 * _MINUTE), (4 * _HOUR, 28 * _HOUR), (4 * _DAY, 34 * _DAY)],
)


@dataclass(frozen=True, slots=True)
class Breakdown:
    values: Sequence[tuple[str, int]]  # the most frequent first
    other: int

    @property
    def total(self) -> int:
        return self.other + sum(count for _, count in self.values)


@dataclass(frozen=True, slots=True)
class Slice:
    """One shard's occurrences of an issue from a stretch of time."""

    start: int
    last: int
    count: int
    typical: bytes  # a stored sample of its most frequent worker, or nothing
    by: Mapping[bytes, Any]  # for each dimension, a `total` and the `counts` of its values


@dataclass(frozen=True, slots=True)
class Window:
    """The occurrences that an issue's breakdowns and blame cover."""

    period: str  # of PERIODS, or WHOLE_LIFE
    slices: Sequence[Slice]
    is_whole: bool = True  # It has all of the issue's.
    since_resolve: bool = False  # The resolve left out some that the period has.

    @property
    def count(self) -> int:
        return sum(one.count for one in self.slices)

    @property
    def start(self) -> int:
        return 0 if self.is_whole else min(one.start for one in self.slices)


async def load_slices(shards: Sequence[Shard], issue_id: str) -> tuple[list[Slice], int]:
    """With the time of the issue's latest resolve, or 0."""
    replies = await asyncio.gather(*(s.call("read_issue_slices", id=issue_id) for s in shards))
    slices = []
    for start, packed in (pair for _, pairs in replies for pair in pairs):
        fields = msgpack.unpackb(packed, raw=True)
        if fields[b"by"]:  # Lua packs an empty table as a list.
            figures = (int(start), int(fields[b"last"]), int(fields[b"count"]))
            slices.append(Slice(*figures, fields.get(b"typical", b""), fields[b"by"]))
    return slices, max(int(resolved_at) for resolved_at, _ in replies)


def choose(slices: Sequence[Slice], resolved_at: int, period: str | None) -> Window:
    """A period in which nothing happened gives way to the next longer one.

    With no period, it is the shortest that has enough occurrences, or all that there are.
    """
    if period == WHOLE_LIFE:
        return Window(WHOLE_LIFE, slices)
    current = (
        [one for one in slices if one.start > resolved_at or not resolved_at]
        or [one for one in slices if one.last > resolved_at]  # stored by an earlier version
        or slices
    )
    needed = 1 if period else min(_ENOUGH, sum(one.count for one in current))
    names, now = list(PERIODS), time.time_ns() // 1000
    for name in names[names.index(period) if period else 0 :]:
        step, length = PERIODS[name]
        since = now - step * length * 10**6
        inside = [one for one in current if one.last >= since]
        if inside and sum(one.count for one in inside) >= needed:
            is_cut = len(inside) < sum(one.last >= since for one in slices)
            return Window(name, inside, is_whole=len(inside) == len(slices), since_resolve=is_cut)
    is_cut = len(current) < len(slices)
    return Window(WHOLE_LIFE, current, is_whole=not is_cut, since_resolve=is_cut)


def add_up(slices: Iterable[Slice]) -> dict[str, Breakdown]:
    totals: Counter[bytes] = Counter()
    counts: dict[bytes, Counter[bytes]] = defaultdict(Counter)
    for one in slices:
        for dimension, part in one.by.items():
            totals[dimension] += int(part[b"total"])
            counts[dimension].update(part[b"counts"])
    breakdowns = {}
    for dimension, total in sorted(totals.items()):
        shown: Counter[str] = Counter()
        for value, count in heapq.nsmallest(_MAX_VALUES, counts[dimension].items(), key=_order):
            shown[redact(value.decode())] += int(count)  # An earlier version stored it as it came.
        values = sorted(shown.items(), key=_order)
        breakdowns[dimension.decode()] = Breakdown(values, total - shown.total())
    return breakdowns


def _order(pair: tuple[Any, int]) -> tuple[int, Any]:
    return -pair[1], pair[0]
