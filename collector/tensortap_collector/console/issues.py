"""The list of issues, one issue's page, and changing an issue's status."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector.console.pages import Site, View, form_of, go_to, page
from tensortap_collector.query import issues
from tensortap_collector.query.params import BadParameter, NotFound, Parameters, cursor_for
from tensortap_collector.store import Store
from tensortap_collector.store.issue_parts import IssueStatus, Trend
from tensortap_collector.store.issues import IssueDetails

_FRAME = re.compile(r'\s+File "')
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]")
_INNERMOST = 2  # frames that always show, since that is where it failed
_SHORTEST_FOLD = 3


@dataclass(frozen=True, slots=True)
class StackEntry:
    """A frame with its source lines, or any other line."""

    line: str
    source: str = ""
    is_frame: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    entries: Sequence[StackEntry]
    folded: bool


def runs(stack: str) -> list[Run]:
    """Every line, in order. Of a stack that is not Python's, nothing is folded."""
    found = []
    for are_frames, group in itertools.groupby(_entries(stack), lambda entry: entry.is_frame):
        entries = list(group)
        outer = entries[:-_INNERMOST] if are_frames else []
        for library, same in itertools.groupby(outer, lambda e: bool(_LIBRARY.search(e.line))):
            frames = list(same)
            found.append(Run(frames, folded=library and len(frames) >= _SHORTEST_FOLD))
        found.append(Run(entries[len(outer) :], folded=False))
    return found


def _entries(stack: str) -> list[StackEntry]:
    entries: list[StackEntry] = []
    for line in stack.splitlines():
        if _FRAME.match(line):
            entries.append(StackEntry(line, is_frame=True))
        elif entries and entries[-1].is_frame and line.startswith("  "):
            frame = entries.pop()
            entries.append(StackEntry(frame.line, f"{frame.source}{line}\n", is_frame=True))
        else:
            entries.append(StackEntry(line))
    return entries


_LOWEST = 8.0  # percent of the height, so that one occurrence shows beside a storm
_UNITS = {60: "minute", 3600: "hour", 86400: "day"}


@dataclass(frozen=True, slots=True)
class Bar:
    position: int
    start: int  # Unix microseconds
    count: int
    height: float  # percent


@dataclass(frozen=True, slots=True)
class TrendChart:
    trend: Trend

    @property
    def width(self) -> int:
        return len(self.trend.counts)

    @property
    def unit(self) -> str:
        return _UNITS[self.trend.step_seconds]

    @property
    def peak(self) -> int:
        return max(self.trend.counts)

    @property
    def description(self) -> str:
        total = f"{sum(self.trend.counts):,} in the last {self.width} {self.unit}s"
        return f"{total}, at most {self.peak:,} in one {self.unit}" if self.peak else total

    def bars(self) -> Iterator[Bar]:
        peak = self.peak
        for position, count in enumerate(self.trend.counts):
            if count:
                start = self.trend.start + position * self.trend.step_seconds * 10**6
                yield Bar(position, start, count, round(max(100 * count / peak, _LOWEST), 1))

    def outline(self) -> str:
        """Of all the bars, as one SVG path."""
        return "".join(f"M{bar.position} 100v-{bar.height}h.8V100z" for bar in self.bars())


_DIMENSIONS = {
    "tensor": "Layer",
    "node": "Graph node",
    "replica": "Replica",
    "pod": "Pod",
    "host": "Host",
    "gpu": "GPU",
    "worker": "Worker",
    "model_version": "Model version",
    "service_version": "Service version",
    "gpu_driver": "Driver",
    "gpu_model": "GPU model",
    "rank": "Rank",
}


@dataclass(frozen=True, slots=True)
class Share:
    value: str
    count: int
    of_issue: float
    of_fleet: float | None  # None when no live worker reports the dimension
    blamed: bool


@dataclass(frozen=True, slots=True)
class Dimension:
    name: str
    label: str
    shares: Sequence[Share]
    other: int


async def show(site: Site, request: Request) -> View:
    given, store = Parameters(request, "trend", "sample"), site.store
    period = issues.period_of(given)
    if (details := await store.issues.details(issues.id_of(request), period=period)) is None:
        raise NotFound(issues.MISSING)
    # By its time, since each new occurrence moves the others along.
    asked = given.text("sample")
    found = next((one for one in details.samples if str(one.time_unix_micro) == asked), None)
    newest_first = sorted(details.samples, key=lambda one: -one.time_unix_micro)
    sample = found or (newest_first[0] if asked else details.samples[0])
    head = details.issue.state.head
    return View(
        "issue.html",
        {
            "issue": issues.issue_shape(details.issue),
            "grouped_by": head.grouped_by,
            "blame": details.blame,
            "chart": TrendChart(details.issue.trend),
            "period": period,
            "dimensions": _dimensions(details),
            "samples": newest_first,
            "shown": sample,
            "stack": runs(sample.stack),
            "sample": issues.occurrence_shape(sample),
            "sample_gone": bool(asked) and found is None,
            "gpus": await _gpus(store, details, sample.worker),
            "logs": await issues.logs_before(store, head.service, sample),
        },
    )


