"""The fleet's page, and one worker's."""

import asyncio
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.variants import Lists
from tensortap_collector.console import pace_plot
from tensortap_collector.console.pace_plot import PacePlot
from tensortap_collector.console.pages import Site, View, page, page_of
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import canaries, fleet, records, replica_list, replicas, shapes
from tensortap_collector.query.fleet import FleetWorker, WorkerList, full_worker_shape
from tensortap_collector.query.params import NotFound, Parameters
from tensortap_collector.query.replica_list import ReplicaList
from tensortap_collector.query.replicas import FleetReplica
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector
from tensortap_proto.issue_kinds import VERDICTS

_REPLICAS_ON_A_PAGE = 50
_MEMBERS, _MEMBERS_ALONE = 8, 500  # of one replica: in a list, and when it is the only one
_ISSUES_ON_A_PAGE = 10
_LOGS = 50
_MAX_AGE_SECONDS = 20
_FILTERS = ("q", "replica", "health", "mark", "state")


class Row(NamedTuple):
    replica: FleetReplica
    members: Sequence[FleetWorker]  # those that are shown
    left_out: int


class Totals(NamedTuple):
    in_state: Counter[str]
    crashed: int
    dropped: Sequence[int]  # by each worker that has
    spooled: int
    models: Sequence[fleet.ModelTotal]
    gpus: Sequence[fleet.GpuTotal]
    causes: Sequence[tuple[str, int, int]]
    checks: Mapping[str, Counter[str]]  # live workers, by check and state
    in_health: Counter[str]
    marked: Counter[str]
    paces: PacePlot


class Overview:
    """The replicas, and their totals, which are kept for as long as the replicas are."""

    def __init__(self, store: Store, workers: WorkerList) -> None:
        self.replicas = ReplicaList(store, workers)
        self._store = store
        self._of: Sequence[FleetReplica] = ()
        self._totals: dict[str | None, Totals] = {}

    async def totals(
        self, everyone: Sequence[FleetWorker], judged: Sequence[FleetReplica], service: str | None
    ) -> Totals:
        if judged is not self._of:
            self._of, self._totals = judged, {}
        if (totals := (kept := self._totals).get(service)) is None:
            members = [one for one in everyone if service in (None, one.worker.service)]
            units = [one for one in judged if service in (None, one.service)]
            lists = await fleet.lists_to_compare(self._store, fleet.replicas_of(members))
            totals = await asyncio.to_thread(_totals, members, units, lists)
            if members:
                kept[service] = totals
        return totals


def routes(site: Site, workers: WorkerList) -> list[Route]:
    return [page(site, "/fleet", functools.partial(_fleet, Overview(site.store, workers)))]


async def _fleet(overview: Overview, site: Site, request: Request) -> View:
    given = Parameters(request, "service", "worker", *_FILTERS, "sort", "page")
    service, states = given.text("service"), given.choices("state", fleet.STATES)
    rank = replica_list.order(given, "health")
    everyone, judged = await overview.replicas.read(max_age=_MAX_AGE_SECONDS)
    if worker := given.text("worker"):
        return await _worker(site, given, worker, judged)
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
            "totals": await overview.totals(everyone, judged, service),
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


def _totals(members: Sequence[FleetWorker], units: Sequence[FleetReplica], lists: Lists) -> Totals:
    live = [one for one in members if one.state == "live"]
    checks: dict[str, Counter[str]] = defaultdict(Counter)
    for one in live:
        for name, state in {(each.name, fleet.state_of(each)) for each in one.heartbeat.checks}:
            checks[name][state] += 1
    return Totals(
        in_state=Counter(one.state for one in members),
        crashed=sum(one.heartbeat.crashed for one in members),
        dropped=[one.heartbeat.dropped for one in members if one.heartbeat.dropped],
        spooled=sum(one.heartbeat.spool_bytes for one in live),
        models=fleet.model_totals(members, lists),
        gpus=fleet.gpu_totals(members),
        causes=fleet.drop_totals(members),
        checks=dict(sorted(checks.items())),
        in_health=Counter(one.health for one in units),
        marked=Counter(mark for one in units for mark in one.marks),
        paces=pace_plot.plot(units),
    )


async def _worker(
    site: Site, given: Parameters, worker: str, judged: Sequence[FleetReplica]
) -> View:
    service = given.text("service")
    found = await site.store.fleet.workers(service=service, worker=worker, limit=1, after=None)
    if not found.items:
        raise NotFound("there is no such worker; it may have left the retention window")
    service = found.items[0].worker.service
    selector = Selector(service=service, worker=worker)
    matches = functools.partial(records.matching_logs, selector, None)
    logs = await site.store.batches.search(Signal.LOGS, selector, matches, limit=_LOGS, after=None)
    shape = full_worker_shape(found.items[0])
    await canaries.add_verdicts(site.store, shape)
    issues = await site.store.issues.by_worker.of_worker(service, worker)
    issues.sort(
        key=lambda one: (one.state.head.kind not in VERDICTS, -one.shares[worker].last_seen)
    )
    own = (one for one in judged if one.service == service and worker in one.issues_of)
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
