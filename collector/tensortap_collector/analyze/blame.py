"""Compares where an issue happens with what the live fleet consists of.

The culprit is the value, or the few values, whose share of the occurrences most exceeds their share
of the replicas, where chance does not explain that. A period's occurrences are set against the
fleet as it is now. A service with a worker that sends no heartbeats is taken to have even traffic.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensortap_collector.analyze.configuration import MAX_NAMED, Difference, in_words
from tensortap_collector.analyze.replicas import COUNTED_ONCE
from tensortap_collector.analyze.shared_settings import (
    ConfiguredWorker,
    SharedSettings,
    shared_settings,
)
from tensortap_proto.issue_kinds import VERDICTS

# In order of preference where they explain an issue equally well: a host outlasts its workers.
_NOUNS = {
    "host": "host",
    "gpu": "GPU",
    "replica": "replica",
    "pod": "pod",
    "worker": "worker",
    "service_version": "service version",
    "model_version": "model version",
    "gpu_driver": "driver",
    "gpu_model": "GPU model",
    "rank": "rank",
}
_PASSING = ("replica", "worker")  # They get new ids when they restart.

_ALL = 1 - 1e-9  # as a sum of shares
_MOST = 0.9
_MAX_CULPRITS = 3
_MIN_SHARE = 0.5  # of the occurrences, for the culprits together
_MIN_EXCESS = 0.3  # over their share of the fleet
_COST_OF_A_NAME = 0.1  # of excess: one host is a better answer than two of its GPUs
_LOPSIDED = 0.15  # A share of the traffic so far above that of the fleet takes its place.
_MIN_ODDS = 2  # that a step fails on such a culprit, against elsewhere
_CHANCE = 0.01  # the most often that luck may single out a value of one dimension


@dataclass(frozen=True, slots=True, kw_only=True)
class Spread:
    """How a population, of occurrences or of a fleet, divides along each dimension."""

    total: int
    counts: Mapping[str, Mapping[str, float]]
    reports: int = 0  # of occurrences: more than `total` where ranks have shared some
    traffic: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # shares of steps
    is_part: bool = False  # of an issue's occurrences, whose workers are too many to count
    parts: Mapping[str, str] = field(default_factory=dict)  # by worker: "rank 1 of REPLICA"

    @property
    def unit(self) -> str:
        """What a fleet consists of, to people."""
        return "replica" if "replica" in self.counts else "worker"


@dataclass(frozen=True, slots=True)
class Culprit:
    dimension: str
    values: Sequence[str]
    share: float  # of the occurrences
    fleet_share: float  # of the live replicas


@dataclass(frozen=True, slots=True)
class Blame:
    sentence: str
    culprit: Culprit | None = None
    settings: Sequence[Difference] = ()  # that set the replicas which have the issue apart


def blame(
    occurrences: Spread,
    fleet: Spread,
    *,
    kind: str,
    workers: int,
    configured: Sequence[ConfiguredWorker] = (),
) -> Blame:
    """`workers` is how many had the issue, and `configured` are those that could have had it."""
    verdict = kind in VERDICTS  # a culprit that has all of those needs no more evidence
    place = _place(occurrences, fleet, verdict, workers)
    counts = occurrences.counts.get("worker", {})
    is_sample = sum(counts.values()) < _MOST * (occurrences.reports or occurrences.total)
    shared = shared_settings(configured, counts, sample_of=workers if is_sample else 0)
    if shared is None:
        return place
    names = [f"{one.name}={one.ours[0]}" for one in shared.differences]
    suspect = Culprit("setting", names, shared.share, shared.holders / shared.replicas)
    if not (verdict or _stands_out(suspect, shared, occurrences)):
        return place
    if shared.holders > shared.odd and place.culprit and _explains_more(place.culprit, suspect):
        return place
    sentence = _what_they_share(shared, fleet.unit, is_all=shared.share > _ALL and not is_sample)
    if shared.odd == 1 or (place.culprit and place.culprit.share >= _MOST):
        return Blame(f"{place.sentence}. {sentence}", place.culprit, shared.differences)
    return Blame(sentence, suspect if len(names) <= MAX_NAMED else None, shared.differences)


def _stands_out(suspect: Culprit, shared: SharedSettings, occurrences: Spread) -> bool:
    """The test of any other dimension, whose values are the sets that settings mark out."""
    peers = Spread(
        total=shared.replicas,
        counts={"setting": dict.fromkeys(map(str, range(shared.rivals)), 0)},
        traffic={"setting": {"0": shared.traffic}},
    )
    return suspect.share - suspect.fleet_share >= _MIN_EXCESS and _beyond_chance(
        replace(suspect, values=["0"]), occurrences, peers
    )


def _explains_more(place: Culprit, setting: Culprit) -> bool:
    """The workers of a bad host or version share its settings with many that are sound."""
    is_narrower = place.share >= _MOST and place.fleet_share < setting.fleet_share
    return is_narrower and place.dimension not in _PASSING


def _what_they_share(shared: SharedSettings, unit: str, *, is_all: bool) -> str:
    most, others = "" if is_all else " most", shared.replicas - shared.odd
    who = f"The {unit} that has it{most} runs with"
    if shared.odd > 1:
        who = f"The {shared.odd:,} {unit}s that have it{most} share"
    rest = f"unlike the other {others:,}" if others > 1 else "unlike the other one"
    if alike := shared.holders - shared.odd:
        rest = f"like only {alike:,} of the other {others:,}"
    return f"{who} {in_words(shared.differences)}, {rest}"


def _place(occurrences: Spread, fleet: Spread, verdict: bool, workers: int) -> Blame:
    dimensions = sorted(_NOUNS, key=lambda name: not (verdict and name == "worker"))
    candidates = [
        candidate
        for dimension in dimensions
        for candidate in _candidates(dimension, occurrences, fleet)
        if (verdict and candidate.share > _ALL) or _beyond_chance(candidate, occurrences, fleet)
    ]
    if not candidates:
        return Blame(_without_culprit(occurrences, fleet, workers))
    culprit = max(candidates, key=_merit)
    if verdict and workers == 1:  # its host explains no more, even if that has left the fleet
        culprit = candidates[0]
    return Blame(_accusation(culprit, fleet), culprit)


def _candidates(dimension: str, occurrences: Spread, fleet: Spread) -> Iterator[Culprit]:
    """The most overrepresented value, then the two most, and so on."""
    if not (live := fleet.counts.get(dimension)) or not occurrences.total:
        return
    counts = occurrences.counts.get(dimension, {})
    if dimension == "host" and counts and counts == occurrences.counts.get("pod"):
        return  # In a pod, the host's name is the pod's.
    total = occurrences.total if dimension in COUNTED_ONCE else occurrences.reports
    shares = [
        (value, count / (total or occurrences.total), live.get(value, 0) / fleet.total)
        for value, count in counts.items()
    ]
    shares.sort(key=lambda row: (row[2] - row[1], row[0]))
    for size in range(1, min(len(shares), _MAX_CULPRITS) + 1):
        values, of_issue, of_fleet = zip(*shares[:size], strict=True)
        share, fleet_share = min(sum(of_issue), 1), min(sum(of_fleet), 1)
        # After a restart, being gone does not set some apart from others.
        runner_up = shares[size][1] if size < len(shares) else 0
        if dimension in _PASSING and not of_fleet[-1] and runner_up > of_issue[-1] / 2:
            continue
        if share > _MIN_SHARE and share - fleet_share >= _MIN_EXCESS:
            yield Culprit(dimension, values, share, fleet_share)


def _beyond_chance(culprit: Culprit, occurrences: Spread, fleet: Spread) -> bool:
    """Chernoff's bound for occurrences that fall on workers at random, over all the choices."""
    share = culprit.share
    expected = max(culprit.fleet_share, len(culprit.values) / (fleet.total + len(culprit.values)))
    shares = fleet.traffic.get(culprit.dimension, {})
    traffic = min(sum(shares.get(value, 0) for value in culprit.values), 1)
    if traffic >= culprit.fleet_share + _LOPSIDED:  # Who does most of the work has most errors.
        if traffic > _ALL or share * (1 - traffic) < _MIN_ODDS * traffic * (1 - share):
            return False
        expected = max(expected, traffic)
    if share <= expected:
        return False
    divergence = share * math.log(share / expected)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - expected))
    choices = len(culprit.values) * math.log(len(fleet.counts[culprit.dimension]))
    return occurrences.total * divergence >= choices - math.log(_CHANCE)


