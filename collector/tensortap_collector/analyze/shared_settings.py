"""Finds the settings that set the replicas which have an issue apart from those which do not.

What it finds is a lead, and no proof of a cause.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensortap_collector.analyze.configuration import Difference, Settings, combined, table
from tensortap_collector.analyze.peers import QUORUM
from tensortap_collector.analyze.replicas import group
from tensortap_proto.stored_pb2 import Worker

_MINOR = 0.05  # A replica with less than this share of the worst one's occurrences is not odd.
_MOST = 0.9
_CHANCE = 0.01  # the most often that replicas drawn by lot may share as rare a setting
_CHANCE_IF_EXACT = 0.1  # the same, where no other replica has it
_MAX_CONFIGURATIONS = 200  # With more, nearly every replica is odd in some way.


@dataclass(frozen=True, slots=True, kw_only=True)
class ConfiguredWorker:
    """A process that sends heartbeats, or has sent them. Times are in microseconds."""

    worker: Worker
    models: Collection[str]
    settings: Settings
    pace: float  # steps a second
    started: int
    ended: float  # infinite while it lives


@dataclass(frozen=True, slots=True, kw_only=True)
class SharedSettings:
    """Settings that all the odd replicas have, and the same few others or none."""

    differences: Sequence[Difference]
    odd: int
    holders: int  # with the odd ones
    replicas: int  # that were compared
    rivals: int  # how many sets of replicas some setting marks out
    share: float  # of the occurrences, for the odd ones
    traffic: float  # the holders' share of the steps


@dataclass(frozen=True, slots=True)
class _Replica:
    kind: object  # Only replicas with the same roles and models are compared.
    settings: Settings
    workers: Collection[str]
    pace: float
    occurrences: float


def shared_settings(
    fleet: Iterable[ConfiguredWorker], occurrences: Mapping[str, float], *, sample_of: int = 0
) -> SharedSettings | None:
    """`occurrences` are by worker. If they name only some of the workers, give `sample_of`."""
    known = [one for one in _replicas(fleet, occurrences) if one.settings]
    least = max((one.occurrences for one in known), default=0) * _MINOR
    odd = [one for one in known if one.occurrences > least]
    covered = sum(occurrences.get(name, 0) for name in {w for one in odd for w in one.workers})
    if not odd or (share := covered / sum(occurrences.values())) < _MOST:
        return None
    kinds = {one.kind for one in odd}
    peers = [one for one in known if one.kind in kinds]
    # Equal configurations are one object, so the rest is about a few of those, by their ids.
    distinct = {id(one.settings): one.settings for one in peers}
    sizes = Counter(id(one.settings) for one in peers)
    if len(peers) < QUORUM or len(distinct) > _MAX_CONFIGURATIONS:
        return None

    def size(configurations: Iterable[int]) -> int:
        return sum(sizes[one] for one in configurations)

    marked = _marked_out(distinct, sizes)
    wanted = {id(one.settings) for one in odd}
    holders = min((one for one in marked if wanted <= one), key=size, default=None)
    if holders is None:
        return None
    holding = [one for one in peers if id(one.settings) in holders]
    if sum(len(one.workers) for one in holding) < _MOST * sample_of:
        return None
    # Had the issue struck as many replicas by lot, how often would they share something as rare?
    as_rare = [size(one) for one in marked if one != distinct.keys() - holders]
    ways = [math.comb(count, len(odd)) for count in as_rare if len(odd) <= count <= len(holding)]
    chance = sum(ways) / math.comb(len(peers), len(odd))
    is_exact = len(holding) == len(odd)
    if chance > (_CHANCE_IF_EXACT if is_exact else _CHANCE) and not (is_exact and len(ways) == 1):
        return None
    steps = sum(one.pace for one in peers)
    return SharedSettings(
        differences=marked[holders],
        odd=len(odd),
        holders=len(holding),
        replicas=len(peers),
        rivals=len(marked),
        share=share,
        traffic=sum(one.pace for one in holding) / steps if steps else 0,
    )


def _replicas(fleet: Iterable[ConfiguredWorker], counts: Mapping[str, float]) -> list[_Replica]:
    found = []
    for members in group(fleet, lambda one: one.worker).values():
        parts = {id(one.settings): one.settings for one in members}
        settings = combined([("", parts[key]) for key in sorted(parts)])
        kind = frozenset((one.worker.role, name) for one in members for name in ("", *one.models))
        ids = {one.worker.id for one in members}
        pace, count = max(one.pace for one in members), sum(counts.get(one, 0) for one in ids)
        found.append(_Replica(kind, settings if all(parts.values()) else {}, ids, pace, count))
    return found


def _marked_out(
    distinct: Mapping[int, Settings], sizes: Counter[int]
) -> dict[frozenset[int], list[Difference]]:
    """Each set of configurations that alone has some value, with all such values."""
    marked, keys, total = defaultdict(list), list(distinct), sizes.total()
    for name, values in sorted(table(list(distinct.values())).items()):
        # One with many values differs by nature, like a port, though the agent did not know it.
        if not 1 < len(values) <= max(2, total // 3):
            continue
        counts = {value: sum(sizes[keys[at]] for at in places) for value, places in values.items()}
        silent = total - sum(counts.values())
        for value, places in values.items():
            if silent <= total - silent - counts[value]:  # Most of the others must have a value.
                difference = Difference(name, [value], sorted(values.keys() - {value}))
                marked[frozenset(keys[at] for at in places)].append(difference)
    return dict(marked)
