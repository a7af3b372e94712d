"""The issues about a model's tensors, each with its layer and the workers that have it."""

import asyncio
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.query.params import Json, Parameters, route
from tensortap_collector.query.shapes import timestamp
from tensortap_collector.store import Store
from tensortap_collector.store.batches import END_OF_TIME, Selector
from tensortap_collector.store.heartbeats import HeartbeatHeader, State
from tensortap_collector.store.issue_parts import Issue, IssueStatus
from tensortap_proto.issue_kinds import IssueKind

# Each is reported once, and holds until its process ends. So its age says nothing.
_DIFFERENCES = frozenset({IssueKind.WEIGHTS, IssueKind.CANARY, IssueKind.DIVERGENCE})
_UNRESOLVED = frozenset(IssueStatus) - {IssueStatus.RESOLVED}
_READ_SINGLY = 20  # workers; for more, all of a service's processes are read


@dataclass(frozen=True, slots=True)
class TensorFault:
    """An issue about a layer or a parameter."""

    issue: Issue
    model: str  # empty in an issue that an earlier version stored
    layer: str  # or parameter; empty if it names none
    workers: Mapping[str, int]  # when each last had it
    ended: Set[str] = frozenset()  # those of them that are no longer live


def routes(store: Store) -> list[Route]:
    return [route(store, "faults", _list)]


async def _list(store: Store, request: Request) -> Json:
    """The unresolved issues about a model's layers and weights.

    faults: `issue`, `kind`, `status`, `title`, `service`, `model`, `layer`, `workers`,
        `first_seen`, `last_seen`.
    """
    given = Parameters(request, "service", "model", "version", "worker", "since")
    wanted = Selector(
        service=given.text("service"),
        worker=given.text("worker"),
        model=given.text("model"),
        version=given.text("version"),
    )
    parts = await asyncio.gather(
        differences(store, wanted),
        _read(store, replace(wanted, since=given.since()), {IssueKind.TENSOR}, _UNRESOLVED),
    )
    return {
        "faults": [_shape(fault) for part in parts for fault in part],
        "next_cursor": None,
    }


async def differences(
    store: Store, wanted: Selector, *, at: int | None = None
) -> list[TensorFault]:
    """The weights, canaries and layers that differ now, or that did `at` a time."""
    statuses, time = frozenset(IssueStatus) if at else _UNRESOLVED, at or END_OF_TIME
    read = await _read(store, wanted, _DIFFERENCES, statuses)
    faults = [one for one in read if _was_open(one.issue, time)]
    processes = await _processes(store, faults, time)
    found = []
    for fault in faults:
        workers, ended = {}, set()
        for worker, last in fault.workers.items():
            process = processes.get((fault.issue.state.head.service, worker))
            # A worker's id can outlast a restart, and an issue says nothing of a later process.
            if not process or process.started <= last:
                workers[worker] = last
            if process and process.state is not State.LIVE:
                ended.add(worker)
        if workers:
            found.append(replace(fault, workers=workers, ended=ended))
    return found


def _was_open(issue: Issue, time: int) -> bool:
    is_over = issue.state.status is IssueStatus.RESOLVED and issue.state.status_at <= time
    return issue.first_seen <= time and not is_over


async def _processes(
    store: Store, faults: Sequence[TensorFault], time: int
) -> dict[tuple[str, str], HeartbeatHeader]:
    """By service and worker, the last process to have started by then."""
    workers = {(one.issue.state.head.service, worker) for one in faults for worker in one.workers}
    asked = workers if len(workers) <= _READ_SINGLY else {(service, "") for service, _ in workers}
    replies = await asyncio.gather(*(store.fleet.heartbeats.headers(*one) for one in asked))
    headers = sorted((one for reply in replies for one in reply), key=lambda one: one.started)
    return {(one.service, one.worker): one for one in headers if one.started <= time}


async def _read(
    store: Store, wanted: Selector, kinds: Set[str], statuses: Set[str]
) -> list[TensorFault]:
    """The most recently seen first."""
    named = {}
    for one in await store.issues.by_worker.of_kinds(wanted.service, kinds, statuses):
        times = {name: its.last_seen or one.state.last_seen for name, its in one.shares.items()}
        workers = {
            name: time
            for name, time in sorted(times.items())
            if wanted.worker in (None, name) and time >= wanted.since
        }
        if workers and _may_be(wanted.model, one.state.head.model):
            named[one.id] = workers
    samples = await store.issues.samples(named)
    found = []
    for issue in await asyncio.gather(*(store.issues.get(one) for one in named)):
        if issue and issue.id in samples:
            _, sample = samples[issue.id]
            model = issue.state.head.model or sample.anomaly.model
            if _may_be(wanted.model, model) and await _has_version(store, issue, wanted.version):
                layer = sample.tensor or sample.anomaly.tensor
                found.append(TensorFault(issue, model, layer, named[issue.id]))
    return found


async def _has_version(store: Store, issue: Issue, version: str | None) -> bool:
    known = (await store.issues.breakdowns(issue.id)).get("model_version") if version else None
    return not known or any(one == version for one, _ in known.values)


def _may_be(wanted: str | None, known: str) -> bool:
    return not known or wanted in (None, known)


def _shape(fault: TensorFault) -> Json:
    issue, state = fault.issue, fault.issue.state
    return {
        "issue": issue.id,
        "kind": state.head.kind,
        "title": state.head.title,
        "status": state.status,
        "service": state.head.service,
        "model": fault.model or None,
        "layer": fault.layer or None,
        "workers": list(fault.workers),
        "first_seen": timestamp(issue.first_seen),
        "last_seen": timestamp(max(fault.workers.values())),
    }
