"""What a comparison takes and returns, and which replicas it compares."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tensortap_proto.fleet_pb2 import Model
from tensortap_proto.stored_pb2 import Worker

QUORUM = 3  # of two that differ, either could be right


@dataclass(frozen=True, slots=True)
class Replica:
    """One model in one live worker's latest heartbeat. Its `weights.parameters` are not read."""

    worker: Worker
    model: Model


@dataclass(frozen=True, slots=True, kw_only=True)
class Outlier:
    kind: Literal["weights", "divergence"]
    replica: Replica
    tensor: str  # the parameter, or the first layer to diverge
    title: str  # names no worker, since the issue may come to have several
    evidence: str  # the figures behind it, as a sentence

    @property
    def fingerprint(self) -> tuple[str, str, str]:
        return self.kind, self.replica.model.name, self.tensor


def cohorts(replicas: Iterable[Replica]) -> list[list[Replica]]:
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
