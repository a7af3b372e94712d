"""Says why a worker's steps take longer than a baseline's, as far as its agent saw.

Every process collects garbage and waits for a CPU now and then. So a cause is named only for what
it costs beyond the baseline, and only if that is a real part of the slowdown.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensortap_collector.analyze.step_times import Ratio, Summary, merge, ratio
from tensortap_proto.fleet_pb2 import StepTimes, StepWindow
from tensortap_proto.stalls import CAUSES, DESCRIPTIONS, Cause, log_factors
from tensortap_proto.step_times import Sums

EAGER = "eager"

_REAL_PART = 1 / 3  # of a slowdown, in logarithms
_LEAST_FACTOR = 1.1  # that is worth explaining
_TYPICAL_FACTOR = 1.2  # From here the typical step is slow, which no rare stall can explain.
_LEAST_FALL = 0.25  # in the share of a bucket's steps that replay a graph
_LEAST_PREEMPTIONS, _MORE_PREEMPTIONS = 5, 3  # in all, and times the baseline's rate
_LEAST_GIL_SHARE = 0.1  # of steps' time, from which the holder's stack is shown
_MAX_BASELINE = 24  # windows, which bounds the work
_MAX_STACKS, _MAX_FRAMES, _MAX_TEXT = 4, 16, 200


@dataclass(frozen=True, slots=True)
class Explanation:
    cause: str  # a `Cause`, or EAGER
    part: float  # of the slowdown, up to 1
    sentence: str


def explain(windows: Sequence[StepWindow], baseline: Sequence[StepWindow]) -> list[Explanation]:
    """The causes of one worker's slowdown, the largest first, or none if they are unknown.

    The baseline is its peers' windows, on the same hardware, or its own earlier ones.
    """
    baseline = baseline[:_MAX_BASELINE]
    ours, theirs = (merge([StepTimes(hardware="alike", recent=one)]) for one in (windows, baseline))
    slowdown = ratio(ours, theirs)
    if (
        not isinstance(slowdown, Ratio)
        or max(slowdown.factor, slowdown.mean_factor) < _LEAST_FACTOR
    ):
        return []
    found = _stalls(_Losses(windows), _Losses(baseline), slowdown)
    found += _fall_to_eager(ours, theirs, unexplained=1 - sum(one.part for one in found))
    return sorted((one for one in found if one.part >= _REAL_PART), key=lambda one: -one.part)


def preemptions(windows: Sequence[StepWindow], baseline: Sequence[StepWindow]) -> str:
    """A sentence if they stand out. They delay requests, but lengthen no step at a given load."""
    ours, theirs = (sum(one.preemptions for one in side) for side in (windows, baseline))
    millis, their_millis = (sum(one.millis for one in side) for side in (windows, baseline))
    expected = theirs * millis / their_millis if their_millis else math.inf
    if ours < max(_LEAST_PREEMPTIONS, _MORE_PREEMPTIONS * expected):
        return ""
    return (
        f"Its engine also preempted {ours:,} requests in {millis / 1000:.0f} s, against "
        f"{expected:,.0f} in the baseline. Those waited, and were computed again."
    )


def stacks(times: StepTimes) -> str:
    """Where the worker's recent steps were found, or "" if none was sampled."""
    shown, losses = [], _Losses(times.recent)
    is_contended = losses.seconds and losses.share(Cause.GIL) >= _LEAST_GIL_SHARE
    for stack in times.stacks[:_MAX_STACKS]:
        title = f"{stack.samples} of {times.stack_samples} samples of its steps"
        if stack.gil_holder:
            if not is_contended:
                continue
            title = f"Thread {stack.gil_holder[:_MAX_TEXT]}, the busiest while the GIL was held"
        frames = (f"  {frame[:_MAX_TEXT]}" for frame in reversed(stack.frames[:_MAX_FRAMES]))
        shown.append("\n".join([f"{title} (most recent call last):", *frames]))
    return "\n".join(shown)


class _Losses:
    """Some windows' stalls, added up. A window that no agent would send is left out."""

    def __init__(self, windows: Sequence[StepWindow]) -> None:
        self.seconds = 0.0
        self._lost: dict[str, float] = defaultdict(float)
        self._logs: dict[str, float] = defaultdict(float)
        for window in filter(_is_believable, windows):
            self.seconds += window.examined_seconds
            for stall in window.stalls:
                self._lost[stall.cause] += stall.seconds
                self._logs[stall.cause] += stall.log_seconds

    def share(self, cause: Cause) -> float:
        return self._lost[cause] / self.seconds

    def log_factor(self, cause: Cause, *, typical: bool) -> float:
        """How much the cause lengthens a typical step, or else the summed time."""
        if typical:
            return self._logs[cause] / (self.seconds - sum(self._lost.values()))
        return log_factors(self.seconds, {one: self._lost[one] for one in CAUSES}).get(cause, 0.0)


def _is_believable(window: StepWindow) -> bool:
    stalls = window.stalls
    figures = (figure for stall in stalls for figure in (stall.seconds, stall.log_seconds))
    lost = sum(stall.seconds for stall in stalls)
    return all(0 <= one < 1e9 for one in figures) and lost * 1.0001 < window.examined_seconds < 1e9


def _stalls(ours: _Losses, theirs: _Losses, slowdown: Ratio) -> list[Explanation]:
    typical = slowdown.factor >= _TYPICAL_FACTOR
    factor = slowdown.factor if typical else slowdown.mean_factor
    if not (ours.seconds and theirs.seconds and factor >= _LEAST_FACTOR):
        return []
    found = []
    for cause in CAUSES:
        more = ours.log_factor(cause, typical=typical) - theirs.log_factor(cause, typical=typical)
        if more > 0 and ours.share(cause) > theirs.share(cause):
            part = min(more / math.log(factor), 1.0)
            sentence = (
                f"Its steps lost {ours.share(cause):.0%} of their time to {DESCRIPTIONS[cause]}, "
                f"against {theirs.share(cause):.0%} in the baseline: about {part:.0%} of the "
                "slowdown."
            )
            found.append(Explanation(cause, part, sentence))
    return found


def _fall_to_eager(ours: Summary, theirs: Summary, *, unexplained: float) -> list[Explanation]:
    """Its part is the extra time at the loads that lost their graphs, unless stalls explain it."""
    extra = extra_fallen = 0.0
    eager = steps = their_eager = their_steps = 0
    for place in ours.keys() & theirs.keys():
        one, other = ours[place], theirs[place]
        more = max(one.seconds - one.steps * other.seconds / other.steps, 0.0)
        extra += more
        if min(one.eager_steps / one.steps, _fall(one, other)) >= _LEAST_FALL:
            extra_fallen += more
            eager, steps = eager + one.eager_steps, steps + one.steps
            their_eager += other.steps - other.graph_steps
            their_steps += other.steps
    if not extra_fallen:
        return []
    sentence = (
        f"It fell from graphs to eager: {eager / steps:.0%} of its slow steps ran with no graph, "
        f"against {their_eager / their_steps:.0%} at the same loads in the baseline."
    )
    return [Explanation(EAGER, min(extra_fallen / extra, unexplained), sentence)]


def _fall(ours: Sums, theirs: Sums) -> float:
    return theirs.graph_steps / theirs.steps - ours.graph_steps / ours.steps
