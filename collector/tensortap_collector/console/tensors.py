"""The tensors' page: one replica's layers over time as a heat map, beside its peers'."""

import asyncio
import dataclasses
import fnmatch
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.facts import Finding, Source
from tensortap_collector.analyze.values import ERROR
from tensortap_collector.console.pages import Site, View, page
from tensortap_collector.query import fleet, shapes, tensors
from tensortap_collector.query.fleet import WorkerList
from tensortap_collector.query.params import BadParameter, Json, Parameters
from tensortap_collector.query.tensors import Standing, TensorReport
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector
from tensortap_collector.store.issues import IssueFilter
from tensortap_proto.issue_kinds import IssueKind

COLUMNS = 60
SHADES = 9
MAX_ROWS = 160
# A typical rms so many times above or below the usual gets an arrow. Text in another script has
# moved one twice over.
JUMP = 2.5


@dataclass(frozen=True, slots=True)
class Cell:
    value: float | None = None
    shade: int | None = None
    jump: str = ""  # up or down
    anomaly: str = ""  # its kind


@dataclass(frozen=True, slots=True)
class Row:
    layer: str
    cells: Sequence[Cell]
    latest: float | None  # in a healthy window


@dataclass(frozen=True, slots=True)
class Fault:
    """The anomalies of one issue."""

    first_time: int
    count: int
    finding: Finding  # the one that names the layer most exactly

    @property
    def layer(self) -> str:
        return self.finding.occurrence.anomaly.tensor


@dataclass(frozen=True, slots=True)
class HeatMap:
    times: Sequence[int]  # where each column starts
    rows: Sequence[Row]
    hidden: int  # rows that matched and did not fit
    low: float  # the ends of the scale
    high: float
    faults: Sequence[Fault]  # the earliest first


def lay_out(
    reports: Sequence[TensorReport], *, statistic: str, since: int, pattern: str | None
) -> HeatMap:
    """`reports` are oldest first. A cell shows the largest value that falls in it."""
    start = max(min(report.start for report in reports), since)
    step = (reports[-1].time - start) // COLUMNS + 1
    grid: defaultdict[str, dict[int, float]] = defaultdict(dict)
    single: defaultdict[str, dict[int, float]] = defaultdict(dict)  # from anomalous steps
    marks: defaultdict[str, dict[int, str]] = defaultdict(dict)
    latest: dict[str, float | None] = {}
    findings = []
    for report in reports:
        measured, columns = report.measure(statistic), _columns(report, start, step)
        if report.anomalous:
            findings.append(finding := report.finding())
            anomaly = finding.occurrence.anomaly
            marks[anomaly.tensor][columns[-1]] = anomaly.kind
            measured.pop(anomaly.tensor, None)  # it would stretch the scale for all the others
        else:
            # The newest window's order holds, since a change of depth adds layers in between.
            latest = measured | {name: None for name in latest if name not in measured}
        for layer, value in measured.items():
            if value is not None:
                cells = (single if report.anomalous else grid)[layer]
                for column in columns:
                    cells[column] = max(value, cells.get(column, 0))

    jumps = _jumps(reports, start, step)
    layers = [name for name in _in_order(list(latest), findings) if _matches(name, pattern)]
    room = MAX_ROWS - len(blamed := [name for name in layers if name in marks][:MAX_ROWS])
    shown = {*blamed, *[name for name in layers if name not in marks][:room]}
    positive = [
        value for name in shown for value in (single[name] | grid[name]).values() if value > 0
    ]
    low, high = min(positive, default=0), max(positive, default=0)
    if high < 4 * low:  # or noise would use up the whole scale
        middle = math.sqrt(low) * math.sqrt(high)
        low, high = middle / 2, middle * 2
    return HeatMap(
        times=[start + column * step for column in range(COLUMNS)],
        rows=[
            Row(
                name,
                _cells(single[name] | grid[name], jumps[name], marks[name], low, high),
                latest.get(name),
            )
            for name in layers
            if name in shown
        ],
        hidden=len(layers) - len(shown),
        low=low,
        high=high,
        faults=_faults(findings),
    )


def _columns(report: TensorReport, start: int, step: int) -> range:
    """Those whose middle a report covers, or else the one in which it ends."""
    first = max(round((report.start - start) / step), 0)
    end = (report.time - start) / step
    return range(first, round(end)) or range(int(end), int(end) + 1)


def _in_order(layers: list[str], findings: Iterable[Finding]) -> list[str]:
    """Adds the blamed tensors that no window holds. A leaf runs before its block returns."""
    healthy, known = bool(layers), set(layers)
    for finding in findings:
        anomaly = finding.occurrence.anomaly
        before = [] if healthy else [layer.name for layer in anomaly.preceding]
        for name in (*before, anomaly.tensor):
            if name not in known:
                place = layers.index(anomaly.block) if anomaly.block in known else len(layers)
                layers.insert(place, name)
                known.add(name)
    return layers


def _matches(layer: str, pattern: str | None) -> bool:
    return not pattern or pattern in layer or fnmatch.fnmatchcase(layer, pattern)


def _jumps(
    reports: Sequence[TensorReport], start: int, step: int
) -> defaultdict[str, dict[int, str]]:
    """By layer and column. They compare like steps, since a window's totals follow its traffic."""
    series = defaultdict(list)
    for report in reports:
        for layer, rms in report.typical().items():
            series[layer, report.step_kind].append((rms, _columns(report, start, step)))
    jumps: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for (layer, _), levels in series.items():
        usual = statistics.median(rms for rms, _ in levels)
        for rms, columns in levels:
            if not usual / JUMP <= rms <= usual * JUMP:
                jumps[layer].update(dict.fromkeys(columns, "up" if rms > usual else "down"))
    return jumps


def _cells(
    values: dict[int, float], jumps: dict[int, str], marks: dict[int, str], low: float, high: float
) -> list[Cell]:
    cells = []
    for column in range(COLUMNS):
        if column in marks:
            cells.append(Cell(anomaly=marks[column]))
        elif (value := values.get(column)) is not None:
            cells.append(Cell(value, _shade(value, low, high), jumps.get(column, "")))
        else:
            cells.append(Cell())
    return cells


def _shade(value: float, low: float, high: float) -> int:
    if value <= low:
        return 0
    share = (math.log(value) - math.log(low)) / (math.log(high) - math.log(low))
    return min(int(share * SHADES), SHADES - 1)


def _faults(findings: Iterable[Finding]) -> list[Fault]:
    issues = defaultdict(list)
    for finding in findings:
        issues[finding.issue_id].append(finding)
    return [
        Fault(
            group[0].occurrence.time_unix_micro,
            len(group),
            max(group, key=lambda finding: finding.specificity),
        )
        for group in issues.values()
    ]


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
        lay_out,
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
            "shades": SHADES,
            "jump": JUMP,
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


async def _last(store: Store, selector: Selector, until: int | None) -> TensorReport | None:
    found = await tensors.search(store, selector, until=until, limit=1)
    return found.items[0] if found.items else None


async def _most_troubled(
    store: Store, wanted: Selector, last: TensorReport, length: int
) -> TensorReport:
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
    """The layers that a canary or the comparison of replicas has named, the latest first."""
    kinds = {IssueKind.CANARY, IssueKind.DIVERGENCE}
    wanted = IssueFilter(service=service, kinds=kinds, since=since)
    found = []
    for issue in (await store.issues.page(wanted, limit=_OUTLIER_ISSUES, after=None)).items:
        details = await store.issues.details(issue.id)
        if details and "worker" in details.breakdowns and (layer := details.samples[0].tensor):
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
