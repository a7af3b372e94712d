"""Compares the step times of a whole fleet at once, each worker's with its own reference.

`step_times.ratio` fits the effect of load, which takes milliseconds for one pair. Here a usual
effect is assumed, and `Figures.margin` allows for the most that load could explain. The result is
`Evidence`: sums, so that windows, phases and successive looks are put together by adding them.
"""

import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensortap_collector.analyze import step_buckets
from tensortap_collector.analyze.step_times import USUAL_SLOPES, USUAL_SPREAD
from tensortap_proto.fleet_pb2 import StepWindow

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Evidence: TypeAlias = Floats  # Its first axis is `Sum`, and its last are of worker and phase.

PHASES = step_buckets.PHASES
WINDOWS = 4  # the latest, of each worker
_AT_ONCE = 512  # windows, whose reading takes several times the memory of their rows
_BUCKET_BITS = 36
_CLIP = 0.6  # of a logarithm, so that one step that hung counts no more than a plainly slow one
_LEAST_STALL = 0.25  # seconds: lost time counts as no more stalls than fit into it at this length


class Table(NamedTuple):
    """A row for each bucket of each window. Times are brought to one load by the usual slopes."""

    owner: Ints
    window: Ints  # 0 for the owner's latest
    bucket: Ints  # the phase is in its lowest two bits
    # A column each: steps, and their summed log time, time, squared deviation and log load (4).
    sums: Floats

    @classmethod
    def of(cls, owners: Iterable[Sequence[StepWindow]]) -> Self:
        """Leaves out buckets of unknown load, and those that no agent would send."""
        places, chosen = [], []
        for owner, windows in enumerate(owners):
            for age, window in enumerate(reversed(windows[-WINDOWS:])):
                places.append((owner, age))
                chosen.append(window)
        parts = [
            cls._of_windows(chosen[at : at + _AT_ONCE], places[at : at + _AT_ONCE])
            for at in range(0, len(chosen) or 1, _AT_ONCE)
        ]
        return cls._make(np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))

    @classmethod
    def _of_windows(cls, windows: Sequence[StepWindow], places: Sequence[tuple[int, int]]) -> Self:
        of_window, bucket, columns = step_buckets.read(windows)
        where = np.array(places, np.int64).reshape(-1, 2)[of_window]
        lows, highs = [1, 1e-9, 1e-9, 0, 0, 0, 0, 0], [2**48, 1e9, 1e9, 100, *[2**62] * 4]
        sound = (bucket >= 0) & ((lows <= columns.T) & (highs >= columns.T)).all(axis=1)
        steps, typical, mean, spread, *load = columns[:, sound]
        log_load = np.log(np.maximum(load, 1))
        effect = USUAL_SLOPES @ log_load
        sums = steps * np.vstack(
            [np.log(typical) - effect, mean * np.exp(-effect), spread**2, log_load]
        )
        sums[2] += USUAL_SPREAD**2
        return cls(where[sound, 0], where[sound, 1], bucket[sound], np.vstack([steps, sums]))


_STEPS, _LOG, _SECONDS, _SQUARES, _LOAD = 0, 1, 2, 3, slice(4, None)


class Sum(enum.IntEnum):
    """Over rows. A gap is the logarithm of a row's typical time over its reference's."""

    SECONDS = 0  # also of the rows that have no reference
    COMPARED_SECONDS = enum.auto()
    STEPS = enum.auto()
    PAIRS = enum.auto()  # the steps, less what a small reference takes of their worth
    WEIGHT = enum.auto()
    GAP = enum.auto()  # this and the next are weighted
    CLIPPED = enum.auto()
    NOISE = enum.auto()  # the variance of GAP, by the steps' spread
    BASELINE_NOISE = enum.auto()  # the part of that which another look would meet again
    WEIGHT_2 = enum.auto()  # these three give it by the rows' scatter
    WEIGHT_2_CLIPPED = enum.auto()
    WEIGHT_2_CLIPPED_2 = enum.auto()
    EXPECTED = enum.auto()  # seconds, by the reference's mean
    TAKEN = enum.auto()
    EXPECTED_2 = enum.auto()
    EXPECTED_TAKEN = enum.auto()
    TAKEN_2 = enum.auto()
    SHIFTS = enum.auto()  # weighted, and one for each part of the load


