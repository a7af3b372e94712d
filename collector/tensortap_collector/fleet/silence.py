"""Finds workers that have vanished, and tells them from workers whose route has been cut.

Times are in milliseconds.
"""

import bisect
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tensortap_collector.analyze.replicas import part_of
from tensortap_collector.fleet import hangs
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary, resource_of
from tensortap_collector.store import Store
from tensortap_collector.store.heartbeats import HeartbeatHeader, State, StoredHeartbeat
from tensortap_collector.store.issue_workers import UNRESOLVED, AffectedWorkers, can_have_had
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.replicas import server_of

_MISSED_HEARTBEATS = 3
_SLACK = 2000
_RECONNECT = 5000  # the longest that an agent or a relay waits between attempts
# So many, with no worker left beside them, are more likely cut off than dead. A collector that is
# up takes more, so that a dead host's eight workers are still named.
_TOGETHER = 2
_TOGETHER_AT_A_LIVE_COLLECTOR = 10
_NAMED_WORKERS = 10
_EXPECTED = (State.LIVE, State.UNREACHABLE)


class Route(NamedTuple):
    """What a worker's heartbeats come through."""

    kind: Literal["relay", "collector"]
    name: str


@dataclass(frozen=True, slots=True)
class Cut:
    """A route whose workers have all gone silent."""

    route: Route
    headers: Sequence[HeartbeatHeader]


@dataclass(frozen=True, slots=True)
class Verdicts:
    vanished: list[HeartbeatHeader] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)


class SilentWorkers:
    """Marks a `vanished` issue as recovered once its workers are heard again."""

    def __init__(self, store: Store) -> None:
        self._issues = store.issues
        self._silent: set[bytes] | None = None  # in the last round

    def forget(self) -> None:
        """Call it while another collector leads, whose rounds this one does not see."""
        self._silent = None

    async def note_recoveries(self, fleet: FleetSummary) -> None:
        """Reads the issues only in its first round, and when a silence has ended."""
        vanished = (one for one in fleet.headers if one.state is State.VANISHED)
        silent = {one.member for one in (*vanished, *fleet.overdue)}
        if self._silent is None or self._silent - silent:
            kinds = {IssueKind.VANISHED}
            for issue in await self._issues.by_worker.of_kinds(None, kinds, UNRESOLVED):
                if not issue.state.recovered_at and (at := _back_since(issue, fleet.headers)):
                    await self._issues.note_recovery(issue.id, 1000 * at)
        self._silent = silent


def _back_since(issue: AffectedWorkers, headers: Iterable[HeartbeatHeader]) -> int:
    """When the last of its processes was heard again, or 0 while one is still silent."""
    since = 0
    for one in headers:
        if one.service == issue.state.head.service and (share := issue.shares.get(one.worker)):
            reported = share.last_seen or issue.state.last_seen
            if one.state is not State.LEFT and can_have_had(one.started, reported):
                if 1000 * one.seen <= reported:
                    return 0
                since = max(since, one.since)
    return since


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    verdicts = judge(
        fleet.headers,
        now=fleet.now,
        watching_since=fleet.up_since[fleet.collector],
        up_since=fleet.up_since,
        replicas={one: server_of(last.worker.replica) for one, last in fleet.overdue.items()},
    )
    due = fleet.overdue.keys() - hangs.awaited(fleet)
    vanished = (fleet.overdue[one] for one in verdicts.vanished if one in due)
    hung = hangs.explained(fleet)
    found = (_vanished(one, fleet.now, is_hung=one.header in hung) for one in vanished)
    return [*map(_cut_off, verdicts.cuts), *found]


def is_overdue(header: HeartbeatHeader, now: int) -> bool:
    return header.state in _EXPECTED and header.seen + allowed_silence(header) < now


def allowed_silence(header: HeartbeatHeader) -> int:
    return _MISSED_HEARTBEATS * header.interval + _SLACK


