"""Adds up workers' output health, and tells whether one set of answers is worse than another.

Answers are compared only with those that were decoded alike. A difference must be beyond chance,
and also beyond what traffic makes, which no number of answers would excuse.

Entropy and the acceptance of drafts raise nothing, since traffic moves them as far as faults do.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from tensortap_proto.fleet_pb2 import AnswerCounts, Outputs

_CHANCE = 1e-5  # of one comparison, before it is divided among a group's replicas
# By so many deviations, a suspect's share is taken to be lower than seen, and the others' higher.
_LOWER, _HIGHER = -2.5, 1.0
_TIMES = 4  # the others' share
_NEARLY_ALL, _FEWEST_ALONE = 0.9, 16
_DECODINGS: Mapping[int, str] = {AnswerCounts.GREEDY: "greedy ", AnswerCounts.SAMPLED: "sampled "}


class _Rule(NamedTuple):
    kind: str  # of `Counts`
    least: float  # share of such answers that counts
    against: str  # the kind that is counted among the others' answers
    most_usual: float = 1.0  # With a greater share there, the rule does not hold.
    needs_sampling: bool = False


_RULES = (
    _Rule("garbled", 0.05, against="garbled"),
    _Rule("broken", 0.6, against="broken"),
    # A model that often loops also collapses now and then, on the prompts that it finds hard.
    _Rule("broken", 0.2, against="degenerate", most_usual=0.1),
    # Under greedy decoding, the prompts alone take a sound model from few loops to nearly all.
    _Rule("degenerate", 0.2, against="degenerate", most_usual=0.1, needs_sampling=True),
)


class Counts(NamedTuple):
    judged: int = 0
    looped: int = 0
    collapsed: int = 0
    garbled: int = 0

    @property
    def broken(self) -> int:
        return self.collapsed + self.garbled

    @property
    def degenerate(self) -> int:
        return self.broken + self.looped

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(int.__add__, self, other))

    def __str__(self) -> str:
        kinds = zip(self[1:], self._fields[1:], strict=True)
        named = ", ".join(f"{count} {kind}" for count, kind in kinds if count)
        return f"{self.degenerate} of {self.judged}" + (named and f" ({named})")


@dataclass(frozen=True, slots=True)
class OutputHealth:
    """What a set of workers has answered. A share or mean is None if it is unknown."""

    by_decoding: Mapping[int, Counts]
    answers: int = 0  # with those that cannot be judged
    cut_off_share: float | None = None
    entropy: float | None = None
    acceptance: float | None = None

    @classmethod
    def of(cls, outputs: Iterable[Outputs], *, recent: bool = True, earlier: bool = True) -> Self:
        """`recent` and `earlier` choose among the judged answers."""
        outputs = list(outputs)
        by_decoding: dict[int, Counts] = {}
        for one in outputs:
            for sent in (*(one.recent if recent else ()), *(one.earlier if earlier else ())):
                counts = Counts(sent.judged, sent.looped, sent.collapsed, sent.garbled)
                if counts.judged and counts.degenerate <= counts.judged:
                    by_decoding[sent.decoding] = counts.plus(
                        by_decoding.get(sent.decoding, Counts())
                    )

        def ratio(part: str, whole: str) -> float | None:
            return _ratio(*(sum(getattr(one, name) for one in outputs) for name in (part, whole)))

        return cls(
            by_decoding,
            answers=sum(one.answers for one in outputs),
            cut_off_share=ratio("cut_off", "answers"),
            entropy=ratio("entropy_sum", "entropy_samples"),
            acceptance=ratio("accepted_tokens", "drafted_tokens"),
        )

    @property
    def counts(self) -> Counts:
        return Counts(*map(sum, zip(*self.by_decoding.values(), strict=True)))

    @property
    def judged(self) -> int:
        return self.counts.judged

    @property
    def looped(self) -> int:
        return self.counts.looped

    @property
    def collapsed(self) -> int:
        return self.counts.collapsed

    @property
    def garbled(self) -> int:
        return self.counts.garbled

    @property
    def degenerate(self) -> int:
        return self.counts.degenerate

    @property
    def degenerate_share(self) -> float | None:
        return _ratio(self.degenerate, self.judged)


def nearly_all_broken(health: OutputHealth) -> str | None:
    """The evidence, if it needs no comparison. Loops do: a small sound model may always loop."""
    counts = health.counts
    if counts.judged >= _FEWEST_ALONE and counts.broken >= _NEARLY_ALL * counts.judged:
        return f"Nearly all answers are degenerate: {counts}."
    return None


def is_suspect(health: OutputHealth) -> bool:
    """Whether enough answers are degenerate for any comparison to show it."""
    return any(_suspicions(health))


def plainly_worse(one: OutputHealth, other: OutputHealth, *, among: int = 1) -> str | None:
    """The evidence, if `one` is. `among` is how many such comparisons are made at once."""
    for decoding, rule, least_share in _suspicions(one):
        own, usual = one.by_decoding[decoding], other.by_decoding.get(decoding)
        if usual is None:
            continue
        bad, usually_bad = getattr(own, rule.kind), getattr(usual, rule.against)
        if (
            _share(usually_bad, usual.judged, _HIGHER) <= min(least_share / _TIMES, rule.most_usual)
            and _fisher(bad, own.judged, usually_bad, usual.judged) < _CHANCE / among
        ):
            return f"Degenerate {_DECODINGS.get(decoding, '')}answers: {own}, against {usual}."
    return None


def _suspicions(health: OutputHealth) -> Iterator[tuple[int, _Rule, float]]:
    """A decoding, a rule that its answers may break, and the least that their share is."""
    for decoding, counts in health.by_decoding.items():
        for rule in _RULES if counts.degenerate else ():
            share = _share(getattr(counts, rule.kind), counts.judged, _LOWER)
            if share >= rule.least and (
                decoding == AnswerCounts.SAMPLED or not rule.needs_sampling
            ):
                yield decoding, rule, share


def _share(count: int, total: int, deviations: float) -> float:
    """An end of Wilson's interval."""
    square = deviations**2
    margin = deviations * math.sqrt(count * (total - count) / total + square / 4)
    return (count + square / 2 + margin) / (total + square)


def _fisher(bad: int, total: int, other_bad: int, other_total: int) -> float:
    """A close upper bound on Fisher's exact test, for a first share that is the higher one.

    Each term of the tail is a smaller part of the one before, so a geometric series bounds it.
    """
    first = math.exp(
        _log_choose(total, bad)
        + _log_choose(other_total, other_bad)
        - _log_choose(total + other_total, bad + other_bad)
    )
    step = (total - bad) * other_bad / ((bad + 1) * (other_total - other_bad + 1))
    return first / (1 - step)


def _log_choose(total: int, count: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(count + 1) - math.lgamma(total - count + 1)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole and math.isfinite(part) else None
