"""The fleet's page, and one worker's."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.console.fleet_overview import Overview, Snapshot
from tensortap_collector.console.pages import Site, View, page, page_of
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import canaries, fleet, records, replica_list, replicas, shapes
from tensortap_collector.query.fleet import FleetWorker, WorkerList
from tensortap_collector.query.params import NotFound, Parameters
from tensortap_collector.query.replicas import FleetReplica
from tensortap_collector.query.workers import full_worker_shape
from tensortap_collector.store.batches import Selector
from tensortap_proto.issue_kinds import VERDICTS

_REPLICAS_ON_A_PAGE = 50
_MEMBERS, _MEMBERS_ALONE = 8, 500  # of one replica: in a list, and when it is the only one
_ISSUES_ON_A_PAGE = 10
_LOGS = 50
_FILTERS = ("q", "replica", "health", "mark", "state")


class Row(NamedTuple):
    replica: FleetReplica
    members: Sequence[FleetWorker]  # those that are shown
    left_out: int


def routes(site: Site, workers: WorkerList) -> list[Route]:
    return [page(site, "/fleet", functools.partial(_fleet, Overview(site.store, workers)))]


async def _fleet(overview: Overview, site: Site, request: Request) -> View:
    given = Parameters(request, "service", "worker", *_FILTERS, "sort", "page")
    service, states = given.text("service"), given.choices("state", fleet.STATES)
    rank = replica_list.order(given, "health")
    snapshot = await overview.snapshot()
    everyone, judged = snapshot.everyone, snapshot.replicas
    if worker := given.text("worker"):
        return await _worker(site, given, worker, snapshot)
    matching = None
    if states or given.text("q"):
        found = replica_list.search(everyone, given.text("q") or "")
        matching = {id(one) for one in found if not states or one.state in states}

    def members_of(one: FleetReplica) -> Sequence[FleetWorker]:
        if matching is None:
            return one.everyone if given.text("replica") else one.members
        return [member for member in one.everyone if id(member) in matching]

    chosen = [one for one in replica_list.choose(judged, given) if members_of(one)]
    chosen.sort(key=lambda one: (rank(one), one.service, one.id))
    listed = page_of(chosen, given, size=_REPLICAS_ON_A_PAGE)
    most = _MEMBERS if len(chosen) > 1 else _MEMBERS_ALONE
    return View(
        "fleet.html",
        {
            "services": sorted({one.worker.service for one in everyone}),
            "totals": await overview.totals(snapshot, service),
            "age": snapshot.age,
            "status": await site.store.status(),
            "listed": listed,
            "rows": [_row(one, members_of(one), most) for one in listed.items],
            "is_filtered": any(map(given.text, _FILTERS)),
            "disabled_detectors": sorted(site.settings.disabled_detectors),
            "states": fleet.STATES,
            "healths": replicas.HEALTHS,
            "hot": replicas.HOT_CELSIUS,
            "hottest": replicas.hottest,
            "checks_of": replicas.checks_of,
        },
    )


def _row(replica: FleetReplica, members: Sequence[FleetWorker], most: int) -> Row:
    """Of too many workers, those that a reason names are kept."""
    named = {reason.worker for reason in replica.reasons}
    kept = set(map(id, sorted(members, key=lambda one: one.worker.id not in named)[:most]))
    return Row(replica, [one for one in members if id(one) in kept], len(members) - len(kept))


async def _worker(site: Site, given: Parameters, worker: str, snapshot: Snapshot) -> View:
    service = given.text("service")
    found = await site.store.fleet.workers(service=service, worker=worker, limit=1, after=None)
    if not found.items:
        raise NotFound("there is no such worker; it may have left the retention window")
    service = found.items[0].worker.service
    selector = Selector(service=service, worker=worker)
    matches = functools.partial(records.matching_logs, selector, None)
    logs = await site.store.batches.search(Signal.LOGS, selector, matches, limit=_LOGS, after=None)
    shape = full_worker_shape(found.items[0])
    if latest := found.items[0].latest:
        live = (one for one in snapshot.everyone if one.state == "live")
        peers = [one.stored for one in live if one.stored and one.worker.service == service]
        await canaries.add_verdicts(site.store, shape, canaries.with_some_peers(latest, peers))
    issues = await site.store.issues.by_worker.of_worker(service, worker)
    issues.sort(
        key=lambda one: (one.state.head.kind not in VERDICTS, -one.shares[worker].last_seen)
    )
    own = (one for one in snapshot.replicas if one.service == service and worker in one.issues_of)
    return View(
        "worker.html",
        {
            "worker": shape,
            "logs": [shapes.log(one) for one in logs.items],
            "issues": page_of(issues, given, size=_ISSUES_ON_A_PAGE),
            "replica": next(own, None),  # The worst, of a front end that serves several.
            "hot": replicas.HOT_CELSIUS,
        },
    )
