"""The route about replicas: their workers, their health with its reasons, and their checks."""

import asyncio
import functools
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.replicas import group, part_of, readable_name, runs_model
from tensortap_collector.query.fleet import (
    LOST_STATES,
    UNKNOWN_STATE,
    FleetWorker,
    WorkerList,
    state_of,
)
from tensortap_collector.query.params import PAGING, Json, Parameters, listed, route
from tensortap_collector.query.shapes import texts, timestamp
from tensortap_collector.store import Store
from tensortap_collector.store.issues import IssueFilter
from tensortap_collector.store.shard import Page
from tensortap_proto import replicas as roles
from tensortap_proto.issue_kinds import VERDICTS, IssueKind

HEALTHS = ("unhealthy", "degraded", "unknown", "healthy", "stopped")  # the worst first

_CHECK_STATES = ("unavailable", "partial", "off", "on")  # likewise
_MAX_ISSUES = 100  # of verdicts, and again of anomalies
_RECENT = 5 * 60 * 10**6  # for an anomaly
_STARTING = 10 * 10**6  # Workers of one role that start within this time start together.
_MAX_AGE_SECONDS = 5
# These hold until the process ends. A heartbeat tells whether the other verdicts still do.
_LASTING = VERDICTS - {IssueKind.STUCK, IssueKind.CRASH, IssueKind.VANISHED, IssueKind.SLOW}


class OpenIssue(NamedTuple):
    id: str
    kind: str
    title: str
    last_seen: int  # in microseconds
    model: str  # empty if it may be about any


_Issues: TypeAlias = Mapping[tuple[str, str], Sequence[OpenIssue]]  # by service and worker


class Reason(NamedTuple):
    health: str  # that it leads to
    text: str
    worker: str | None = None
    issue: str | None = None


@dataclass(frozen=True, slots=True)
class FleetReplica:
    service: str
    id: str
    members: Sequence[FleetWorker]
    health: str
    reasons: Sequence[Reason]


def routes(store: Store) -> list[Route]:
    return [route(store, "replicas", functools.partial(_replicas, WorkerList(store)))]


async def _replicas(workers: WorkerList, store: Store, request: Request) -> Json:
    given = Parameters(request, "service", "replica", "health", *PAGING)
    service, wanted = given.text("service"), given.text("replica")
    healths, limit, after = given.choices("health", HEALTHS), given.limit(), given.cursor() or b""
    everyone = await workers.members(max_age=_MAX_AGE_SECONDS)
    found = {
        json.dumps([one.service, one.id]).encode(): one
        for one in await read(store, everyone, service)
        if wanted in (None, one.id) and (not healths or one.health in healths)
    }
    page = Page.first([(at, found[at]) for at in sorted(found) if at > after], limit)
    return listed("replicas", page, shape)


async def read(
    store: Store, everyone: Sequence[FleetWorker], service: str | None
) -> list[FleetReplica]:
    """The worst first, and then by service and id."""
    issues = await open_issues(store, service)

    def judge_all() -> list[FleetReplica]:
        members = (one for one in everyone if service in (None, one.worker.service))
        groups = group(members, lambda member: member.worker)
        found = (_judge(*key, own, issues) for key, own in groups.items())
        return sorted(found, key=lambda one: (HEALTHS.index(one.health), one.service, one.id))

    return await asyncio.to_thread(judge_all)


async def open_issues(store: Store, service: str | None, *, muted: bool = False) -> _Issues:
    """The unresolved verdicts about each worker, and its recent anomalies."""
    statuses = {"open", "regressed", "muted"} if muted else {"open", "regressed"}
    found = defaultdict(list)
    recently = time.time_ns() // 1000 - _RECENT
    for kinds, since in ((VERDICTS, 0), (frozenset({IssueKind.TENSOR}), recently)):
        wanted = IssueFilter(service=service, statuses=statuses, kinds=kinds, since=since)
        for issue in (await store.issues.page(wanted, limit=_MAX_ISSUES, after=None)).items:
            head = issue.state.head
            one = OpenIssue(issue.id, head.kind, head.title, issue.state.last_seen, head.model)
            for worker in await store.issues.workers(issue.id, since=since):
                found[head.service, worker].append(one)
    return found


