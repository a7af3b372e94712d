"""Makes one finding of a hang in a replica, on the ranks that keep the others waiting.

Times are in milliseconds.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tensortap_collector.analyze.replicas import replica_of
from tensortap_collector.fleet.findings import FleetFinding, FleetSummary, issue_id_of
from tensortap_collector.query.hangs import (
    JUST_ENDED,
    SLACK,
    began,
    current,
    ended,
    is_open,
    latest_hang,
    ranks_among,
)
from tensortap_collector.store import Store
from tensortap_collector.store.heartbeats import HeartbeatHeader, State, StoredHeartbeat
from tensortap_proto import hangs
from tensortap_proto.fleet_pb2 import Model, Position
from tensortap_proto.issue_kinds import IssueKind

_REMEMBERED = 600_000  # for which the hang of a process that is no longer heard is looked at
_AWAITED = 90_000  # for which a step that stands still may yet be found stuck


class HungReplicas:
    """Reads the heartbeats that `detect` needs, which are none while no step stands still."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._replicas: dict[bytes, tuple[str, str]] = {}  # of each process, which never changes
        self._noted: dict[str, int] = {}

    async def read(self, headers: Sequence[HeartbeatHeader], now: int) -> list[StoredHeartbeat]:
        recent = [one for one in headers if now - one.seen < _REMEMBERED]
        if not (services := {one.service for one in recent if one.has_hang}):
            self._replicas = {}
            return []
        near = {one.member: one for one in recent if one.service in services}
        read = self._store.fleet.heartbeats.details
        known = self._replicas = {key: self._replicas[key] for key in near.keys() & self._replicas}
        for one in await read(near[key] for key in near.keys() - known.keys()):
            known[one.header.member] = one.header.service, replica_of(one.worker)
        hung = {known[key] for key in known if near[key].has_hang}
        return await read((near[key] for key in known if known[key] in hung), afresh=True)

    async def note_recoveries(self, fleet: FleetSummary) -> None:
        """After the findings have been recorded, since a hang may be over by then."""
        over = recoveries(fleet)
        for issue, at in over.items():
            if at > self._noted.get(issue, 0) + SLACK:
                await self._store.issues.note_recovery(issue, 1000 * at)
        self._noted = over


def detect(fleet: FleetSummary) -> list[FleetFinding]:
    found = (_finding(members, fleet.now) for members in _replicas(fleet))
    return [finding for finding in found if finding]


def explained(fleet: FleetSummary) -> set[HeartbeatHeader]:
    """The processes whose silence is part of a hang, since it was on when they were last heard."""
    return {
        one.header
        for members in _replicas(fleet)
        if (hung := [one for one in members if is_open(one)])
        for one in members
        if any(one.header.seen <= each.header.seen + one.header.interval for each in hung)
        and one.header.seen >= min(map(began, hung)) - one.header.interval - SLACK
    }


def awaited(fleet: FleetSummary) -> set[HeartbeatHeader]:
    """The ranks since whose silence another has stood in a step that is not stuck yet."""
    return {
        one.header
        for members in _replicas(fleet)
        if not any(map(is_open, members))
        for waiting in members
        if waiting.header.state is State.LIVE and waiting.heartbeat.HasField("standstill")
        if (at := waiting.heartbeat.standstill).state != Position.BETWEEN_STEPS
        if fleet.now - (start := waiting.header.seen - at.millis) < _AWAITED
        for one in members
        if start - SLACK <= one.header.seen + one.header.interval < waiting.header.seen
    }


def recoveries(fleet: FleetSummary) -> dict[str, int]:
    """By id, the issues whose hangs have all ended, and when the last did."""
    over: dict[str, int] = {}
    going_on = set()
    for one in (one for one in fleet.hung if one.heartbeat.HasField("hang")):
        hang = one.heartbeat.hang
        issue = issue_id_of(one.header.service, hangs.fingerprint(hang.position.model))
        if not is_open(one):
            over[issue] = max(over.get(issue, 0), ended(one, fleet.now))
        elif one.header.state is State.LIVE:
            going_on.add(issue)
    return {issue: at for issue, at in over.items() if issue not in going_on}


def _replicas(fleet: FleetSummary) -> Iterable[list[StoredHeartbeat]]:
    found = defaultdict(list)
    for one in fleet.hung:
        found[one.header.service, replica_of(one.worker)].append(one)
    return map(ranks_among, found.values())


def _finding(ranks: Sequence[StoredHeartbeat], now: int) -> FleetFinding | None:
    if not (hung := latest_hang(ranks, now)):
        return None
    first, is_reported = hung[0], any(one.heartbeat.hang.reported for one in hung)
    hang = first.heartbeat.hang
    if len(ranks) == 1 and is_reported:
        return None
    if verdict := current(ranks, now):
        named, text, stack = verdict.culprits or verdict.ranks, verdict.text, verdict.stack
    elif is_reported or not 0 < now - max(ended(one, now) for one in hung) < JUST_ENDED:
        return None
    elif len(ranks) == 1:
        lasted = (ended(first, now) - began(first)) / 1000
        text = f"The hang lasted {lasted:.0f} s in all."
        named, stack = hung, hang.position.stack
    elif hang.usual_seconds and not any(map(is_open, hung)):
        return None  # It was soon over, or has only waited for a rank that compiled.
    else:
        text = "It was over before the ranks could be compared, so none is blamed."
        named, stack = hung, hang.position.stack
    requests = (each for one in hung for each in one.heartbeat.hang.position.request_ids)
    own = named[0].heartbeat.hang if named[0] in hung else hang
    return FleetFinding(
        key=json.dumps(["stuck", first.header.member.decode(), hang.noticed_unix_micro]),
        kind=IssueKind.STUCK,
        fingerprint=hangs.fingerprint(hang.position.model),
        title=hangs.title(hang),
        evidence=" ".join([text, *hangs.evidence(hang)]),
        resource=named[0].heartbeat.resource,
        fellows=[one.heartbeat.resource for one in named[1:]],
        model=Model(name=hang.position.model, version=hang.position.version),
        request_ids=list(dict.fromkeys(requests)),
        stack=stack,
        span=(hang.trace_id, hang.span_id),
        last_steps=own.last_steps,
    )
