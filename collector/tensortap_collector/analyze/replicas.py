"""Groups workers into replicas, and tells which failures a replica's workers may share."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from tensortap_collector.analyze.facts import Finding
from tensortap_proto import replicas
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import Worker

Member = TypeVar("Member")

# An issue counts these once for a shared failure. The other dimensions tell a replica's workers
# apart, so they count every report: else the rank that is first to send would get all the blame.
COUNTED_ONCE = frozenset({"replica", "service_version", "model_version", "tensor", "node"})

_DEATHS = (IssueKind.CRASH, IssueKind.VANISHED)


def replica_of(worker: Worker) -> str:
    """A worker that names none, as with an older agent or another SDK, is its own."""
    return worker.replica or worker.id


def runs_model(worker: Worker) -> bool:
    return worker.role in (replicas.RANK, "")


def part_of(worker: Worker) -> str:
    """Its part in its replica, such as "rank 1" or "core", or else nothing."""
    return replicas.part(worker.role, worker.rank) if worker.replica else ""


def readable_name(worker: Worker) -> str:
    """A replica has one core and one of each rank, and may have several of any other role."""
    if not (worker.replica and worker.role):
        return worker.id
    number = {replicas.RANK: worker.rank, replicas.CORE: ""}.get(worker.role, worker.pid)
    return f"{worker.replica}/{'-'.join(filter(None, (worker.role, number)))}"


def group(
    members: Iterable[Member], worker_of: Callable[[Member], Worker]
) -> dict[tuple[str, str], list[Member]]:
    """By service and replica. The front ends of a data-parallel server are in all its replicas."""
    groups: dict[tuple[str, str], list[Member]] = defaultdict(list)
    parts: dict[tuple[str, str], set[tuple[str, str]]] = defaultdict(set)
    for member in members:
        worker = worker_of(member)
        groups[key := (worker.service, replica_of(worker))].append(member)
        if (server := replicas.server_of(worker.replica)) != worker.replica:
            parts[worker.service, server].add(key)
    for whole, keys in parts.items():
        if not any(runs_model(worker_of(member)) for member in groups.get(whole, ())):
            shared = groups.pop(whole, [])
            for key in keys:
                groups[key] += shared
    return dict(groups)


def shared_key(finding: Finding) -> bytes:
    """Equal for the reports that a replica's workers make of one failure. Empty if it is one's own.

    Ranks take each step together, so they fail together; front ends each have their own requests.
    Each rank folds a storm at its own moments, so only single reports are told apart by request.
    """
    worker = finding.worker
    if not (worker.replica and finding.count):
        return b""
    if not (runs_model(worker) or finding.kind in _DEATHS):
        return b""
    is_single = finding.count == 1 and finding.first_time is None
    requests = sorted(finding.requests) if is_single else None
    return json.dumps([finding.issue_id, worker.replica, requests]).encode()
