"""One issue's page, and changing an issue's status."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector.console.pages import Site, View, form_of, go_to, page
from tensortap_collector.console.trend import TrendChart
from tensortap_collector.query import issues
from tensortap_collector.query.params import BadParameter, NotFound, Parameters
from tensortap_collector.store import Store
from tensortap_collector.store.issue_parts import IssueStatus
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


def routes(site: Site) -> list[Route]:
    return [
        page(site, "/issues/{id}", show),
        page(site, "/issues/{id}/status", _set_status, method="POST"),
    ]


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
