"""One issue's page, and changing an issue's status."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector import issue_words
from tensortap_collector.analyze.occurrences import place_of
from tensortap_collector.console.pages import Site, View, form_of, go_to, page
from tensortap_collector.console.stack import runs
from tensortap_collector.console.trend import TrendChart
from tensortap_collector.query import issues
from tensortap_collector.query.occurrences import match_request
from tensortap_collector.query.params import BadParameter, NotFound, Parameters
from tensortap_collector.store.breakdowns import WHOLE_LIFE
from tensortap_collector.store.issue_parts import PERIODS, IssueStatus
from tensortap_collector.store.issues import IssueDetails
from tensortap_proto.stored_pb2 import Occurrence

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
    """A value's share of an issue's occurrences, beside its share of the fleet."""

    value: str
    count: int
    of_issue: float
    of_fleet: float | None  # None when no live worker reports the dimension
    blamed: bool


@dataclass(frozen=True, slots=True)
class Dimension:
    """An issue's breakdown by one thing, such as the host."""

    name: str
    label: str
    shares: Sequence[Share]
    other: int


async def show(site: Site, request: Request) -> View:
    given = Parameters(request, "trend", "sample", "worker", "request", "unchanged")
    details = await issues.details_of(site.store, request, given)
    request_id = given.text("request")
    match = await match_request(site.store, details, request_id) if request_id else None
    # By its time, since each new occurrence moves the others along. Ranks may share a time.
    asked, worker = given.text("sample"), given.text("worker")
    alike = (one for one in details.samples if str(one.time_unix_micro) == asked)
    found = next((one for one in alike if worker in (None, one.worker)), None)
    shown = found or issues.featured_of(details, match)
    sample = await issues.sample_shape(site.store, details, shown)
    issue, covers = issues.issue_shape(details.issue), issues.window_shape(details)
    trend = details.issue.trend
    if not given.text("trend") and (period := details.window.period) != "1h":  # as the blame
        longer = await site.store.issues.get(
            issue["id"], period=period if period in PERIODS else "30d"
        )
        trend = longer.trend if longer else trend
    culprit = details.blame.culprit
    placed = culprit and place_of(shown).get(culprit.dimension)
    return View(
        "issue.html",
        {
            "issue": issue,
            "grouped_by": details.issue.state.head.grouped_by,
            "blame": details.blame,
            "covers": covers,
            "coverage": issue_words.coverage(covers, given.text("trend")),
            "periods": (*PERIODS, WHOLE_LIFE),
            "chart": TrendChart(trend),
            "dimensions": _dimensions(details),
            "samples": sorted(details.samples, key=lambda one: -one.time_unix_micro),
            "shown": shown,
            "on_culprit": placed in culprit.values if culprit and placed else None,
            "is_shared": _is_shared(details, shown),
            "stack": runs(shown.stack),
            "sample": sample,
            "evidence": issue_words.evidence(issue, sample),
            "advice": issue_words.advice(sample),
            "sample_gone": bool(asked) and found is None,
            "request": match and issues.match_shape(match),
            "unchanged": given.text("unchanged"),
        },
    )


def _is_shared(details: IssueDetails, shown: Occurrence) -> bool:
    """Whether other ranks share this occurrence, as when a check cannot tell them apart."""
    return any(
        one.worker != shown.worker
        and (one.time_unix_micro, one.sender.replica)
        == (shown.time_unix_micro, shown.sender.replica)
        for one in details.samples
        if one.sender.replica
    )


def _dimensions(details: IssueDetails) -> list[Dimension]:
    """The culprit's first."""
    culprit, fleet = details.blame.culprit, details.fleet.replicas
    found: list[Dimension] = []
    for name, label in _DIMENSIONS.items():
        if not (breakdown := details.breakdowns.get(name)):
            continue
        total = breakdown.total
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


def routes(site: Site) -> list[Route]:
    return [
        page(site, "/issues/{id}", show),
        page(site, "/issues/{id}/status", _after_sign_in),
        page(site, "/issues/{id}/status", _set_status, method="POST"),
    ]


async def _after_sign_in(site: Site, request: Request) -> Response:
    """A change that was refused leads here. It is not repeated, or a mere link could make one."""
    return go_to(request, f"issues/{issues.id_of(request)}?unchanged=1")


async def _set_status(site: Site, request: Request) -> Response:
    form, issue_id = await form_of(request), issues.id_of(request)
    if form.get("status") not in issues.SETTABLE:
        raise BadParameter("status must be open, resolved or muted")
    if await site.store.issues.set_status(issue_id, IssueStatus(form["status"])) is None:
        raise NotFound(issues.MISSING)
    path, _, query = form.get("next", f"issues/{issue_id}").partition("?")
    kept = {name: value for name, value in parse_qsl(query) if name != "unchanged"}
    # The issue may leave the list, which then says so.
    query = urlencode(kept if path else {**kept, "changed": issue_id})
    return go_to(request, f"{path}?{query}" if query else path)
