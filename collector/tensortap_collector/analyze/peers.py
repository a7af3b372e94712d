"""Groups replicas into peers: those that should behave alike, and so can be compared."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tensortap_proto.fleet_pb2 import Model
from tensortap_proto.stored_pb2 import Worker

QUORUM = 3  # of two that differ, either could be right


@dataclass(frozen=True, slots=True)
class Replica:
    """One model in one live worker's latest heartbeat. Its `weights.parameters` are not read."""

    worker: Worker
    model: Model


def peer_groups(replicas: Iterable[Replica]) -> list[list[Replica]]:
    """The groups that claim to hold the same thing, each ordered by worker."""
    groups: dict[tuple[str, ...], dict[str, Replica]] = defaultdict(dict)
    for replica in replicas:
        worker, model, weights = replica.worker, replica.model, replica.model.weights
        if not weights.updating:
            key = worker.service, model.name, model.version, weights.shard, weights.revision
            groups[key][worker.id] = replica  # A worker with two copies has one vote.
    return [
        [group[worker] for worker in sorted(group)]
        for _, group in sorted(groups.items())
        if len(group) >= QUORUM
    ]
