"""Counts what a service's live fleet consists of, to compare with where an issue happens."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tensortap_collector.analyze.blame import Spread
from tensortap_collector.analyze.occurrences import worker_dimensions
from tensortap_collector.analyze.replicas import group, part_of, runs_model
from tensortap_collector.analyze.shared_settings import ConfiguredWorker
from tensortap_proto.stored_pb2 import Worker

_Value = tuple[str, str]  # a dimension, and a value of it


class LiveWorker(NamedTuple):
    worker: Worker
    versions: Collection[str]  # of its models
    pace: float  # steps a second, or NaN if it sends no heartbeats

    def values(self) -> list[_Value]:
        held = (("model_version", version) for version in self.versions)
        return [pair for pair in (*worker_dimensions(self.worker), *held) if pair[1]]


class Census(NamedTuple):
    workers: Spread
    replicas: Spread  # Each counts as one, however many workers it has.
    configured: Sequence[ConfiguredWorker] = ()  # also the latest of those that have ended


def take_census(workers: Iterable[LiveWorker]) -> Census:
    live = list(workers)
    replicas = group(live, lambda one: one.worker).values()
    weights: dict[_Value, float] = defaultdict(float)
    paces: dict[_Value, float] = defaultdict(float)
    total_pace = 0.0
    for members in replicas:
        pace = max((one.pace for one in members if runs_model(one.worker)), default=0.0)
        total_pace += pace
        for value, share in _shares(members).items():
            weights[value] += share
            paces[value] += share * pace
    # The total is NaN if any replica sends no heartbeats.
    traffic = {value: pace / total_pace for value, pace in paces.items() if total_pace > 0}
    parts = {
        one.worker.id: f"{part} of {one.worker.replica}"
        for one in live
        if (part := part_of(one.worker))
    }
    heads = Counter(value for one in live for value in one.values())
    return Census(
        Spread(total=len(live), counts=_nested(heads.items())),
        Spread(
            total=len(replicas),
            counts=_nested(weights.items()),
            traffic=_nested(traffic.items()),
            parts=parts,
        ),
    )


def _shares(members: Sequence[LiveWorker]) -> dict[_Value, float]:
    """Each value's share of the replica's ranks, or, if none has it, of the role that does.

    So a front end, which has errors of its own, stands against the other replicas' front ends.
    """
    by_role = defaultdict(list)
    for one in sorted(members, key=lambda one: runs_model(one.worker)):
        by_role[one.worker.role].append(one)
    shares: dict[_Value, float] = {}
    for alike in by_role.values():
        counts = Counter(value for one in alike for value in one.values())
        shares |= {value: count / len(alike) for value, count in counts.items()}
    return shares


def _nested(counts: Iterable[tuple[_Value, float]]) -> dict[str, dict[str, float]]:
    nested: dict[str, dict[str, float]] = defaultdict(dict)
    for (dimension, value), count in counts:
        nested[dimension][value] = count
    return dict(nested)