def _judge(service: str, name: str, known: Sequence[FleetWorker], issues: _Issues) -> FleetReplica:
    members = sorted(_current(known), key=_order)
    is_up = any(one.state == "live" for one in members)
    reasons = [
        reason
        for one in members
        for reason in _reasons(one, issues.get((service, one.worker.id), ()), is_up=is_up)
    ]
    if is_up and not any(runs_model(one.worker) for one in members):
        reasons.append(Reason("unknown", "no rank has started"))
    distinct: dict[str, Reason] = {}
    for reason in reasons:  # An issue that all ranks share is one reason.
        distinct.setdefault(reason.text, reason)
    reasons = sorted(distinct.values(), key=lambda one: HEALTHS.index(one.health))
    health = reasons[0].health if reasons else "healthy" if is_up else "stopped"
    return FleetReplica(service, name, members, health, reasons)


def _current(known: Sequence[FleetWorker]) -> list[FleetWorker]:
    """A replica's name can outlast a restart. What ended before its place was taken is history."""
    lasting = [one for one in known if one.worker.role != roles.CHILD or one.state == "live"]
    latest: dict[str, int] = defaultdict(int)
    for one in lasting:
        part = part_of(one.worker)
        latest[part] = max(latest[part], one.heartbeat.started_unix_micro)

    def is_replaced(one: FleetWorker) -> bool:
        """Not by when it was last heard, since its successor may be the one to report its crash."""
        together = 0 if one.worker.role in (roles.RANK, roles.CORE) else _STARTING
        lead = latest[part_of(one.worker)] - one.heartbeat.started_unix_micro
        return one.state not in ("live", UNKNOWN_STATE) and lead > together

    return [one for one in lasting if not is_replaced(one)] or list(known)


def _order(member: FleetWorker) -> tuple[bool, str, int, str, str]:
    worker = member.worker
    return runs_model(worker), worker.role, len(worker.rank), worker.rank, worker.id


def _reasons(member: FleetWorker, issues: Sequence[OpenIssue], *, is_up: bool) -> Iterator[Reason]:
    worker, heartbeat = member.worker, member.heartbeat
    who = part_of(worker) or "the worker"

    def reason(health: str, text: str, kind: str = "") -> Reason:
        issue = next((one.id for one in issues if one.kind == kind), None)
        return Reason(health, text, worker.id, issue)

    if heartbeat.crashed:
        yield reason("unhealthy", f"{who} has crashed or was killed", IssueKind.CRASH)
    elif member.state == "unreachable":
        yield reason("unknown", f"{who} cannot be heard: its relay or collector is silent")
    elif member.state in LOST_STATES:
        yield reason("unhealthy", f"{who} has vanished", IssueKind.VANISHED)
    elif member.state == "left":
        if is_up and worker.role in (roles.RANK, roles.CORE):
            yield reason("unhealthy", f"{who} has left")
    else:
        if member.state == UNKNOWN_STATE:
            yield reason("unknown", f"{who} sends no heartbeats")
        if heartbeat.stuck:
            yield reason("unhealthy", f"a step of {who} is stuck", IssueKind.STUCK)
        if member.faults:
            yield reason("degraded", f"the GPU of {who} has had {', '.join(member.faults)}")
        for issue in issues:
            if issue.kind in _LASTING:
                yield Reason("unhealthy", issue.title, worker.id, issue.id)
            elif issue.kind == IssueKind.TENSOR:  # One request's input can be the cause.
                yield Reason("degraded", issue.title, worker.id, issue.id)


def shape(found: FleetReplica) -> Json:
    members = found.members
    return {
        "id": found.id,
        "service": found.service,
        "health": found.health,
        "reasons": [
            {"text": one.text, "worker": one.worker, "issue": one.issue} for one in found.reasons
        ],
        "workers": [one.worker.id for one in members],
        "members": list(map(_member, members)),
        "hosts": sorted({one.worker.host for one in members} - {""}),
        "pods": sorted({one.worker.pod for one in members} - {""}),
        "models": [
            {"name": name, "version": version or None}
            for name, version in sorted({model for one in members for model in one.models})
        ],
        "checks": _checks(members),
        "last_seen": timestamp(max(one.last_seen for one in members)),
    }


def _member(member: FleetWorker) -> Json:
    return {
        "id": member.worker.id,
        "name": readable_name(member.worker),
        **texts(member.worker, "role", "rank", "host", "pod", "pid"),
        "state": None if member.state == UNKNOWN_STATE else member.state,
        "crashed": member.heartbeat.crashed,
    }


def _checks(members: Sequence[FleetWorker]) -> list[Json]:
    """Each in the worst state that any worker reports."""
    checks = (check for one in members for check in one.heartbeat.checks)
    worst = {
        check.name: check
        for check in sorted(checks, key=lambda one: -_CHECK_STATES.index(state_of(one)))
    }
    return [
        {"name": name, "state": state_of(check), "reason": check.reason or None}
        for name, check in sorted(worst.items())
    ]