def judge(
    headers: Iterable[HeartbeatHeader],
    *,
    now: int,
    watching_since: int,
    up_since: Mapping[str, int],
    replicas: Mapping[HeartbeatHeader, str] | None = None,
) -> Verdicts:
    """`watching_since` is from when the judging collector has been up, and `up_since` all's.

    `replicas` names the server of the overdue workers that have one.
    """

    def deadline(header: HeartbeatHeader) -> int:
        allowed = allowed_silence(header)
        # The workers of a collector that is away need time to find another.
        resumed = max(watching_since, up_since.get(header.collector, header.seen + allowed))
        return header.seen + allowed if resumed <= header.seen else resumed + _RECONNECT + allowed

    routes = defaultdict(list)
    for header in headers:
        route = (
            Route("relay", header.relay) if header.relay else Route("collector", header.collector)
        )
        routes[route].append(header)

    verdicts = Verdicts()
    for route, peers in routes.items():
        expected = [peer for peer in peers if peer.state in _EXPECTED]
        if not (overdue := [peer for peer in expected if deadline(peer) < now]):
            continue
        witnesses = _Witnesses(peers)
        unexplained: list[HeartbeatHeader] = []
        for header in overdue:
            (verdicts.vanished if witnesses.heard_without(header) else unexplained).append(header)
        fresh = [header for header in unexplained if header.state is State.LIVE]
        if len(overdue) < len(expected):
            # The others will soon bear witness or fall silent too, unless they keep being replaced.
            verdicts.vanished.extend(
                header for header in fresh if deadline(header) + _patience(header) < now
            )
            continue
        is_up = route.kind == "collector" and route.name in up_since
        # One server's workers die together, so they say no more of their route than one does.
        units = {(one.service, (replicas or {}).get(one) or one) for one in unexplained}
        if len(units) < (_TOGETHER_AT_A_LIVE_COLLECTOR if is_up else _TOGETHER):
            verdicts.vanished.extend(fresh)
        elif fresh:
            verdicts.cuts.append(Cut(route, unexplained))
    return verdicts


def _patience(header: HeartbeatHeader) -> int:
    return 2 * (allowed_silence(header) + _RECONNECT)


class _Witnesses:
    """When a route is known to have worked, from the workers that were heard over it."""

    def __init__(self, peers: Sequence[HeartbeatHeader]) -> None:
        ordered = sorted(peers, key=lambda peer: peer.since)
        self._starts = [peer.since for peer in ordered]
        self._ends = list(itertools.accumulate((peer.seen for peer in ordered), max))
        self._steady_until = max(
            (one.seen for one in peers if one.seen - one.since > allowed_silence(one) + _RECONNECT),
            default=0,
        )

    def heard_without(self, header: HeartbeatHeader) -> bool:
        """Whether the route carried on after this worker fell silent, or has long been back."""
        earlier = bisect.bisect_right(self._starts, header.seen + header.interval)
        carried_until = self._ends[earlier - 1] if earlier else 0
        return (
            max(carried_until, self._steady_until) > header.seen + allowed_silence(header) * 2 // 3
        )


def _vanished(last: StoredHeartbeat, now: int, *, is_hung: bool) -> FleetFinding:
    header, heartbeat = last.header, last.heartbeat
    where = f" on {last.worker.host}" if last.worker.host else ""
    evidence = [
        f"{header.worker}{where} has sent no heartbeat for {(now - header.seen) / 1000:.0f} s."
        f" It had run {heartbeat.steps:,} steps."
    ]
    if part := part_of(last.worker):
        evidence.append(f"It was {part} of the replica {last.worker.replica}.")
    if header.relay:
        evidence.append(f"It was heard through the relay {header.relay}.")
    for gpu in heartbeat.gpus:
        if gpu.xids:
            evidence.append(f"{gpu.uuid} had reported Xid {gpu.xids[-1].code}.")
    return FleetFinding(
        key=json.dumps(["vanished", header.member.decode(), header.seen]),
        kind=IssueKind.VANISHED,
        fingerprint=["vanished"],
        title="Worker vanished without a goodbye",
        evidence=" ".join(evidence),
        resource=heartbeat.resource,
        model=heartbeat.models[0] if len(heartbeat.models) == 1 else None,
        is_explained=is_hung,
        new_states={header: State.VANISHED},
    )


def _cut_off(cut: Cut) -> FleetFinding:
    """The route is the culprit, so the finding is its own and none of its workers'."""
    kind, name = cut.route
    workers = sorted(header.worker for header in cut.headers)
    listed = ", ".join(workers[:_NAMED_WORKERS]) + (", …" if workers[_NAMED_WORKERS:] else ".")
    return FleetFinding(
        key=json.dumps(["unreachable", kind, name, max(header.seen for header in cut.headers)]),
        kind=IssueKind.VANISHED,
        fingerprint=["unreachable"],
        title=f"All the workers of a {kind} went silent together",
        evidence=f"All {len(workers):,} workers of the {kind} {name} are silent: {listed}",
        resource=resource_of(f"tensortap-{kind}", name),
        new_states=dict.fromkeys(cut.headers, State.UNREACHABLE),
    )