def _dimensions(details: IssueDetails) -> list[Dimension]:
    """The culprit's first."""
    culprit, fleet = details.blame.culprit, details.fleet.replicas
    found: list[Dimension] = []
    for name, label in _DIMENSIONS.items():
        if not (breakdown := details.breakdowns.get(name)):
            continue
        total = breakdown.other + sum(count for _, count in breakdown.values)
        live = fleet.counts.get(name)
        blamed = culprit.values if culprit and culprit.dimension == name else ()
        shares = [
            Share(
                value=value,
                count=count,
                of_issue=count / max(total, 1),
                of_fleet=live.get(value, 0) / fleet.total if live else None,
                blamed=value in blamed,
            )
            for value, count in breakdown.values
        ]
        found.insert(0 if blamed else len(found), Dimension(name, label, shares, breakdown.other))
    return found


async def _gpus(store: Store, details: IssueDetails, worker: str) -> list[str]:
    """Those of one worker that may have had the issue, which outlasts the fleet's memory."""
    counted = details.breakdowns.get("gpu")
    named = [value for value, _ in counted.values] if counted else []
    if named and details.issue.workers == 1:
        return named
    service = details.issue.state.head.service
    seen = await store.fleet.workers(service=service, worker=worker, limit=1, after=None)
    for one in seen.items:
        if one.worker.gpu:
            return [one.worker.gpu]
        if one.latest:
            watched = [gpu.uuid for gpu in one.latest.heartbeat.gpus]
            return [uuid for uuid in watched if uuid in named] or watched
    return []


_PAGE = 50
_UNRESOLVED = frozenset({IssueStatus.OPEN, IssueStatus.REGRESSED})


def routes(site: Site) -> list[Route]:
    return [
        page(site, "/", _list),
        page(site, "/issues", _to_list),
        page(site, "/find", _find),
        page(site, "/issues/{id}", show),
        page(site, "/issues/{id}/status", _set_status, method="POST"),
    ]


async def _list(site: Site, request: Request) -> View:
    store = site.store.issues
    given = Parameters(request, *issues.FILTERS, "trend", "cursor", "changed")
    chosen = given.choices("status", ["all", *IssueStatus])
    # Why a request failed does not depend on what has been done about it since.
    everything = "all" in chosen or (not chosen and given.text("request_id"))
    wanted = issues.filter_of(given, frozenset() if everything else chosen or _UNRESOLVED)
    period = issues.period_of(given)
    found = await store.page(wanted, limit=_PAGE, after=given.cursor(), period=period)
    changed = given.text("changed") or ""
    just_changed = await store.get(changed) if changed.isalnum() else None
    return View(
        "issues.html",
        {
            "rows": [(issues.issue_shape(one), TrendChart(one.trend)) for one in found.items],
            "next_cursor": cursor_for(found.next),
            "tab": "all" if everything else ",".join(sorted(chosen)),
            "period": period,
            "kinds": issues.KINDS,
            "filtered": any(given.text(name) for name in issues.FILTERS if name != "status"),
            "changed": just_changed and issues.issue_shape(just_changed),
            "evicted": (await store.overflow())[0],
            "has_data": bool(found.items) or await _has_data(site),
        },
    )


async def _has_data(site: Site) -> bool:
    return any((await site.store.status()).stored.values())


async def _to_list(site: Site, request: Request) -> Response:
    return go_to(request, f"?{request.query_params}")


async def _find(site: Site, request: Request) -> Response:
    """A request's id can look like either of the others, so the store decides."""
    store, wanted = site.store, (Parameters(request, "id").text("id") or "").strip()
    if re.fullmatch("[0-9a-fA-F]{16,32}", wanted):
        if await store.issues.get(wanted.lower()):
            return go_to(request, f"issues/{wanted.lower()}")
        if len(wanted) == 32 and not (await store.requests.history(wanted)).parts:
            return go_to(request, f"traces/{wanted.lower()}")
    return go_to(request, f"requests/{quote(wanted, safe='')}")


async def _set_status(site: Site, request: Request) -> Response:
    form, issue_id = await form_of(request), issues.id_of(request)
    if form.get("status") not in issues.SETTABLE:
        raise BadParameter("status must be open, resolved or muted")
    if await site.store.issues.set_status(issue_id, IssueStatus(form["status"])) is None:
        raise NotFound(issues.MISSING)
    path, _, query = form.get("next", f"issues/{issue_id}").partition("?")
    if not path:  # The issue may leave the list, which then says so.
        query = urlencode(dict(parse_qsl(query), changed=issue_id))
    return go_to(request, f"{path}?{query}" if query else path)
