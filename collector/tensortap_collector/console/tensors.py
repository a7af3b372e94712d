"""The tensors' page: one replica's layers over time, beside its peers'."""

import asyncio
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.facts import Source
from tensortap_collector.analyze.values import ERROR
from tensortap_collector.console import heat_map
from tensortap_collector.console.pages import Site, View, page
from tensortap_collector.query import fleet, shapes, tensors
from tensortap_collector.query.answers import BadParameter, Json, Parameters
from tensortap_collector.query.fleet import WorkerList
from tensortap_collector.query.tensors import Report, Standing
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector
from tensortap_collector.store.issues import IssueFilter

_RANGES = {"1m": 60, "10m": 600, "1h": 3600}
_DEFAULT_RANGE = "10m"
_AFTERMATH = 30 * 10**6  # shown after the time that a link names
_CHOICES_SECONDS = 300  # the lists of models and replicas to choose from may be so old
_SERIES = 60
_OUTLIER_ISSUES = 10
_STRIP_DOUBLINGS = 2  # from a strip's middle to each of its ends


@dataclass(frozen=True, slots=True)
class _Blame:
    """A layer that an issue names."""

    layer: str
    issue_id: str
    title: str
    worker: str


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
    store, members = site.store, await workers.members(max_age=_CHOICES_SECONDS)
    shared = {"models": await asyncio.to_thread(fleet.model_totals, members)}
    if (last := await _last(store, wanted, until)) is None:
        return View("tensors_empty.html", shared)
    if not wanted.worker:
        last = await _most_troubled(store, wanted, last, length)

    history = await tensors.history(store, last, length=length)
    source, reports = last.source, history.reports
    drawn = await asyncio.to_thread(
        heat_map.heat_map,
        reports,
        statistic=statistic,
        since=last.time - length,
        pattern=given.text("name"),
    )
    comparison = await tensors.compare(store, reports)
    order = [row.layer for row in drawn.rows]
    outliers = await _outliers(store, source.service, drawn.times[0])
    blames = [one for one in outliers if one.worker == source.worker and one.layer in order]
    blames.sort(key=lambda blame: order.index(blame.layer))
    layer = given.text("layer")
    return View(
        "tensors.html",
        {
            **shared,
            "source": source,
            "worker": last.origin.worker,
            "replicas": [
                one.worker.id
                for one in members
                if one.worker.service == source.service
                and (source.model, source.version) in one.models
            ],
            "statistics": list(tensors.STATISTICS),
            "statistic": statistic,
            "ranges": list(_RANGES),
            "chosen_range": chosen_range,
            "map": drawn,
            "shades": heat_map.SHADES,
            "jump": heat_map.JUMP,
            "end": last.time,
            "last_healthy": next((r.time for r in reversed(reports) if not r.anomalous), None),
            "cut": history.cut,
            "earlier": history.earlier and shapes.timestamp(history.earlier),
            "blames": blames,
            "first_bad": next((one.layer for one in drawn.faults or blames), None),
            "peers": comparison.peers,
            "strips": {name: _strip(one) for name, one in comparison.layers.items()},
            "layer": layer,
            "series": await asyncio.to_thread(_series, reports, layer) if layer else [],
        },
    )


def _choice(given: Parameters, name: str, allowed: Sequence[str], default: str = "") -> str:
    if (value := given.text(name) or default or allowed[0]) not in allowed:
        raise BadParameter(f"{name} must be one of {', '.join(allowed)}")
    return value


async def _last(store: Store, selector: Selector, until: int | None) -> Report | None:
    found = await tensors.search(store, selector, until=until, limit=1)
    return found.items[0] if found.items else None


async def _most_troubled(store: Store, wanted: Selector, last: Report, length: int) -> Report:
    """The last report of a replica with an anomaly, or of one that diverges, or else `last`."""
    since = max(last.time - length, 0)
    anomalies = dataclasses.replace(wanted, severity=ERROR, since=since)
    if anomaly := await _last(store, anomalies, last.time):
        return await _last(store, Selector(**anomaly.source._asdict()), last.time) or anomaly
    for blame in (await _outliers(store, wanted.service, since))[:1]:
        return (
            await _last(store, dataclasses.replace(wanted, worker=blame.worker), last.time) or last
        )
    return last


async def _outliers(store: Store, service: str | None, since: int) -> list[_Blame]:
    """The layers that the comparison of replicas has found to diverge, the latest first."""
    wanted = IssueFilter(service=service, kinds={"divergence"}, since=since)
    found = []
    for issue in (await store.issues.page(wanted, limit=_OUTLIER_ISSUES, after=None)).items:
        details = await store.issues.details(issue.id)
        if details and "worker" in details.breakdowns:
            layer = details.samples[0].tensor
            found += [
                _Blame(layer, issue.id, issue.state.head.title, worker)
                for worker, _ in details.breakdowns["worker"].values
            ]
    return found


def _strip(standing: Standing) -> _Strip:
    def ratio(value: float) -> float:
        return value / standing.median if standing.median else math.inf if value else 1.0

    def place(value: float) -> float:
        share = math.log2(max(ratio(value), 1e-9)) / _STRIP_DOUBLINGS
        return round(50 + 46 * min(max(share, -1), 1), 1)

    own, low, high = standing.own, standing.low, standing.high
    far = not low / heat_map.JUMP <= own <= high * heat_map.JUMP
    return _Strip(standing, place(own), place(low), place(high), ratio(own), far)


def _series(reports: Sequence[Report], layer: str) -> list[Json]:
    """A layer's figures in the latest reports that hold it, newest first."""
    rows: list[Json] = []
    for report in reversed(reports):
        if (summary := report.summary(layer)) is not None:
            rows.append({"time": report.time, "steps": report.steps, **shapes.summary(summary)})
            if len(rows) == _SERIES:
                break
    return rows
