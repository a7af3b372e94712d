"""Judges replicas: their workers, their health with its reasons, and their checks."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from tensortap_collector.analyze import gpu_causes
from tensortap_collector.analyze.paces import Pace
from tensortap_collector.analyze.replicas import group, part_of, readable_name, runs_model
from tensortap_collector.query import hangs
from tensortap_collector.query.culprits import (
    GPU_FAULT,
    Culprit,
    DrainLimit,
    Reason,
    culprits_of,
    gpus_of,
    is_broken,
    version_of,
)
from tensortap_collector.query.fleet import (
    LOST_STATES,
    UNKNOWN_STATE,
    FleetWorker,
    faults_of,
    state_of,
)
from tensortap_collector.query.params import Json
from tensortap_collector.query.shapes import optionals, texts, timestamp
from tensortap_collector.query.worker_issues import OpenIssue, OpenIssues, open_issues
from tensortap_collector.store import Store
from tensortap_collector.store.heartbeats import State
from tensortap_collector.store.issue_workers import can_have_had
from tensortap_proto import replicas as roles
from tensortap_proto.fleet_pb2 import Gpu
from tensortap_proto.issue_kinds import VERDICTS, IssueKind

HEALTHS = ("unhealthy", "degraded", "unknown", "healthy", "stopped")  # the worst first
MARKS = ("issues", "stuck", "slow", "hot", GPU_FAULT, "dropping", "impaired")
HOT_CELSIUS = 90  # Data-centre GPUs lower their clocks at about this.

_CHECK_STATES = ("unavailable", "partial", "off", "on")  # likewise
_MAX_ISSUES = 20  # in one replica's answer
_STARTING = 10 * 10**6  # Workers of one role that start within this time start together.
_PRESENT = 10 * 60 * 10**6  # for so long after a replica was last heard
_MAX_PEERS = 32  # ranks whose GPUs a slow replica's are compared with
# These hold until the process ends. Heartbeats tell whether the other verdicts still do.
_LASTING = VERDICTS - {IssueKind.STUCK, IssueKind.CRASH, IssueKind.VANISHED, IssueKind.SLOW}
_SLOW_VERSION = "slow_version"
_GPU_HOT = "gpu_hot"
_MARKED = {"stuck": "stuck", "slow": "slow", _SLOW_VERSION: "slow", _GPU_HOT: "hot"}  # by reason
_SPREADING = {*_LASTING, IssueKind.STUCK, IssueKind.SLOW, _SLOW_VERSION}  # as a bad release does


@dataclass(frozen=True, slots=True)
class FleetReplica:
    """A replica with its workers, its health and its open issues."""

    service: str
    id: str
    members: Sequence[FleetWorker]
    health: str
    reasons: Sequence[Reason]
    paces: Sequence[Pace]
    issues_of: Mapping[str, Sequence[OpenIssue]]  # by worker
    issues: Sequence[OpenIssue]  # of all its workers, each once, the latest first
    marks: Set[str]
    hottest: int | None  # of its running GPUs
    everyone: Sequence[FleetWorker]  # its members, and then those whose places they have taken
    culprits: Sequence[Culprit] = ()

    @property
    def step_time_ratio(self) -> float | None:
        return max((one.factor for one in self.paces if one.factor), default=None)

    @property
    def is_present(self) -> bool:
        """Whether it runs, or ran so lately that its host and GPUs may be as it left them."""
        since = time.time_ns() // 1000 - _PRESENT
        return any(one.state == "live" or one.last_seen > since for one in self.members)

    def runs_on(self, host: str | None, gpu: str | None) -> bool:
        return any(
            host in (None, one.worker.host) and gpu in (None, *(own.uuid for own in gpus_of(one)))
            for one in self.members
        )


async def read(
    store: Store, everyone: Sequence[FleetWorker], service: str | None
) -> list[FleetReplica]:
    """The worst first, and then by service and id."""
    issues = await open_issues(store, service, everyone)
    paces = defaultdict(list)
    for pace in await store.fleet.paces.read(service):
        paces[pace.service, pace.replica].append(pace)

    def judge_all() -> list[FleetReplica]:
        members = (one for one in everyone if service in (None, one.worker.service))
        known = group(members, lambda member: member.worker)
        groups = {key: sorted(_current(own), key=_order) for key, own in known.items()}
        sound: dict[object, list[FleetWorker]] = defaultdict(list)
        for key, own in groups.items():
            if not any(pace.slow for pace in paces[key]):
                sound[version_of(own)] += _live_ranks(own)
        # By Redis's clock, and as old as the list, so that its age does not pass for silence.
        now = max((one.stored.header.seen for one in everyone if one.stored), default=0)
        judged = [
            _judge(*key, own, known[key], issues, paces[key], sound[version_of(own)], now=now)
            for key, own in groups.items()
        ]
        found = _with_culprits(judged)
        return sorted(found, key=lambda one: (HEALTHS.index(one.health), one.service, one.id))

    return await asyncio.to_thread(judge_all)


def _judge(
    service: str,
    name: str,
    members: Sequence[FleetWorker],
    known: Sequence[FleetWorker],
    issues: OpenIssues,
    paces: Sequence[Pace],
    peers: Sequence[FleetWorker],
    *,
    now: int,
) -> FleetReplica:
    """`peers` are the ranks of the like replicas that are not slow. `now` is in milliseconds."""
    is_up = any(one.state == "live" for one in members)
    own = {one.worker.id: issues.get((service, one.worker.id), ()) for one in members}
    reasons = [
        reason for one in members for reason in _reasons(one, own[one.worker.id], is_up=is_up)
    ]
    # A check that names several ranks cannot tell which of them is at fault.
    named = Counter(one.issue for one in reasons)
    reasons = [
        one._replace(blames=False) if one.issue and named[one.issue] > 1 else one for one in reasons
    ]
    its_issues = sorted(itertools.chain(*own.values()), key=lambda one: -one.last_seen)
    if is_up:
        if hang := hangs.current((one.stored for one in members if one.stored), now):
            reasons = _with_hang(reasons, hang, its_issues)
        reasons += (one for pace in paces for one in _slowness(pace, members, peers, its_issues))
    if is_up and not any(runs_model(one.worker) for one in members):
        reasons.append(Reason("unknown", "starting", "no rank has started"))
    distinct: dict[object, Reason] = {}
    for reason in reasons:  # An issue that all ranks share is one reason.
        distinct.setdefault((reason.text, reason.gpu, reason.blames and reason.worker), reason)
    reasons = sorted(
        distinct.values(), key=lambda one: (HEALTHS.index(one.health), one.code == IssueKind.ERROR)
    )
    health = reasons[0].health if reasons else "healthy" if is_up else "stopped"
    latest: dict[str, OpenIssue] = {}
    for issue in its_issues:
        latest.setdefault(issue.id, issue)
    return FleetReplica(
        *(service, name, members, health, reasons, paces),
        issues_of=own,
        issues=list(latest.values()),
        marks=_marks(members, reasons, has_issues=bool(latest)),
        hottest=max(filter(None, map(hottest, members)), default=None),
        everyone=[*members, *(one for one in known if one.worker.id not in own)],
    )


def _marks(
    members: Sequence[FleetWorker], reasons: Sequence[Reason], *, has_issues: bool
) -> Set[str]:
    live = [one for one in members if one.state == "live"]
    facts = {
        "issues": has_issues,
        GPU_FAULT: any(one.faults for one in members),
        "dropping": any(one.heartbeat.dropped for one in live),
        "impaired": any(one.impaired for one in live),
    }
    marks = {_MARKED[one.code] for one in reasons if one.code in _MARKED}
    return marks | {mark for mark, holds in facts.items() if holds}


def hottest(member: FleetWorker) -> int | None:
    """A worker that has ended says nothing of its GPUs now."""
    gpus = gpus_of(member) if member.state == "live" else ()
    return max((gpu.temperature_celsius for gpu in gpus), default=0) or None


def _with_culprits(judged: Sequence[FleetReplica]) -> Iterator[FleetReplica]:
    limit = DrainLimit()
    for one in judged:
        limit.add(one.members, is_troubled=any(each.code in _SPREADING for each in one.reasons))
    for one in judged:
        if one.reasons and one.is_present:
            found = culprits_of(one.members, one.reasons, may_drain=limit.allows(one.members))
            yield replace(one, culprits=found)
        else:
            yield one


def _live_ranks(members: Sequence[FleetWorker]) -> list[FleetWorker]:
    return [one for one in members if one.state == "live" and runs_model(one.worker)]


def _with_hang(
    reasons: Sequence[Reason], hang: hangs.Current, issues: Sequence[OpenIssue]
) -> list[Reason]:
    """The verdict replaces what waiting ranks say, and the silence of the one they wait for."""
    issue = next((one.id for one in issues if one.kind == IssueKind.STUCK), None)
    verdict = Reason("unhealthy", IssueKind.STUCK, f"a step is stuck. {hang.text}", None, issue)
    # One that has crashed or left needs a restart, and says nothing of its host.
    blamed = [one.worker.id for one in hang.culprits if one.header.state is not State.LEFT]
    others = [
        one
        for one in reasons
        if one.code != IssueKind.STUCK
        if not (one.code == IssueKind.VANISHED and one.worker in blamed)
    ]
    return ([verdict._replace(worker=one, blames=True) for one in blamed] or [verdict]) + others


def _slowness(
    pace: Pace,
    members: Sequence[FleetWorker],
    peers: Sequence[FleetWorker],
    issues: Sequence[OpenIssue],
) -> Iterator[Reason]:
    if (slow := pace.slow) is None:
        return
    issue = next((one.id for one in issues if one.kind == IssueKind.SLOW), None)
    if slow.shared:
        yield Reason("degraded", _SLOW_VERSION, slow.text, None, issue)
        return
    late = slow.culprit
    yield Reason("degraded", IssueKind.SLOW, slow.text, late or None, issue, blames=bool(late))
    others = [one.heartbeat for one in peers[:_MAX_PEERS]] if slow.basis == "peers" else []
    for rank in (one for one in _live_ranks(members) if late in ("", one.worker.id)):
        for cause in gpu_causes.explain(rank.heartbeat, others):
            # A poor link need not matter to a model, so it does not single out a rank by itself.
            blames = bool(late) or cause.code not in gpu_causes.LINKS
            yield Reason(
                "degraded", cause.code, cause.text, rank.worker.id, issue, blames, cause.gpu
            )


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
    who, started = part_of(worker) or "the worker", heartbeat.started_unix_micro

    def reason(health: str, code: str, text: str) -> Reason:
        issue = next((one.id for one in issues if one.kind == code), None)
        return Reason(health, code, text, worker.id, issue)

    if heartbeat.crashed:
        yield reason("unhealthy", IssueKind.CRASH, f"{who} has crashed or was killed")
    elif member.state == "unreachable":
        text = f"{who} cannot be heard: its relay or collector is silent"
        yield reason("unknown", "unreachable", text)
    elif member.state in LOST_STATES:
        yield reason("unhealthy", IssueKind.VANISHED, f"{who} has vanished")
    elif member.state == "left":
        if not (is_up and worker.role in (roles.RANK, roles.CORE)):
            return
        yield reason("unhealthy", "left", f"{who} has left")
    else:
        if member.state == UNKNOWN_STATE:
            yield reason("unknown", "no_heartbeats", f"{who} sends no heartbeats")
        if heartbeat.stuck:
            yield reason("unhealthy", IssueKind.STUCK, f"a step of {who} is stuck")
        for issue in issues:
            if issue.kind in _LASTING and can_have_had(started, issue.last_seen):
                # Answers come from a whole replica, and not from a rank.
                blames = runs_model(worker) and issue.kind != IssueKind.OUTPUT
                yield Reason("unhealthy", issue.kind, issue.title, worker.id, issue.id, blames)
            elif issue.is_evidence and issue.kind not in VERDICTS:  # Its input can be the cause.
                yield Reason("degraded", issue.kind, issue.title, worker.id, issue.id)
        for gpu in gpus_of(member):
            if gpu.temperature_celsius >= HOT_CELSIUS:
                text = f"{_gpu_name(gpu)} of {who} is at {gpu.temperature_celsius} °C"
                yield Reason("degraded", _GPU_HOT, text, worker.id, gpu=gpu.uuid)
    for gpu in heartbeat.gpus:  # also of a worker that the fault has ended
        if faults := ", ".join(faults_of(gpu)):
            found = reason("degraded", GPU_FAULT, f"{_gpu_name(gpu)} of {who} has had {faults}")
            yield found._replace(blames=runs_model(worker) and is_broken(gpu), gpu=gpu.uuid)


def _gpu_name(gpu: Gpu) -> str:
    return f"GPU {gpu.index}" if gpu.HasField("index") else "the GPU"


def shape(found: FleetReplica) -> Json:
    members = found.members
    return {
        "id": found.id,
        "service": found.service,
        "health": found.health,
        "reasons": [
            {"code": one.code, "text": one.text, "worker": one.worker, "issue": one.issue}
            for one in found.reasons
        ],
        "culprits": list(map(_culprit, found.culprits)),
        "step_time_ratio": found.step_time_ratio,
        "marks": [mark for mark in MARKS if mark in found.marks],
        "hottest_celsius": found.hottest,
        "open_issues": len(found.issues),
        "issues": [
            {
                "id": one.id,
                "kind": one.kind,
                "title": one.title,
                "last_seen": timestamp(one.last_seen),
            }
            for one in found.issues[:_MAX_ISSUES]
        ],
        "workers": [one.worker.id for one in members],
        "members": list(map(_member, members)),
        "hosts": sorted({one.worker.host for one in members} - {""}),
        "pods": sorted({one.worker.pod for one in members} - {""}),
        "models": [
            {"name": name, "version": version or None}
            for name, version in sorted({model for one in members for model in one.models})
        ],
        "checks": checks_of(members),
        "last_seen": timestamp(max(one.last_seen for one in members)),
    }


def _member(member: FleetWorker) -> Json:
    return {
        "id": member.worker.id,
        "name": readable_name(member.worker),
        **texts(member.worker, "role", "rank", "host", "pod", "pid"),
        "state": None if member.state == UNKNOWN_STATE else member.state,
        "crashed": member.heartbeat.crashed,
        "gpus": list(map(_gpu, gpus_of(member))),
    }


def _culprit(culprit: Culprit) -> Json:
    return {
        "worker": culprit.member.worker.id,
        **texts(culprit.member.worker, "rank", "host", "pod"),
        "gpu": _gpu(culprit.gpu) if culprit.gpu else None,
        "reason": culprit.reason,
        "drain": culprit.drain,
    }


def _gpu(gpu: Gpu) -> Json:
    return {**texts(gpu, "uuid"), **optionals(gpu, "index")}


def checks_of(members: Sequence[FleetWorker]) -> list[Json]:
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