SUMS = Sum.SHIFTS + len(USUAL_SLOPES)


def added(earlier: Evidence, later: Evidence) -> Evidence:
    """Of two looks. The error of a baseline is the same in both, so it does not average out."""
    total = earlier + later
    shared = 2 * np.sqrt(earlier[Sum.BASELINE_NOISE] * later[Sum.BASELINE_NOISE])
    total[[Sum.NOISE, Sum.BASELINE_NOISE]] += shared
    return total


class Comparison:
    """The recent steps of `count` workers."""

    def __init__(self, table: Table, count: int) -> None:
        self._table, self._count = table, count
        # A cell is all the rows of one worker and bucket.
        keys, self._cell, self._sums = _cells(table)
        self._owner, self._bucket = keys >> _BUCKET_BITS, keys & (1 << _BUCKET_BITS) - 1
        self._place = (table.window * count + table.owner) * len(PHASES) + (table.bucket & 3)
        self._means = table.sums / table.sums[_STEPS]
        self._scale = np.exp(USUAL_SLOPES @ self._means[_LOAD])

    def with_peers(self, groups: Ints, votes: Floats) -> Evidence:
        """Each against the others of its group, whose steps are weighted by their `votes`."""
        keys, shared = np.unique(
            groups[self._owner] << _BUCKET_BITS | self._bucket, return_inverse=True
        )
        vote = votes[self._owner]
        own = self._sums * vote
        own[_SQUARES] *= vote
        # The last two tell what the weighted steps are worth.
        own = np.vstack([own, own[_STEPS] * vote, np.ones_like(vote)])
        others = _totals(shared, own, len(keys)).take(shared, axis=1) - own
        steps = np.where(others[-1] > 0, others[_STEPS] ** 2 / np.maximum(others[-2], 1e-12), 0)
        return self._against(others[:-2], steps, is_fixed=False)

    def with_baselines(self, baselines: Table, chosen: Ints) -> Evidence:
        """Each against the owner in `baselines` that is `chosen` for it, or none for -1."""
        if not len(baselines.owner):
            return np.zeros((SUMS, WINDOWS, self._count, len(PHASES)))
        keys, _, sums = _cells(baselines)
        wanted = chosen[self._owner] << _BUCKET_BITS | self._bucket
        at = np.searchsorted(keys, wanted)
        at[np.append(keys, -1)[at] != wanted] = len(keys)
        found = np.pad(sums, ((0, 0), (0, 1))).take(at, axis=1)
        return self._against(found, found[_STEPS], is_fixed=True)

    def _against(self, reference: Floats, worth: Floats, *, is_fixed: bool) -> Evidence:
        """By window, worker and phase. Both arrays have a column for each cell."""
        known = worth > 0
        total = np.where(known, reference[_STEPS], np.inf)
        theirs, ours, cell = (reference / total).take(self._cell, axis=1), self._means, self._cell
        steps, share = self._table.sums[_STEPS], (worth / (worth + self._sums[_STEPS]))[cell]
        gap = (ours[_LOG] - theirs[_LOG]) * known[cell]
        clipped, pairs = np.clip(gap, -_CLIP, _CLIP), steps * share
        # By the time of both sides together, since either's alone would favour its own bad luck.
        weight = pairs * self._scale * np.exp(theirs[_LOG] + (1 - share) * clipped)
        # All the rows of a cell share the error of its reference.
        shared = np.bincount(cell, weight, len(total)) * np.abs(reference[_SQUARES]) / total**2
        noise = weight * (weight * ours[_SQUARES] / steps + shared[cell])
        expected, taken = (pairs * self._scale * side[_SECONDS] for side in (theirs, ours))
        seconds, moved = steps * ours[_SECONDS] * self._scale, weight * clipped
        columns = [
            *(seconds, seconds * known[cell], steps * known[cell], pairs),
            *(weight, weight * gap, moved, noise, weight * shared[cell] * is_fixed),
            *(weight**2, weight * moved, moved**2),
            *(expected, taken, expected**2, expected * taken, taken**2),
            *(weight * (ours[_LOAD] - theirs[_LOAD])),
        ]
        shape = WINDOWS, self._count, len(PHASES)
        return _totals(self._place, columns, int(np.prod(shape))).reshape(SUMS, *shape)


