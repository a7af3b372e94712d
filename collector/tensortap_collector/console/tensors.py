"""The tensors' page: one replica's layers over time as a heat map, beside its peers'."""

import asyncio
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.facts import Source
from tensortap_collector.analyze.replicas import runs_model
from tensortap_collector.console.heat_map import JUMP, SHADES, Fault, lay_out
from tensortap_collector.console.pages import Site, View, page
from tensortap_collector.query import shapes, tensor_faults, tensors
from tensortap_collector.query.fleet import UNKNOWN_STATE, FleetWorker, Lifetimes, WorkerList
from tensortap_collector.query.params import BadParameter, Json, Parameters
from tensortap_collector.query.tensor_faults import TensorFault
from tensortap_collector.query.tensors import Standing, TensorReport
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector
from tensortap_collector.store.issue_parts import IssueStatus

_RANGES = {"1m": 60, "10m": 600, "1h": 3600}
_DEFAULT_RANGE = "10m"
_AFTERMATH = 30 * 10**6  # shown after the time that a link names
# The fleet only fills the pickers, and reading a large one takes as long as all the rest.
_LIFETIMES: Lifetimes = ((200, 20), (1000, 300))
_SERIES = 60
_TRIED = 5  # workers that differ, in the search for one that has reports
_STRIP_DOUBLINGS = 2  # from a strip's middle to each of its ends


@dataclass(frozen=True, slots=True)
class _Strip:
    """A standing, as percentages of a logarithmic axis with the peers' median in its middle."""

    standing: Standing
    own: float
    low: float
    high: float
    ratio: float
    far: bool


def routes(site: Site, workers: WorkerList) -> list[Route]:
    return [page(site, "/tensors", functools.partial(_tensors, workers))]


async def _tensors(workers: WorkerList, site: Site, request: Request) -> View:
    view = ("statistic", "range", "name", "layer", "at", "until")
    given = Parameters(request, *Source._fields, *view)
    statistic = _choice(given, "statistic", list(tensors.STATISTICS))
    chosen_range = _choice(given, "range", list(_RANGES), _DEFAULT_RANGE)
    length = _RANGES[chosen_range] * 10**6
    at = given.since("at")
    until = given.since("until") or (at and at + _AFTERMATH) or None
    wanted = Selector(
        service=given.text("service"),
        worker=given.text("worker"),
        model=given.text("model"),
        version=given.text("version"),
    )
    store, members = site.store, await workers.members(_LIFETIMES)
    shared = {"models": _models(members)}
    if (last := await _last(store, wanted, until)) is None:
        return View("tensors_empty.html", shared)
    if not (wanted.worker and wanted.model):
        last = await _most_troubled(store, wanted, last, length, until)

    source = last.source
    holders = [
        one
        for one in members
        if one.worker.service == source.service and (source.model, source.version) in one.models
    ]
    history, differences = await asyncio.gather(
        tensors.history(store, last, length=length),
        tensor_faults.differences(store, Selector(**source._asdict()), at=until),
    )
    reports = history.reports
    comparison = await tensors.compare(store, reports, holders)
    strips = {name: _strip(one) for name, one in comparison.layers.items()}
    drawn = await asyncio.to_thread(
        lay_out,
        reports,
        statistic=statistic,
        since=last.time - length,
        pattern=given.text("name"),
        blamed=[one.layer for one in differences],
        far=[name for name, strip in strips.items() if strip.far],
    )
    faults = await _dated(store, drawn.faults)
    blames = _in_execution_order(differences, drawn.blamed)
    layer = given.text("layer")
    return View(
        "tensors.html",
        {
            **shared,
            "source": source,
            "worker": last.origin.worker,
            "replicas": _replicas(holders, [source.worker, *comparison.peers]),
            "statistics": list(tensors.STATISTICS),
            "statistic": statistic,
            "ranges": list(_RANGES),
            "chosen_range": chosen_range,
            "map": drawn,
            "shades": SHADES,
            "jump": JUMP,
            "end": last.time,
            "last_healthy": next((r.time for r in reversed(reports) if not r.anomalous), None),
            "cut": history.cut,
            "earlier": history.earlier and shapes.timestamp(history.earlier),
            "faults": faults,
            "blames": blames,
            "first_bad": faults[0].layer if faults else next(iter(drawn.blamed.values()), None),
            "peers": comparison.peers,
            "strips": strips,
            "layer": layer,
            "series": await asyncio.to_thread(_series, reports, layer) if layer else [],
        },
    )


