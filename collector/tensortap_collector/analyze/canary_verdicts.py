"""Decides whose canary is wrong: by its own first run, by its peers, or by its loss alone."""

import enum
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensortap_collector.analyze import canaries
from tensortap_collector.analyze.canaries import Comparison, Tolerance
from tensortap_collector.analyze.configuration import Settings, in_words, shared_by
from tensortap_collector.analyze.variants import Lists
from tensortap_proto.canaries import Run, read_runs
from tensortap_proto.fleet_pb2 import Model
from tensortap_proto.stored_pb2 import Worker

_MAX_SIDES = 8  # Each canary is compared with one of each, so the cost is linear.
_MAX_DIGESTS = 64
_CLEAR_LOSS = 0.3  # Damage does not lower a working model's loss by this much.
_EARLIER_MILLIS = 60_000


class Basis(enum.StrEnum):
    """What a canary is held against."""

    PAST = "first run"
    PEERS = "peers"
    LOSS = "loss"


class State(enum.StrEnum):
    SOUND = "sound"
    WRONG = "wrong"
    UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False, kw_only=True)
class Subject:
    """One model of one live worker, whose canary has run."""

    worker: Worker
    model: Model
    settings: Settings
    silence_millis: int  # since its heartbeat
    is_checksummed: bool  # its digest covers all its weights

    @functools.cached_property
    def runs(self) -> list[Run]:
        """The first two and the latest two, which at the start are the same."""
        return read_runs(self.model.canary)

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        return canaries.tolerance_of(self.model.canary, self.settings)

    @property
    def age_millis(self) -> int:
        """Of its first run."""
        return self.runs[0].age_millis + self.silence_millis

    @property
    def idle_millis(self) -> int:
        """Since its latest run."""
        return self.runs[-1].age_millis + self.silence_millis

    @property
    def build(self) -> Hashable:
        return self.model.version, self.worker.service_version, frozenset(self.settings.items())


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    reason: str  # sentences, with the figures
    basis: Basis | None = None  # if it is wrong
    layer: str = ""  # the first that differs, if that is certain
    seen_in: str = ""  # the first beyond the tolerance


class _Side(NamedTuple):
    """Canaries that agree with the first of them, and with the first of no other side."""

    members: list[Subject]

    @property
    def run(self) -> Run:
        return self.members[0].runs[-1]


def digests_to_read(subjects: Iterable[Subject]) -> set[int]:
    """Those whose lists may show equal weights with other buffers. In a uniform fleet, none."""
    groups: dict[Hashable, set[int]] = defaultdict(set)
    for one in subjects:
        if one.model.weights.digest:
            groups[_claim(one)].add(one.model.weights.digest)
    return {one for group in groups.values() if 1 < len(group) <= _MAX_DIGESTS for one in group}


def judge(subjects: Iterable[Subject], lists: Lists) -> dict[Subject, Verdict]:
    # Without buffers, since a wrong setting shows in a table that is computed from it.
    weights = {
        digest: hash(tuple(one.checksum for one in listed if not one.buffer_form))
        for digest, listed in lists.items()
    }
    groups: dict[Hashable, list[Subject]] = defaultdict(list)
    for one in subjects:
        digest, labels = one.model.weights.digest, (one.model.version, one.model.weights.revision)
        is_known = digest or any(labels)  # Else nothing says that two hold one checkpoint.
        held = weights.get(digest, digest), () if one.is_checksummed else labels
        groups[(_claim(one), held) if is_known else one].append(one)
    return {one: verdict for group in groups.values() for one, verdict in _judge(group)}


def _claim(subject: Subject) -> Hashable:
    model, weights = subject.model, subject.model.weights
    return subject.worker.service, model.name, model.canary.input, weights.shard, weights.layout


def _judge(group: Sequence[Subject]) -> Iterator[tuple[Subject, Verdict]]:
    """All of them have equal weights."""
    pasts = {one: _against_past(one) for one in group}
    steady = [one for one in group if pasts[one].verdict != "differs"]
    vote = _Vote(steady) if steady else None
    for one, past in pasts.items():
        if past.verdict != "differs":
            verdict = vote.verdict(one) if vote else None
        elif vote and vote.confirms(one):
            verdict = Verdict(
                State.SOUND, "It agrees with its peers, though its first run did not."
            )
        else:
            verdict = _wrong(Basis.PAST, "its own first run", past, one.runs[-1], one.runs[0])
        if verdict is None or verdict.state is not State.WRONG:
            verdict = _by_loss(one) or verdict or _alone(past)
        yield one, verdict


def _against_past(subject: Subject) -> Comparison:
    runs = subject.runs
    if len(runs) < 3:
        return Comparison("not comparable", "it has run only at its start")
    return canaries.compare(runs[-2:], runs[0], subject.tolerance, runs[:2])


def _by_loss(subject: Subject) -> Verdict | None:
    model, latest = subject.model, subject.runs[-2:]
    if not all(canaries.is_guessing(model, run.loss, subject.settings) for run in latest):
        return None
    reason = (
        f"Its loss on plain English is {latest[-1].loss:.1f}. Guessing gives "
        f"{math.log(model.canary.vocabulary):.1f}, and a working model about 2 to 4."
    )
    return Verdict(State.WRONG, reason, Basis.LOSS)


def _alone(past: Comparison) -> Verdict:
    lonely = "No peer that is known to have equal weights can be compared with it."
    if past.verdict == "same":
        return Verdict(State.SOUND, f"It agrees with its first run. {lonely}")
    return Verdict(State.UNKNOWN, f"{past.reason.capitalize()}. {lonely}")