def _cells(table: Table) -> tuple[Ints, Ints, Floats]:
    keys, cell = np.unique(table.owner << _BUCKET_BITS | table.bucket, return_inverse=True)
    return keys, cell, _totals(cell, table.sums, len(keys))


def _totals(places: Ints, columns: Iterable[Floats], size: int) -> Floats:
    return np.array([np.bincount(places, column, size) for column in columns], float)


@dataclass(frozen=True)
class Figures:
    """What evidence shows, in natural logarithms. All are 0 where no step was compared."""

    sums: Evidence

    def _per(self, total: Floats, divisor: Sum) -> Floats:
        return np.asarray(total / np.maximum(self.sums[divisor], 1e-30))

    @property
    def steps(self) -> Floats:
        return self.sums[Sum.STEPS, ...]

    @property
    def coverage(self) -> Floats:
        return self._per(self.sums[Sum.COMPARED_SECONDS], Sum.SECONDS)

    @functools.cached_property
    def gap(self) -> Floats:
        """Of the typical step."""
        return self._per(self.sums[Sum.GAP], Sum.WEIGHT)

    @functools.cached_property
    def clipped(self) -> Floats:
        return self._per(self.sums[Sum.CLIPPED], Sum.WEIGHT)

    @functools.cached_property
    def mean_gap(self) -> Floats:
        """Of the summed time, stalls included."""
        ratio = self._per(self.sums[Sum.TAKEN], Sum.EXPECTED)
        return np.log(np.where(ratio > 0, ratio, 1))

    @functools.cached_property
    def margin(self) -> Floats:
        """How much more of a gap load could explain. Time grows at most as its parts do."""
        shifts = self._per(self.sums[Sum.SHIFTS :], Sum.WEIGHT)
        margin: Floats = np.maximum(shifts.max(axis=0), 0) - np.tensordot(USUAL_SLOPES, shifts, 1)
        return margin

    @property
    def error(self) -> Floats:
        """The standard error of `gap`."""
        return self._per(np.sqrt(self.sums[Sum.NOISE]), Sum.WEIGHT)

    @property
    def clipped_error(self) -> Floats:
        return self._per(np.sqrt(self._scatter(Sum.WEIGHT_2, self.clipped)), Sum.WEIGHT)

    @property
    def mean_error(self) -> Floats:
        """Of the ratio itself, not its logarithm. Stalls are few, so they may come by chance."""
        lost = self.sums[Sum.TAKEN] - self.sums[Sum.EXPECTED]
        least = _LEAST_STALL * lost * self._per(self.sums[Sum.PAIRS], Sum.STEPS)
        variance = np.maximum(self._scatter(Sum.EXPECTED_2, np.exp(self.mean_gap)), least)
        return self._per(np.sqrt(variance), Sum.EXPECTED)

    def _scatter(self, first: Sum, slope: Floats) -> Floats:
        """The sum of (y - slope * x) squared, from the sums of xx, xy and yy."""
        xx, xy, yy = self.sums[first : first + 3]
        scatter: Floats = np.maximum(yy - 2 * slope * xy + slope**2 * xx, 0)
        return scatter
