"""One issue: where it happens, and one of its occurrences in full."""

from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import Request

from tensortap_collector.console import stack
from tensortap_collector.console.pages import Site, View
from tensortap_collector.console.trend_chart import TrendChart
from tensortap_collector.query import issues
from tensortap_collector.query.answers import NotFound
from tensortap_collector.query.parameters import Parameters
from tensortap_collector.store import Store
from tensortap_collector.store.issues import IssueDetails

_DIMENSIONS = {
    "tensor": "Layer",
    "node": "Graph node",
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
            "stack": stack.runs(sample.stack),
            "sample": issues.occurrence_shape(sample),
            "sample_gone": bool(asked) and found is None,
            "gpus": await _gpus(store, details, sample.worker),
            "logs": await issues.logs_before(store, head.service, sample),
        },
    )


def _dimensions(details: IssueDetails) -> list[Dimension]:
    """The culprit's first."""
    culprit, fleet = details.blame.culprit, details.fleet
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
    """Of one worker. The issue remembers its GPU for longer than the fleet does."""
    counted = details.breakdowns.get("gpu")
    if counted and details.issue.workers == 1:
        return [value for value, _ in counted.values]
    service = details.issue.state.head.service
    seen = await store.fleet.workers(service=service, worker=worker, limit=1, after=None)
    for one in seen.items:
        if one.worker.gpu:
            return [one.worker.gpu]
        if one.beat:
            return [gpu.uuid for gpu in one.beat.heartbeat.gpus]
    return []
