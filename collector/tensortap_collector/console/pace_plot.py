"""Lays out replicas' step times against their peers' as dots on one logarithmic axis."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

from tensortap_collector.analyze.paces import Pace
from tensortap_collector.query.replicas import FleetReplica

_MAX_ROWS = 8
_MAX_NAMED = 3  # slow replicas of one row
_LANES = 7  # Dots of like speed spread over these, so that a crowd looks like one.
_FARTHEST = 16  # times its peers', where the axis ends
_TICKS = (0.25, 0.5, 0.8, 1, 1.25, 1.5, 2, 4, 8, 16)
_MIN_GAP = 9  # between ticks, in percent of the width


class Dot(NamedTuple):
    x: float  # in percent of the width
    y: float  # likewise, of the height
    factor: float
    pace: Pace


class Row(NamedTuple):
    service: str
    model: str
    version: str
    replicas: int
    dots: Sequence[Dot]  # the slowest last, so that they are drawn on top
    named: Sequence[Dot]
    slow: int


class PacePlot(NamedTuple):
    rows: Sequence[Row]  # those with the slowest replicas first
    ticks: Sequence[tuple[float, float]]  # each factor, and its x
    left_out: int  # rows
    uncompared: int  # running replicas that have no dot


def plot(replicas: Iterable[FleetReplica]) -> PacePlot:
    groups: dict[tuple[str, str, str], list[tuple[float, Pace]]] = defaultdict(list)
    uncompared = 0
    for replica in replicas:
        compared = [(pace.factor, pace) for pace in replica.paces if pace.factor]
        uncompared += not compared and any(one.state == "live" for one in replica.members)
        for factor, pace in compared:
            groups[pace.service, pace.model, pace.version].append((factor, pace))
    for paces in groups.values():
        paces.sort(key=lambda pair: pair[0])
    shown = sorted(groups, key=lambda key: (-groups[key][-1][0], key))[:_MAX_ROWS]
    low = max(min([0.8, *(groups[key][0][0] for key in shown)]), _TICKS[0])
    high = min(max([1.5, *(groups[key][-1][0] for key in shown)]), _FARTHEST)

    def x_of(factor: float) -> float:
        share = math.log(min(max(factor, low), high) / low) / math.log(high / low)
        return round(4 + 92 * share, 1)

    def row(key: tuple[str, str, str]) -> Row:
        dots = [Dot(x_of(factor), _lane(pace), factor, pace) for factor, pace in groups[key]]
        slow = [dot for dot in reversed(dots) if dot.pace.slow]
        apart = {(round(dot.x * 2), dot.y, bool(dot.pace.slow)): dot for dot in dots}
        return Row(*key, len(dots), list(apart.values()), slow[:_MAX_NAMED], len(slow))

    ticks: list[tuple[float, float]] = []
    for tick in sorted(_TICKS, key=lambda tick: abs(math.log(tick))):
        if low <= tick <= high and all(abs(x_of(tick) - x) >= _MIN_GAP for _, x in ticks):
            ticks.append((tick, x_of(tick)))
    return PacePlot(list(map(row, shown)), sorted(ticks), len(groups) - len(shown), uncompared)


def _lane(pace: Pace) -> float:
    lane = xxhash.xxh32_intdigest(pace.replica.encode()) % _LANES
    return round(20 + 60 * lane / (_LANES - 1))
