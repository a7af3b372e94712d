"""Merges workers' step times, and tells how much longer one set takes than another at equal load.

Only buckets that both sets have are compared. A bucket is a range, so the two may still differ in
load. That is corrected for with the slope of time against load in the buckets nearby, and what is
not known of the slope widens the answer's interval.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensortap_proto.fleet_pb2 import StepTimes, StepWindow
from tensortap_proto.step_times import Key, Sums, decode

Summary: TypeAlias = Mapping[tuple[str, Key], Sums]  # by hardware and bucket
_Floats: TypeAlias = NDArray[np.float64]

LEAST_STEPS = 10  # that are compared, on each side
_MAX_BUCKETS = 256  # that are compared, which bounds the work
_SIGMAS = 3.0  # from a ratio to each end of its interval
# All that follow are in natural logarithms, so 0.05 is about 5%.
USUAL_SLOPES = np.array([0.4, 0.1, 0.1, 0.1])  # for the parts of a `Load`, until steps tell better
_SLOPE_DOUBT = 0.3
_LEAST_SLOPE_DOUBT = 0.1  # Padding and tiling make stairs, which the buckets nearby do not show.
_NEARBY = 0.7
_MISFIT = 0.05  # of a bucket from the line through those nearby
USUAL_SPREAD = 0.15  # of steps at one load, which counts as one more step's evidence
_LEAST_ERROR = 0.01  # Steps that follow each other are not independent.


@dataclass(frozen=True, slots=True)
class Ratio:
    """A set's time over its baseline's. Above 1 is slower."""

    factor: float  # for a typical step, which rare stalls hardly move
    low: float  # `factor` is within three standard errors of these
    high: float
    mean_factor: float  # for the summed time, stalls included, and so much noisier
    coverage: float  # the share of the set's time that was at loads which the baseline has too
    steps: int  # of the set, that were compared
    baseline_steps: int


@dataclass(frozen=True, slots=True)
class NotComparable:
    reason: str


def all_windows(times: StepTimes) -> Sequence[StepWindow]:
    return [*times.past, *times.recent]


def merge(
    workers: Iterable[StepTimes],
    windows: Callable[[StepTimes], Iterable[StepWindow]] = all_windows,
) -> Summary:
    """Add up the windows that `windows` picks of each, such as `lambda times: times.recent`."""
    merged: dict[tuple[str, Key], Sums] = {}
    for times in workers:
        for window in windows(times):
            for key, sums in filter(None, map(decode, window.buckets)):
                earlier = merged.get(place := (times.hardware, key))
                merged[place] = earlier + sums if earlier else sums
    return merged


def by_phase(summary: Summary) -> dict[str, Summary]:
    """Steps whose phase is not known are under ""."""
    phases = sorted({key.phase for _, key in summary})
    return {
        phase: {place: sums for place, sums in summary.items() if place[1].phase == phase}
        for phase in phases
    }


def graph_share(summary: Summary) -> float | None:
    """The share of steps that replayed a graph, among those where that is known."""
    graphs = sum(sums.graph_steps for sums in summary.values())
    known = graphs + sum(sums.eager_steps for sums in summary.values())
    return graphs / known if known else None


def ratio(summary: Summary, baseline: Summary) -> Ratio | NotComparable:
    """Graph and eager steps are compared with each other, since a fall to eager is a slowdown."""
    shared = [place for place in summary if place in baseline and place[0] and any(place[1].ranges)]
    shared = heapq.nlargest(_MAX_BUCKETS, shared, lambda place: summary[place].steps)
    if not shared:
        return NotComparable(_why_nothing_is_shared(summary, baseline))
    ours, theirs = _Columns(summary, shared), _Columns(baseline, shared)
    steps, baseline_steps = int(ours.steps.sum()), int(theirs.steps.sum())
    if min(steps, baseline_steps) < LEAST_STEPS:
        return NotComparable("too few steps had the same load")

    correction, doubt = _load_effect(ours, theirs, (summary, baseline))
    gaps = ours.log_seconds - theirs.log_seconds - correction
    # By the time that both spent there, and less where the correction is a guess.
    weights = np.minimum(ours.steps, theirs.steps) / (1 + (doubt / _MISFIT) ** 2)
    weights *= np.exp((ours.log_seconds + theirs.log_seconds) / 2)
    weights /= weights.sum()
    gap = weights @ gaps
    noise = weights**2 @ np.maximum(ours.variance + theirs.variance, (gaps - gap) ** 2)
    # The errors of the slopes may all lean one way, so they do not average out.
    error = math.sqrt(noise + (weights @ doubt) ** 2 + _LEAST_ERROR**2)
    expected = ours.steps @ (theirs.seconds / theirs.steps * np.exp(correction))
    return Ratio(
        factor=_exp(gap),
        low=_exp(gap - _SIGMAS * error),
        high=_exp(gap + _SIGMAS * error),
        mean_factor=float(ours.seconds.sum() / expected),
        coverage=min(float(ours.seconds.sum()) / sum(s.seconds for s in summary.values()), 1.0),
        steps=steps,
        baseline_steps=baseline_steps,
    )


class _Columns:
    """Some of a summary's buckets, with an array for each figure."""

    def __init__(self, summary: Summary, places: Sequence[tuple[str, Key]]) -> None:
        rows = [summary[place] for place in places]
        # Time follows one curve in the buckets that differ only in the amounts of their load.
        self.curves = [(where, *key[:-1], *map(bool, key.ranges)) for where, key in places]
        self.steps = np.array([row.steps for row in rows], float)
        self.seconds = np.array([row.seconds for row in rows])
        self.log_seconds = np.array([row.log_seconds for row in rows]) / self.steps
        self.log_load = np.array([row.log_load for row in rows]) / self.steps[:, None]
        squares = np.array([row.log_variance for row in rows]) * self.steps
        self.variance = (squares + USUAL_SPREAD**2) / self.steps**2  # of `log_seconds`


