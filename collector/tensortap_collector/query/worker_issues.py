"""The unresolved issues that each worker has now, and which of them count against its health."""

import asyncio
import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

from tensortap_collector.analyze.blame import Spread, blame
from tensortap_collector.analyze.census import LiveWorker, take_census
from tensortap_collector.analyze.occurrences import worker_dimensions
from tensortap_collector.analyze.replicas import COUNTED_ONCE, replica_of
from tensortap_collector.query.fleet import UNKNOWN_STATE, FleetWorker
from tensortap_collector.store import Store
from tensortap_collector.store.fleet import steps_a_second
from tensortap_collector.store.issue_parts import IssueStatus
from tensortap_collector.store.issue_workers import UNRESOLVED, AffectedWorkers
from tensortap_proto.issue_kinds import VERDICTS, IssueKind

_LISTED_SECONDS = 15 * 60  # for so long after a worker last had an error or an anomaly
_RECENT = 5 * 60 * 10**6  # and for so long it may count against its health
_PLACES = ("host", "gpu", "replica", "pod", "worker")  # A version's errors are no replica's fault.
_FEWEST = 10  # recent occurrences; fewer may be one bad request and its retries


class OpenIssue(NamedTuple):
    """An unresolved issue, as one worker has it."""

    id: str
    kind: str
    title: str
    last_seen: int  # on this worker, in microseconds
    model: str  # empty if it may be about any
    is_evidence: bool  # a verdict, a recent anomaly, or an error that singles the worker out


OpenIssues: TypeAlias = Mapping[tuple[str, str], Sequence[OpenIssue]]  # by service and worker


async def open_issues(
    store: Store, service: str | None, everyone: Sequence[FleetWorker] = (), *, muted: bool = False
) -> OpenIssues:
    """An error is evidence only against those that stand out among `everyone`."""
    statuses = UNRESOLVED | {IssueStatus.MUTED} if muted else UNRESOLVED
    verdicts = await store.issues.by_worker.of_kinds(service, VERDICTS, statuses)
    recent = await store.issues.by_worker.recent(service, statuses, seconds=_LISTED_SECONDS)
    others = [one for one in recent if one.state.head.kind not in VERDICTS]
    return await asyncio.to_thread(_by_worker, [*verdicts, *others], everyone)


def _by_worker(issues: Sequence[AffectedWorkers], everyone: Sequence[FleetWorker]) -> OpenIssues:
    now = time.time_ns() // 1000
    members: dict[str, dict[str, FleetWorker]] = defaultdict(dict)
    for one in everyone:
        members[one.worker.service][one.worker.id] = one
    census = functools.cache(lambda service: _census(members[service]))
    found = defaultdict(list)
    for issue in issues:
        head, shares = issue.state.head, issue.shares
        blamed: Set[str] = shares.keys()
        if head.kind not in VERDICTS:
            weights = {
                worker: share.weight_at(now)
                for worker, share in shares.items()
                if share.last_seen >= now - _RECENT
            }
            blamed = weights.keys()
            if head.kind != IssueKind.TENSOR:
                fleet = functools.partial(census, head.service)
                blamed = _singled_out(weights, members[head.service], fleet)
        for worker, share in shares.items():
            last_seen = share.last_seen or issue.state.last_seen
            found[head.service, worker].append(
                OpenIssue(issue.id, head.kind, head.title, last_seen, head.model, worker in blamed)
            )
    return found


def _census(members: Mapping[str, FleetWorker]) -> Spread:
    return take_census(
        LiveWorker(one.worker, (), steps_a_second(one.stored))
        for one in members.values()
        if one.state == "live" or (one.state == UNKNOWN_STATE and one.is_recent)
    ).replicas


def _singled_out(
    weights: Mapping[str, float], members: Mapping[str, FleetWorker], fleet: Callable[[], Spread]
) -> Set[str]:
    """By the test that blames a place on an issue's page, applied to the recent occurrences."""
    if sum(weights.values()) < _FEWEST:
        return frozenset()
    workers = [members[name].worker for name in weights if name in members]
    shared: dict[str, float] = defaultdict(float)  # A replica's ranks report one failure each.
    for worker in workers:
        shared[replica_of(worker)] = max(shared[replica_of(worker)], weights[worker.id])
    counts: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    sizes = Counter(map(replica_of, workers))
    for worker in workers:
        once = shared[replica_of(worker)] / sizes[replica_of(worker)]
        for dimension, value in worker_dimensions(worker):
            if value:
                counts[dimension][value] += (
                    once if dimension in COUNTED_ONCE else weights[worker.id]
                )
    total, reports = round(sum(shared.values())), round(sum(weights.values()))
    if total < _FEWEST:
        return frozenset()
    spread = Spread(total=total, reports=reports, counts=counts)
    culprit = blame(spread, fleet(), kind=IssueKind.ERROR, workers=len(weights)).culprit
    if culprit is None or culprit.dimension not in _PLACES:
        return frozenset()
    named = {(culprit.dimension, value) for value in culprit.values}
    return {one.id for one in workers if not named.isdisjoint(worker_dimensions(one))}