def _choice(given: Parameters, name: str, allowed: Sequence[str], default: str = "") -> str:
    if (value := given.text(name) or default or allowed[0]) not in allowed:
        raise BadParameter(f"{name} must be one of {', '.join(allowed)}")
    return value


async def _last(store: Store, selector: Selector, until: int | None) -> TensorReport | None:
    found = await tensors.search(store, selector, until=until, limit=1)
    return found.items[0] if found.items else None


async def _most_troubled(
    store: Store, wanted: Selector, last: TensorReport, length: int, until: int | None
) -> TensorReport:
    """The last report of a replica with an anomaly, or of one that differs, or else `last`."""
    filters = {name: getattr(wanted, name) for name in Source._fields}
    anomalies = tensors.Anomalies(**filters, since=max(last.time - length, 0))
    if anomaly := await _last(store, anomalies, last.time):
        return await _last(store, Selector(**anomaly.source._asdict()), last.time) or anomaly
    candidates = (
        dataclasses.replace(
            wanted,
            service=fault.issue.state.head.service,
            worker=worker,
            model=fault.model or wanted.model,
        )
        for fault in await tensor_faults.differences(store, wanted, at=until)
        if fault.issue.state.status is not IssueStatus.MUTED
        for worker in fault.workers
        if until or worker not in fault.ended
    )
    for candidate in itertools.islice(candidates, _TRIED):
        if found := await _last(store, candidate, last.time):
            return found
    return last


async def _dated(store: Store, faults: Sequence[Fault]) -> list[Fault]:
    """The earliest first. They begin with their issues: a range's first report only slides on."""
    issues = await asyncio.gather(*(store.issues.get(one.finding.issue_id) for one in faults))
    found = []
    for fault, issue in zip(faults, issues, strict=True):
        first = min(issue.first_seen, fault.first_time) if issue else fault.first_time
        dated = dataclasses.replace(fault, first_time=first, workers=issue.workers if issue else 1)
        # What another worker had first says nothing of the order on this one.
        found.append((fault.first_time if dated.workers > 1 else first, dated))
    return [fault for _, fault in sorted(found, key=lambda pair: pair[0])]


def _in_execution_order(
    differences: Iterable[TensorFault], rows: Mapping[str, str]
) -> list[TensorFault]:
    """Only a row can tell that an issue which names no model is about this one."""
    places = {name: at for at, name in enumerate(rows)}
    own = (one for one in differences if one.model or one.layer in rows)
    return sorted(own, key=lambda one: places.get(one.layer, len(places)))


def _models(members: Iterable[FleetWorker]) -> list[Json]:
    held = {
        (one.worker.service, *model)
        for one in members
        if one.state in ("live", UNKNOWN_STATE)
        for model in one.models
    }
    return [dict(zip(("service", "name", "version"), one, strict=True)) for one in sorted(held)]


def _replicas(holders: Iterable[FleetWorker], heard: Iterable[str]) -> list[tuple[str, str]]:
    """Ids and names. Those just `heard` may be newer than the list of the fleet."""
    names = {one: one for one in heard}
    names |= {one.worker.id: one.name for one in holders if runs_model(one.worker)}
    return sorted(names.items(), key=lambda pair: pair[1])


def _strip(standing: Standing) -> _Strip:
    def ratio(value: float) -> float:
        return value / standing.median if standing.median else math.inf if value else 1.0

    def place(value: float) -> float:
        share = math.log2(max(ratio(value), 1e-9)) / _STRIP_DOUBLINGS
        return round(50 + 46 * min(max(share, -1), 1), 1)

    own, low, high = standing.own, standing.low, standing.high
    far = not low / JUMP <= own <= high * JUMP
    return _Strip(standing, place(own), place(low), place(high), ratio(own), far)


def _series(reports: Sequence[TensorReport], layer: str) -> list[Json]:
    """A layer's figures in the latest reports that hold it, newest first."""
    rows: list[Json] = []
    for report in reversed(reports):
        if (summary := report.summary(layer)) is not None:
            rows.append({"time": report.time, "steps": report.steps, **shapes.summary(summary)})
            if len(rows) == _SERIES:
                break
    return rows