def _merit(culprit: Culprit) -> float:
    return round(culprit.share - culprit.fleet_share - _COST_OF_A_NAME * len(culprit.values), 9)


def _accusation(culprit: Culprit, fleet: Spread) -> str:
    dimension, units = culprit.dimension, f"{fleet.unit}s"
    *others, last = (
        _with_part(value, fleet) if dimension == "worker" else value for value in culprit.values
    )
    noun = _NOUNS[dimension]
    names = f"{noun}s {', '.join(others)} and {last}" if others else f"{noun} {last}"
    if dimension in (*_PASSING, "pod") and culprit.fleet_share:
        clause = f"out of {_live(fleet)}"
    elif dimension in _PASSING:
        clause = f"which {'are' if others else 'is'} no longer live"
    elif culprit.fleet_share:
        clause = f"which run{'' if others else 's'} {_percent(culprit.fleet_share)} of the {units}"
    else:
        clause = f"which run{'' if others else 's'} none of the live {units}"
    return f"{_percent(culprit.share)} on {names}, {clause}"


def _without_culprit(occurrences: Spread, fleet: Spread, workers: int) -> str:
    names, replicas = list(occurrences.counts.get("worker", ())), occurrences.counts.get("replica")
    has_replicas = replicas is not None and sum(replicas.values()) >= occurrences.total
    affected = len(replicas) if replicas and has_replicas else workers
    if workers == len(names) == 1:
        where = f"Only on worker {_with_part(names[0], fleet)}"
    elif replicas and has_replicas:
        where = f"On {affected:,} replicas" if affected > 1 else f"Only on replica {min(replicas)}"
    else:
        where = f"On {'up to ' if occurrences.is_part else ''}{workers:,} workers"
    if not fleet.total:
        return f"{where}; there is no live worker to compare with"
    if affected == 1:
        return f"{where} so far, with {_live(fleet)} in the service"
    live = f"{fleet.total:,} live" if has_replicas == (fleet.unit == "replica") else _live(fleet)
    return f"{where}, with {live}; no host, GPU or version stands out"


def _with_part(worker: str, fleet: Spread) -> str:
    return f"{worker} ({fleet.parts[worker]})" if worker in fleet.parts else worker


def _live(fleet: Spread) -> str:
    noun = "replica" if fleet.unit == "replica" else "live worker"
    return f"{fleet.total:,} {noun}{'' if fleet.total == 1 else 's'}"


def _percent(share: float) -> str:
    """Never rounded to none or to all."""
    if share < 0.01:
        return f"{share * 100:.1g}%"
    return f"{min(round(share * 100), 100 if share > _ALL else 99)}%"