def _load_effect(
    ours: _Columns, theirs: _Columns, summaries: Iterable[Summary]
) -> tuple[_Floats, _Floats]:
    """For each shared bucket, what the difference in load adds to log time, and the error of that.

    The slopes are a local ridge regression. Each set has its own level, so neither's being slower
    can pass for the effect of load.
    """
    middles, shifts = (ours.log_load + theirs.log_load) / 2, ours.log_load - theirs.log_load
    precision = np.tile(np.eye(len(USUAL_SLOPES)) / _SLOPE_DOUBT**2, (len(middles), 1, 1))
    evidence = precision @ USUAL_SLOPES
    for summary in summaries:
        side = _Columns(summary, list(summary))
        numbers = {curve: number for number, curve in enumerate(side.curves)}
        curves = np.array([numbers[curve] for curve in side.curves])
        for index, middle in enumerate(middles):
            distances = np.abs(side.log_load - middle).max(axis=1)
            weights = np.exp(-(np.minimum(distances / _NEARBY, 20) ** 2) / 2)
            weights *= (curves == numbers[ours.curves[index]]) / (side.variance + _MISFIT**2)
            centred = side.log_load - weights @ side.log_load / weights.sum()
            precision[index] += (centred.T * weights) @ centred
            evidence[index] += (centred.T * weights) @ side.log_seconds
    covariance = np.linalg.inv(precision)
    effect = np.einsum("bi,bij,bj->b", shifts, covariance, evidence)
    variance = np.einsum("bi,bij,bj->b", shifts, covariance, shifts)
    variance += (_LEAST_SLOPE_DOUBT * np.abs(shifts).max(axis=1)) ** 2
    # Within a bucket, time cannot change by more than the square of the load.
    limit = 2 * np.abs(shifts).max(axis=1)
    return np.clip(effect, -limit, limit), np.sqrt(variance)


def _why_nothing_is_shared(summary: Summary, baseline: Summary) -> str:
    sides = summary, baseline
    if not all(sides):
        return "no steps were timed"
    ours, theirs = ({hardware for hardware, _ in side if hardware} for side in sides)
    if not (ours and theirs):
        return "the hardware is unknown"
    if ours.isdisjoint(theirs):
        return f"the hardware differs: {', '.join(sorted(ours))} and {', '.join(sorted(theirs))}"
    if not all(any(any(key.ranges) for _, key in side) for side in sides):
        return "the steps' load is unknown"
    return "no steps had the same load"


def _exp(power: float) -> float:
    return math.exp(min(power, 700))