def _wrong(basis: Basis, against: str, found: Comparison, run: Run, reference: Run) -> Verdict:
    reason = f"Against {against}, {found.reason}."
    if run.loss is not None and reference.loss is not None:
        reason += f" Its loss is {run.loss:.2f}, against {reference.loss:.2f}."
    return Verdict(State.WRONG, reason, basis, found.layer, found.seen_in)


class _Vote:
    """Sorts canaries into sides that agree, and finds the side that is right."""

    def __init__(self, voters: Sequence[Subject]) -> None:
        # The median's, so that a fault that is noise does not widen its own tolerance.
        pairs = sorted((one.runs[:2] for one in voters), key=canaries.noise_of)
        self._noise = pairs[(len(pairs) - 1) // 2]
        self._known: dict[tuple[Subject, Subject], Comparison] = {}
        self._leaders: list[Subject] = []
        # The most exact first, since a coarse one can agree with two that differ.
        for one in sorted(voters, key=lambda one: (one.tolerance, -len(one.runs[-1].sketches))):
            if len(self._leaders) < _MAX_SIDES and not self._agreeing(one):
                self._leaders.append(one)
        self._sides = {leader: _Side([leader]) for leader in self._leaders}
        self._side_of = dict(self._sides)
        strays = 0
        for one in (one for one in voters if one not in self._sides):
            agreeing = self._agreeing(one)
            strays += not agreeing
            if len(agreeing) == 1:
                self._side_of[one] = self._sides[agreeing[0]]
                self._side_of[one].members.append(one)
        self._right = self._choose(len(self._side_of) + strays)
        self._about: dict[Subject, str] = {}

    def confirms(self, subject: Subject) -> bool:
        if self._right is None or len(self._right.members) < 2:
            return False
        return self._compare(subject, self._right.members[0]).verdict == "same"

    def verdict(self, subject: Subject) -> Verdict | None:
        """None if there is nobody to compare it with."""
        side, right = self._side_of.get(subject), self._right
        if right is None or (side is right and len(right.members) == 1):
            others = (self._compare(subject, one) for one in self._leaders if one is not subject)
            found = next((one for one in others if one.verdict == "differs"), None)
            if found and right is None:
                reason = f"Against a peer, {found.reason}. Nothing tells which of them is wrong."
                return Verdict(State.UNKNOWN, reason)
            lower = Verdict(State.SOUND, "Its loss is lower than that of a peer that differs.")
            return lower if found else None
        if side is right:
            return Verdict(State.SOUND, f"It agrees with {_peers(len(right.members) - 1)}.")
        found, against = self._compare(subject, right.members[0]), _peers(len(right.members))
        if found.verdict == "not comparable":
            return None
        if found.verdict == "same":
            return Verdict(State.SOUND, f"It agrees with {against}.")
        wrong = _wrong(Basis.PEERS, against, found, subject.runs[-1], right.run)
        return replace(wrong, reason=wrong.reason + self._settings_of(side, right))

    def _agreeing(self, subject: Subject) -> list[Subject]:
        return [one for one in self._leaders if self._compare(subject, one).verdict == "same"]

    def _compare(self, subject: Subject, leader: Subject) -> Comparison:
        if (subject, leader) not in self._known:
            tolerance = max(subject.tolerance, leader.tolerance)
            if subject.worker.gpu_model != leader.worker.gpu_model:
                tolerance = max(tolerance, canaries.TF32)  # which a kernel may use unasked
            found = canaries.compare(subject.runs[-2:], leader.runs[-1], tolerance, self._noise)
            self._known[subject, leader] = found
        return self._known[subject, leader]

    def _choose(self, votes: int) -> _Side | None:
        """The side whose loss is clearly the lowest, or else the majority."""
        sides = sorted(self._sides.values(), key=lambda side: -len(side.members))
        losses = [side.run.loss for side in sides if side.run.loss is not None]
        best = min(filter(math.isfinite, losses), default=math.inf)
        if len(losses) == len(sides) and canaries.is_working(sides[0].members[0].model, best):
            close = [s for s, loss in zip(sides, losses, strict=True) if loss <= best + _CLEAR_LOSS]
            votes -= sum(len(side.members) for side in sides if side not in close)
            sides = close
        largest, *others = sides
        if 2 * len(largest.members) <= votes or any(_replaces(largest, one) for one in others):
            return None
        return largest

    def _settings_of(self, odd: _Side | None, right: _Side) -> str:
        """A sentence on what sets a side apart, which is worked out once for all its members."""
        if odd is None:
            return ""
        if (leader := odd.members[0]) not in self._about:
            apart = shared_by(*(list(map(_labelled, side.members)) for side in (odd, right)))
            self._about[leader] = f" Unlike them, it has {in_words(apart)}." if apart else ""
        return self._about[leader]


def _replaces(new: _Side, old: _Side) -> bool:
    """A later build that has become the majority is not right for that."""
    lead = min(one.age_millis for one in old.members) - max(one.age_millis for one in new.members)
    if lead <= _EARLIER_MILLIS:
        return False
    return {one.build for one in new.members}.isdisjoint(one.build for one in old.members)


def _labelled(subject: Subject) -> Settings:
    labels = {"version": subject.model.version, "service version": subject.worker.service_version}
    return {**subject.settings, **{name: value for name, value in labels.items() if value}}


def _peers(count: int) -> str:
    return f"{count:,} {'peer' if count == 1 else 'peers'} with equal weights"
