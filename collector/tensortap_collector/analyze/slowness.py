"""Decides which workers are slow, from their step times and what earlier rounds have shown.

A worker is slow if its latest windows are all slow and the whole is far beyond chance. Where steps
are too few for that, the evidence of successive looks adds up. Everything works on arrays with a
row for each worker and a column for each phase, and then one for all phases together.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from tensortap_collector.analyze.step_tables import (
    PHASES,
    SUMS,
    Comparison,
    Evidence,
    Figures,
    Floats,
    Ints,
    Mask,
    Sum,
    Table,
    added,
)
from tensortap_collector.analyze.step_times import LEAST_STEPS

BASES = ("peers", "past", "version")  # what a worker is compared with, the most telling first
PEERS, PAST, VERSION = range(len(BASES))
ALL_PHASES = len(PHASES)

# Between sound GPUs, which differ by some percent, and the 1.3 that has to be found through noise.
_SLOW = math.log(1.2)
_SUSPECT = math.log(1.15)
RAISED = math.log(1.1)  # below which a slow worker has recovered
_STALLING = math.log(1.25)  # for one look at the mean
_SOUND = 0.06  # by which two sound replicas may differ, however many steps show it
_SIGMAS, _SCATTER_SIGMAS, _MEAN_SIGMAS = 5.0, 4.0, 3.0
_FEW_STEPS = 20  # Times have a long tail, which so few say little of.
_LEAST_COVERAGE = 0.3
_OUTLIER_VOTE = 0.01
# All that follow are in seconds.
_LASTING = 13  # which, with a heartbeat's and a round's wait, stays within 30
_WINDOW, _FILLED = 5, 10
_FULL_WINDOW = 2  # A window that has only just begun says too little to speak against the others.
_LOOK = 19.5  # Heartbeats that lie so far apart share no steps.
_LEAST_LOOKS, _MOST_LOOKS = 3, 30
_HOLD = 60  # for which a worker stays slow while nothing can be compared
_FIRST_STEPS, _WARM_UP = 20, 300


class Workers(NamedTuple):
    """One model of each, as its latest heartbeat has it. Times are in seconds."""

    recent: Table
    past: Table
    earlier_versions: Table
    earlier_version: Ints  # an owner in that table, or -1
    groups: Ints  # of peers, numbered from 0
    seen: Floats
    ages: Floats  # since its first timed step
    spans: Floats  # by window: from its start to the end of the latest, or 0 if there is none


@dataclass
class Trail:
    """What a round leaves for the next about one basis, by worker and phase."""

    evidence: Evidence  # of the looks since it became suspect
    looks: Floats
    summed: Floats  # those looks' gaps
    peak: Floats  # the largest of them
    looked: Floats  # when the last of those was
    confirmed: Floats  # when it was last seen to be slow, or 0 if it is not slow
    # Of that time:
    gap: Floats
    typical_gap: Floats
    steps: Floats

    @classmethod
    def empty(cls, count: int) -> Self:
        shape = count, ALL_PHASES + 1
        return cls(np.zeros((SUMS, *shape)), *np.zeros((8, *shape)))

    def of(self, rows: Ints) -> "Trail":
        """For the workers that had these rows, and -1 for one that is new."""
        trail, known = Trail.empty(len(rows)), rows >= 0
        for name, values in vars(self).items():
            getattr(trail, name)[..., known, :] = values[..., rows[known], :]
        return trail


@dataclass(frozen=True)
class Judgement:
    """Each of the lists is by basis."""

    trails: list[Trail]
    latest: list[Figures] = field(repr=False)  # of all the recent windows
    votes: Floats  # 1 for a worker that is like most of its peers

    def is_slow(self, basis: int) -> Mask:
        return np.asarray((self.trails[basis].confirmed > 0).any(axis=1))

    def is_suspect(self, basis: int) -> Mask:
        """In all its steps together, since a rare phase often is by chance.

        Nor by a baseline that is still too thin to settle the matter, and so has to grow.
        """
        look = self.latest[basis]
        pairs = 2 * look.sums[Sum.PAIRS]
        is_solid = (look.coverage > 0.5) & (pairs > np.maximum(look.steps, LEAST_STEPS))
        doubted = is_solid & (self.trails[basis].looks > 0)
        return np.asarray(self.is_slow(basis) | doubted[:, ALL_PHASES])


def judge(workers: Workers, trails: list[Trail]) -> Judgement:
    count = len(workers.groups)
    comparison = Comparison(workers.recent, count)
    votes = _votes(comparison, workers.groups)
    by_window = [
        np.concatenate([one, one.sum(axis=-1, keepdims=True)], axis=-1)
        for one in (
            comparison.with_peers(workers.groups, votes),
            comparison.with_baselines(workers.past, np.arange(count)),
            comparison.with_baselines(workers.earlier_versions, workers.earlier_version),
        )
    ]
    latest = [Figures(one.sum(axis=1)) for one in by_window]
    ready = ~_is_warming_up(workers.ages, latest[PAST])
    followed = [
        _follow(trail, windows, look, workers, ready[:, None])
        if look.steps.any()
        else _held(trail, workers)
        for trail, windows, look in zip(trails, by_window, latest, strict=True)
    ]
    return Judgement(followed, latest, votes)


def is_enough(figures: Figures) -> Mask:
    enough = (figures.steps >= LEAST_STEPS) & (2 * figures.sums[Sum.PAIRS] >= LEAST_STEPS)
    return np.asarray(enough & (figures.coverage >= _LEAST_COVERAGE))


def _votes(comparison: Comparison, groups: Ints) -> Floats:
    """Those far from their group's middle hardly count, so that slow ones do not hide each other.

    Of two in the middle the faster is taken, so that one of a pair can be slow. A far faster one
    does not count at all, since it would be the whole measure for a load that only it shares.
    """
    first = Figures(comparison.with_peers(groups, np.ones(len(groups))).sum(axis=(1, 3)))
    gaps = np.where(first.steps > 0, _worst(first), np.inf)
    sizes, compared = np.bincount(groups), np.bincount(groups, first.steps > 0).astype(np.int64)
    middles = np.cumsum(sizes) - sizes + np.maximum(compared - 1, 0) // 2
    middle = gaps[np.lexsort((gaps, groups))][middles[groups]]
    return np.select([gaps < middle - _SUSPECT, gaps > middle + _SUSPECT], [0, _OUTLIER_VOTE], 1.0)


def _worst(figures: Figures) -> Floats:
    return np.maximum(figures.clipped, figures.mean_gap)


def _is_warming_up(ages: Floats, past: Figures) -> Mask:
    """A young worker is, for as long as it may still be getting faster."""
    gaining = (past.gap - past.error)[:, ALL_PHASES] < -0.08
    return (ages < _FIRST_STEPS) | ((ages < _WARM_UP) & gaining)


def _held(trail: Trail, workers: Workers) -> Trail:
    held = workers.seen[:, None] - trail.confirmed < _HOLD
    return Trail(**vars(trail) | {"confirmed": trail.confirmed * held})


def _follow(trail: Trail, windows: Evidence, look: Figures, workers: Workers, ready: Mask) -> Trail:
    seen = workers.seen[:, None]
    raised = (_worst(look) > RAISED) & ready

    run, at_once = np.zeros_like(look.sums), np.zeros_like(raised)
    rows, phases = np.nonzero(raised & (look.steps >= LEAST_STEPS))
    run[:, rows, phases], at_once[rows, phases] = _slow_run(
        windows[..., rows, phases], workers.spans[rows].T
    )

    is_new = (seen - trail.looked >= _LOOK) & (look.steps > 0) & ready
    whole = Figures(added(trail.evidence, look.sums * is_new))
    looks, worst = trail.looks + is_new, _worst(look) * is_new
    summed, peak = trail.summed + worst, np.maximum(trail.peak, worst)
    # Also without the worst look, which may have met a burst.
    in_time = is_new & raised & (looks >= _LEAST_LOOKS) & (summed - peak > _SLOW * (looks - 1))
    in_time &= _is_typically_slow(whole) | _stalls(whole, _SLOW)
    goes_on = (_worst(whole) > _SUSPECT) & (looks < _MOST_LOOKS) & ~(at_once | in_time)

    held = _held(trail, workers).confirmed
    found = at_once | in_time | ((held > 0) & raised & is_enough(look))
    shown = Figures(np.where(at_once, run, np.where(in_time, whole.sums, look.sums)))
    # The mean is the noisier, so it is given only where it tells something else.
    gap = np.where(shown.mean_gap > shown.gap + RAISED, shown.mean_gap, shown.gap)
    gap = np.where(shown.gap < _SUSPECT, np.maximum(shown.mean_gap, gap), gap)
    return Trail(
        evidence=whole.sums * goes_on,
        looks=looks * goes_on,
        summed=summed * goes_on,
        peak=peak * goes_on,
        looked=np.where(is_new, seen, trail.looked) * goes_on,
        confirmed=np.where(found, seen, held * ~(is_enough(look) & ~raised)),
        gap=np.where(found, gap, trail.gap),
        typical_gap=np.where(found, shown.gap, trail.typical_gap),
        steps=np.where(found, shown.steps, trail.steps),
    )


def _slow_run(windows: Evidence, spans: Floats) -> tuple[Evidence, Mask]:
    """The latest windows back to the first that is not slow, and whether they show a slowdown.

    A burst, one long stall or a hang that has ended is in too few of them, or fills too little.
    """
    each = Figures(windows)
    lengths = np.maximum(np.diff(spans, axis=0, prepend=0), 0)
    is_full = (each.steps > 0) & (spans >= _FULL_WINDOW)
    in_run = np.logical_and.accumulate((_worst(each) > RAISED) | ~is_full, axis=0)
    counted = in_run & (_worst(each) > RAISED)
    lasts = ((spans * counted).max(axis=0) >= _LASTING) & (counted.sum(axis=0) >= 3)

    def fills(gaps: Floats) -> Mask:
        """By the share of each window that was lost, against that of the worst."""
        lost = -np.expm1(-np.maximum(gaps, 0)) * counted
        shares = np.minimum(lost / np.maximum((lost * is_full).max(axis=0), 1e-9), 1)
        return np.asarray((shares * np.minimum(lengths, _WINDOW)).sum(axis=0) >= _FILLED)

    run = Figures((windows * in_run).sum(axis=1))
    typical = fills(each.gap) & _is_typically_slow(run)
    stalling = fills(each.mean_gap) & _stalls(run, _STALLING)
    # The slowdown may have begun within the oldest, which would understate it.
    later = in_run & (spans < (spans * counted).max(axis=0))
    return (windows * later).sum(axis=1), lasts & (typical | stalling)


def _is_typically_slow(one: Figures) -> Mask:
    error = one.error * np.sqrt(1 + _FEW_STEPS / np.maximum(one.steps, 1))
    return (
        is_enough(one)
        & (one.clipped > _SLOW)
        & (one.gap - one.margin - _SOUND > _SIGMAS * error)
        & (one.clipped > _SCATTER_SIGMAS * one.clipped_error)
    )


def _stalls(one: Figures, least: float) -> Mask:
    return (
        is_enough(one)
        & (one.mean_gap > least)
        # Else the typical step has to show it, which is the stricter test.
        & (one.mean_gap > one.clipped + RAISED)
        & (np.expm1(one.mean_gap - one.margin) > _MEAN_SIGMAS * one.mean_error)
    )
