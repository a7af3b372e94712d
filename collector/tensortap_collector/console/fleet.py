"""The fleet's page, and one worker's."""

import asyncio
import functools
from collections import Counter

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.console.pages import Site, View, page, page_of
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import canaries, fleet, records, replicas, shapes
from tensortap_collector.query.fleet import WorkerList, full_worker_shape
from tensortap_collector.query.params import Json, NotFound, Parameters
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector
from tensortap_collector.store.issues import IssueFilter

_WORKERS_ON_A_PAGE = 100
_REPLICAS = 100
_LOGS = 50
_ISSUES = 20  # of the service, which are searched for the worker
_MAX_AGE_SECONDS = 20


def routes(site: Site, workers: WorkerList) -> list[Route]:
    return [page(site, "/fleet", functools.partial(_fleet, workers))]


async def _fleet(workers: WorkerList, site: Site, request: Request) -> View:
    given = Parameters(request, "service", "worker", "state", "q", "page")
    service, states = given.text("service"), given.choices("state", fleet.STATES)
    if worker := given.text("worker"):
        return await _worker(site, service, worker)
    words = (given.text("q") or "").casefold().split()
    everyone = await workers.members(max_age=_MAX_AGE_SECONDS)
    members = [one for one in everyone if service in (None, one.worker.service)]
    matching = [
        one
        for one in members
        if (not states or one.state in states) and all(word in one.words for word in words)
    ]
    lists = await fleet.lists_to_compare(site.store, fleet.replicas_of(members))
    units = []
    if any(one.worker.replica for one in members):  # Or else they would repeat the workers.
        units = await replicas.read(site.store, members, service)
    return View(
        "fleet.html",
        {
            "replicas": list(map(replicas.shape, units[:_REPLICAS])),
            "in_health": Counter(one.health for one in units),
            "services": sorted({one.worker.service for one in everyone}),
            "states": fleet.STATES,
            "in_state": Counter(one.state for one in members),
            "crashed": sum(one.heartbeat.crashed for one in members),
            "impaired": sum(1 for one in members if one.impaired and one.state == "live"),
            "dropped": [one.heartbeat.dropped for one in members if one.heartbeat.dropped],
            "spooled": sum(one.heartbeat.spool_bytes for one in members if one.state == "live"),
            "models": await asyncio.to_thread(fleet.model_totals, members, lists),
            "gpus": await asyncio.to_thread(fleet.gpu_totals, members),
            "causes": await asyncio.to_thread(fleet.drop_totals, members),
            "status": await site.store.status(),
            "workers": page_of(matching, given, size=_WORKERS_ON_A_PAGE),
            "gpu_total": fleet.gpu_total,
        },
    )


async def _worker(site: Site, service: str | None, worker: str) -> View:
    found = await site.store.fleet.workers(service=service, worker=worker, limit=1, after=None)
    if not found.items:
        raise NotFound("there is no such worker; it may have left the retention window")
    selector = Selector(service=found.items[0].worker.service, worker=worker)
    matches = functools.partial(records.matching_logs, selector, None)
    logs = await site.store.batches.search(Signal.LOGS, selector, matches, limit=_LOGS, after=None)
    shape = full_worker_shape(found.items[0])
    await canaries.add_verdicts(site.store, shape)
    return View(
        "worker.html",
        {
            "worker": shape,
            "logs": [shapes.log(one) for one in logs.items],
            "issues": await _issues(site.store, selector.service, worker),
        },
    )


async def _issues(store: Store, service: str | None, worker: str) -> list[Json]:
    """Those of the service's latest unresolved issues whose breakdown names the worker."""
    wanted = IssueFilter(service=service, statuses={"open", "regressed"})
    found: list[Json] = []
    for issue in (await store.issues.page(wanted, limit=_ISSUES, after=None)).items:
        details = await store.issues.details(issue.id)
        workers = details.breakdowns.get("worker") if details else None
        if workers and (count := dict(workers.values).get(worker)):
            found.append({"id": issue.id, "title": issue.state.head.title, "count": count})
    return found
