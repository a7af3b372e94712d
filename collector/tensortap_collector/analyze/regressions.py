"""The tests by which one release is plainly worse than another.

Each takes two sets of workers, and returns the evidence if the first is the worse one.

They are wide enough for a fine-tune, or another dtype or tokenizer, to pass. They were tried on
simulated fleets only.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tensortap_collector.analyze.canaries import is_finite, is_guessing
from tensortap_collector.analyze.outputs import OutputHealth, nearly_all_broken, plainly_worse
from tensortap_collector.analyze.releases import Member, by_replica, distinct
from tensortap_collector.analyze.replicas import part_of
from tensortap_proto.canaries import read_losses, read_runs
from tensortap_proto.replicas import FRONTEND

Members: TypeAlias = Sequence[Member]
Test: TypeAlias = Callable[[Members], str | None]  # of some workers, against a baseline

FEWEST_REQUESTS = 20
FEWEST_ANSWERS = 16
_SOUND_SHARE = 0.3  # of answers that are degenerate, at most
_FEWEST_FAILED = 10
_TIMES_FAILED = 5
_UNSEEN_FAILURES = 3  # A baseline with none may still have had so many by chance.
_LEAST_FAILING = 0.1  # of the latest requests
# A fine-tune or a quantisation adds up to a nat or so. Shuffled weights add 6 and more.
_EXCESS_LOSS, _TIMES_LOSS = 2.5, 2


class Failures(NamedTuple):
    failed: int
    ended: int

    def far_exceeds(self, other: "Failures") -> bool:
        if min(self.ended, other.ended) < FEWEST_REQUESTS or self.failed < _FEWEST_FAILED:
            return False
        usual = (other.failed + _UNSEEN_FAILURES) / (other.ended + _UNSEEN_FAILURES)
        return self.failed / self.ended >= _TIMES_FAILED * usual

    def seldom_succeeds(self, other: "Failures") -> bool:
        """For a baseline that fails too often for any rate to be several times its own."""
        theirs, ours = (Failures(one.ended - one.failed, one.ended) for one in (other, self))
        return theirs.far_exceeds(ours)

    def __str__(self) -> str:
        return f"{self.failed:,} of {self.ended:,}"


def failures(members: Members, *, recent: bool = False) -> Failures:
    """A replica's front ends and each of its ranks count the same requests, so one part speaks.

    That is the part which saw the most fail, since a NaN fails a request only on the ranks.
    """
    speakers: list[Member] = []
    for replica in by_replica(members):
        parts = defaultdict(list)
        for one in replica:
            parts[FRONTEND if one.worker.role == FRONTEND else part_of(one.worker)].append(one)
        speakers += max(parts.values(), key=lambda part: _sum(part, recent))
    return _sum(distinct(speakers), recent)


def _sum(members: Iterable[Member], recent: bool) -> Failures:
    counts = (one.model.requests for one in members)
    pairs = [(c.recent_failed, c.recent) if recent else (c.failed, c.ended) for c in counts]
    return Failures(sum(min(pair) for pair in pairs), sum(ended for _, ended in pairs))


def has_failed_more(baseline: Members) -> Test:
    usual = failures(baseline)

    def test(members: Members) -> str | None:
        own = failures(members)
        is_worse = own.far_exceeds(usual) or own.seldom_succeeds(usual)
        return f"Failed requests: {own}, against {usual}." if is_worse else None

    return test


def still_fails_more(baseline: Members) -> Test:
    """In the latest requests too: an outage that both meet is lost in the totals of an old one."""
    in_all, usual = has_failed_more(baseline), failures(baseline, recent=True)

    def test(members: Members) -> str | None:
        own = failures(members, recent=True)
        is_failing = own.failed >= _LEAST_FAILING * own.ended and own.far_exceeds(usual)
        return in_all(members) if is_failing else None

    return test


def output_health(members: Members) -> OutputHealth:
    return OutputHealth.of(one.model.outputs for one in members)


def degenerates_more(baseline: Members) -> Test:
    usual = output_health(baseline)
    is_sound = usual.judged >= FEWEST_ANSWERS and usual.degenerate < _SOUND_SHARE * usual.judged

    def test(members: Members) -> str | None:
        own = output_health(members)  # Only the second also holds if they are decoded otherwise.
        return plainly_worse(own, usual) or (nearly_all_broken(own) if is_sound else None)

    return test


def losses(members: Members) -> dict[int, float]:
    """The median loss for each canary input. Another tokenizer makes another input and loss."""
    found = defaultdict(list)
    for one in members:
        latest = [loss for loss in read_losses(one.model.canary)[-2:] if loss is not None]
        if latest and not one.model.weights.updating and all(map(math.isfinite, latest)):
            found[one.model.canary.input].append(min(latest))
    return {key: statistics.median(values) for key, values in found.items()}


def has_higher_loss(baseline: Members) -> Test:
    usual = losses(baseline)

    def test(members: Members) -> str | None:
        for key, loss in losses(members).items():
            if key in usual and loss >= max(usual[key] + _EXCESS_LOSS, _TIMES_LOSS * usual[key]):
                return f"Loss on the canary's text: {loss:.2f}, against {usual[key]:.2f}."
        return None

    return test


def has_worse_canary(baseline: Members) -> Test:
    """Also by what needs no equal input, and is the canary detector's to report."""

    def breakdown(members: Members) -> str | None:
        for one in members:
            for run in read_runs(one.model.canary)[-1:]:
                if not is_finite(run):
                    return "The canary's result has a NaN or an Inf."
                if is_guessing(one.model, run.loss, one.settings):
                    return f"Loss on the canary's text: {run.loss:.2f}, which is near guessing."
        return None

    by_loss, is_sound = has_higher_loss(baseline), not culprits(baseline, breakdown).are_most
    return lambda members: by_loss(members) or (breakdown(members) if is_sound else None)


class Culprits(NamedTuple):
    """The replicas that fail a test, each with its evidence."""

    found: Sequence[tuple[Members, str]]
    replicas: int  # in all

    @property
    def are_most(self) -> bool:
        """Only then is the fault the release's, and not a replica's."""
        return 2 * len(self.found) > self.replicas


def culprits(members: Members, test: Test) -> Culprits:
    replicas = by_replica(members)
    return Culprits([(one, found) for one in replicas if (found := test(one))], len(replicas))
