"""Names the rank that the others of a slow replica wait for.

Only ranks of one tensor-parallel group are compared, so a pipeline's stages never are. Each is
first set against the same rank in a baseline, so that work which it has by design does not count.

Two late ranks are not told apart, and nor is a slow GPU inside replayed graphs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensortap_collector.analyze.step_times import Ratio, Summary, merge, ratio
from tensortap_proto.fleet_pb2 import StepTimes, StepWindow

_LEAST_STEPS = 5  # whose waits were measured
_SIGMAS = 3.0
_USUAL_SPREAD = 0.3  # of a step's stretch, which counts as one more step's evidence
# Of the lost time, that the waits for a rank must explain. Not all, since a starved process is
# also held up inside its collectives, where that passes for waiting.
_LEAST_SHARE = 1 / 3
_MAX_WINDOWS = 16  # of a baseline, since merging one takes most of a millisecond
_MOST_STRETCH = 10.0  # more than any agent sends


@dataclass(frozen=True, slots=True)
class RankSteps:
    """One rank of a slow replica."""

    name: str  # its number
    group: tuple[int, ...]  # its model's `rank_group`
    recent: Sequence[StepWindow]
    usual: Sequence[StepWindow]  # of the same rank in its peers, or its own past


@dataclass(frozen=True, slots=True)
class Lateness:
    rank: RankSteps | None  # None if it is not known
    evidence: str  # in sentences; empty for a replica of one rank


class _Stretch(NamedTuple):
    """The mean over steps of what `StepWaits` defines."""

    mean: float
    variance: float  # of that mean

    @property
    def own_share(self) -> float:
        """Of a typical step, outside collectives."""
        return math.exp(-self.mean)


def late_rank(ranks: Sequence[RankSteps], factor: float) -> Lateness:
    """The ranks are those of one replica, which takes `factor` times as long as usual."""
    if len(ranks) < 2:
        return Lateness(None, "")
    groups: dict[tuple[int, ...], list[RankSteps]] = defaultdict(list)
    for rank in ranks:
        groups[rank.group].append(rank)
    # The rank that is missing might be the late one.
    whole = [members for group, members in groups.items() if len(members) == len(group) > 1]
    found = [_in_group(members, factor) for members in whole]
    if len(named := [one for one in found if one.rank]) > 1:
        return _unknown("several groups of ranks each have one")
    return (named or found or [_unknown("no whole tensor-parallel group is known")])[0]


def _in_group(ranks: Sequence[RankSteps], factor: float) -> Lateness:
    now = [one for rank in ranks if (one := _stretch(rank.recent))]
    usual = [one for rank in ranks if (one := _stretch(rank.usual))]
    if len(now) == len(usual) == len(ranks):
        found = _by_waits(ranks, now, usual, factor)
    elif len(now) == len(ranks):
        found = _unknown("it is not known how long each usually waits")
    else:
        found = _unknown("too few waits were seen, as inside a replayed graph")
    return found if found.rank else _by_start(ranks, factor) or found


def _by_waits(
    ranks: Sequence[RankSteps], now: Sequence[_Stretch], usual: Sequence[_Stretch], factor: float
) -> Lateness:
    late = min(range(len(ranks)), key=lambda index: now[index].mean)
    others = [index for index in range(len(ranks)) if index != late]
    least = _LEAST_SHARE * (1 - 1 / factor)
    for other in others:
        # A lead by design varies with the load, so it must at least have doubled.
        design = max(usual[other].mean - usual[late].mean, 0.0)
        gap = now[other].mean - now[late].mean - design
        variance = sum(side[index].variance for side in (now, usual) for index in (late, other))
        lost = now[late].own_share * (1 - math.exp(-gap))
        if gap < max(_SIGMAS * math.sqrt(variance), design) or lost < least:
            return _unknown("no one rank keeps the others waiting for the time that is lost")
    nearest = min(others, key=lambda index: now[index].mean)
    ours, theirs, before = (1 - one.own_share for one in (now[late], now[nearest], usual[nearest]))
    return Lateness(
        ranks[late],
        f"Rank {ranks[late].name} is late: it spends {ours:.0%} of a step in collectives, "
        f"and each other rank at least {theirs:.0%}, where {before:.0%} is usual.",
    )


def _by_start(ranks: Sequence[RankSteps], factor: float) -> Lateness | None:
    """Ranks end a step together, so one that starts late has shorter steps, even in a graph.

    Of two, the other might as well be slow after its last collective.
    """
    if len(ranks) < 3:
        return None
    times = [_summary(rank.recent) for rank in ranks]
    found = [ratio(own, _summary(rank.usual)) for own, rank in zip(times, ranks, strict=True)]
    ratios = [one for one in found if isinstance(one, Ratio)]
    if len(ratios) < len(ranks):
        return None
    late, *others = sorted(range(len(ranks)), key=lambda index: ratios[index].factor)
    most = 1 - _LEAST_SHARE * (1 - 1 / factor)
    for other in others:
        # By the second, a rank whose steps are longer by design is not blamed for changing less.
        direct = ratio(times[late], times[other])
        if ratios[late].high > most * ratios[other].low or not (
            isinstance(direct, Ratio) and direct.high < most
        ):
            return None
    return Lateness(
        ranks[late],
        f"Rank {ranks[late].name} starts its steps late: they take "
        f"{ratios[late].factor:.1f} times the usual, and those of the ranks that wait for it at "
        f"least {ratios[others[0]].factor:.1f} times.",
    )


def waiting_share(windows: Iterable[StepWindow]) -> float | None:
    """Of a typical step, that a rank spent in collectives; None if too few were measured."""
    found = _stretch(windows)
    return 1 - found.own_share if found else None


def _stretch(windows: Iterable[StepWindow]) -> _Stretch | None:
    waits = [
        one
        for one in (window.waits for window in windows)
        if 0 <= one.stretch <= one.steps * _MOST_STRETCH and 0 <= one.squares < math.inf
    ]
    if (count := sum(one.steps for one in waits)) < _LEAST_STEPS:
        return None
    mean = sum(one.stretch for one in waits) / count
    squares = max(sum(one.squares for one in waits) - count * mean**2, 0.0)
    return _Stretch(mean, (squares + _USUAL_SPREAD**2) / (count * (count - 1)))


def _summary(windows: Sequence[StepWindow]) -> Summary:
    """Ranks that are on different hardware still end their steps together."""
    return merge([StepTimes(hardware="any")], lambda _: windows[:_MAX_WINDOWS])


def _unknown(reason: str) -> Lateness:
    return Lateness(None, f"Which rank is late is unknown: {reason}.")
