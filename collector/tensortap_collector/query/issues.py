"""The routes about issues, and their shapes."""

import asyncio
import dataclasses
import functools
from collections.abc import Mapping, Sequence, Set

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.occurrences import RECENT_SAMPLES
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import last_steps, records, shapes
from tensortap_collector.query.occurrences import RequestMatch, gpus_of, match_request
from tensortap_collector.query.params import (
    PAGING,
    BadParameter,
    Json,
    NotFound,
    Parameters,
    cursor_for,
    json_body,
    route,
)
from tensortap_collector.query.shapes import hex_id, optionals, summary, texts, timestamp
from tensortap_collector.store import Store, issue_parts
from tensortap_collector.store.batches import Selector
from tensortap_collector.store.breakdowns import WHOLE_LIFE, Breakdown, add_up
from tensortap_collector.store.issue_cursors import UnknownCursor
from tensortap_collector.store.issue_list import IssuePage, Order
from tensortap_collector.store.issue_parts import Issue, IssueStatus
from tensortap_collector.store.issues import IssueDetails, IssueFilter
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.stored_pb2 import Anomaly, ErrorStatus, FailedRequest, Occurrence

FILTERS = ("service", "status", "kind", "q", "since", "request_id")
KINDS = tuple(kind.value for kind in IssueKind)
SETTABLE = (IssueStatus.OPEN, IssueStatus.RESOLVED, IssueStatus.MUTED)
MISSING = "there is no such issue; it may have expired"

_PRECEDING_LOGS = 20
_PRECEDING_TIME = 5 * 60 * 10**6


def routes(store: Store) -> list[Route]:
    return [
        route(store, "issues", _list),
        route(store, "issues/{id}", _read),
        route(store, "issues/{id}/status", _set_status, method="POST"),
    ]


async def _list(store: Store, request: Request) -> Json:
    """Failures, grouped by cause. `q` searches titles, `sort` is `recent`, `rate` or `worst`, and
    `trend` is `1h`, `24h` or `30d`.

    issues: `id`, `title`, `kind`, `service`, `status`, `status_set_at`, `recovered_at`, `ongoing`,
        `count`, `period_count`, `rate` (a minute), `requests`, `workers`, `first_seen`,
        `last_seen`, `trend` (`start`, `step_seconds`, `counts`).
    total, by_status, overflow: how many match, and the `issues` and `occurrences` that were
        evicted.
    """
    given = Parameters(request, *FILTERS, "sort", "trend", *PAGING)
    wanted = filter_of(given, given.choices("status", list(IssueStatus)))
    order = order_of(given, Order.RECENT)
    try:
        page = await store.issues.page(
            wanted, limit=given.limit(), after=given.cursor(), period=period_of(given), order=order
        )
    except UnknownCursor:
        raise BadParameter("cursor is too old, or of another list; start again") from None
    issues, occurrences = await store.issues.overflow()
    return {
        "issues": [row_shape(one, page, order) for one in page.items],
        "next_cursor": cursor_for(page.next),
        "total": page.total,
        "by_status": page.by_status,
        "overflow": {"issues": issues, "occurrences": occurrences},
    }


async def _read(store: Store, request: Request) -> Json:
    """One issue, with these fields too. `trend`, which can be `all`, sets the blame's period.

    grouped_by, blame: sentences on why its occurrences belong together, and where they happen.
    blame_covers: `period`, `since`, `since_resolve`, `count`, `breakdowns`.
    culprit: what stands out, with `dimension`, `values`, `share`, `fleet_share`.
    shared_settings: what sets its replicas apart, with `name`, `value`, `others`.
    live_workers, live_replicas: the size of the service.
    breakdowns: `values` (`value`, `count`), `other` and `live_workers`, for each of `worker`,
        `replica`, `pod`, `host`, `gpu`, `gpu_model`, `gpu_driver`, `rank`, `model_version`,
        `service_version`, `tensor`, `node`.
    featured_sample, request: the index of the sample to show first; whether that of `request_id`
        was `kept`.
    samples: up to six occurrences, with `time`, `worker`, `host`, `replica`, `role`, `rank`,
        `model`, `model_version`, `gpus`, `type`, `message`, `count`, `tensor`, `logs`, `stack`,
        `context`, `trace_id`, `span_id`, `request_ids`, and `error_status` (a `tap.Status`).
    samples.anomaly: as `tap.Anomaly`, with `model`, `version`, `statistics`.
    samples.last_steps: `start`, `seconds`, `state`, `model`, `phase`, `shape`, `load`, `sequences`,
        `context`, `queued`, `kv_cache_usage`, `host_bytes`, `gpu_bytes`, `requests`, `request_ids`.
    samples.out_of_memory: `explanation`, `history`, `source` (`gpu`, `host`, `arena`, `kernel`,
        `killed_near_limit`), `causes` (`outsized_batch`, `leak`, `fragmentation`, `neighbour`),
        `requested_bytes`, `capacity_bytes`, `free_bytes`, `allocated_bytes`, `unused_bytes`, `gpu`,
        `gpu_processes` (`pid`, `used_bytes`, `own`), `resident_bytes`, `address_space_bytes`,
        `address_limit_bytes`, `cgroup_used_bytes`, `cgroup_limit_bytes`, `cgroup_oom_kills`.
    """
    given = Parameters(request, "trend", "request_id")
    details = await details_of(store, request, given)
    asked = given.text("request_id")
    match = await match_request(store, details, asked) if asked else None
    featured = featured_of(details, match)
    listed = _listed_samples(details.samples, featured)
    samples = await asyncio.gather(*(sample_shape(store, details, one) for one in listed))
    culprit = details.blame.culprit
    return {
        **issue_shape(details.issue),
        "grouped_by": details.issue.state.head.grouped_by or None,
        "blame": details.blame.sentence,
        "blame_covers": {
            **window_shape(details),
            "breakdowns": _breakdowns(details, details.breakdowns),
        },
        "culprit": dataclasses.asdict(culprit) if culprit else None,
        "shared_settings": [
            {"name": one.name, "value": one.ours[0], "others": one.theirs}
            for one in details.blame.settings
        ],
        "live_workers": details.fleet.workers.total,
        "live_replicas": details.fleet.replicas.total,
        "samples": samples,
        "featured_sample": listed.index(featured),
        **({"request": match_shape(match)} if match else {}),
        "breakdowns": _breakdowns(details, add_up(details.whole_life)),
    }


async def _set_status(store: Store, request: Request) -> Json:
    """Set the `status` in the body, `open`, `resolved` or `muted`, and return the issue."""
    Parameters(request)
    body = await json_body(request)
    if body.keys() != {"status"} or body["status"] not in SETTABLE:
        raise BadParameter('the body must be {"status": "open"}, or "resolved" or "muted"')
    issue = await store.issues.set_status(id_of(request), IssueStatus(body["status"]))
    if issue is None:
        raise NotFound(MISSING)
    return issue_shape(issue)


def filter_of(given: Parameters, statuses: Set[str]) -> IssueFilter:
    return IssueFilter(
        service=given.text("service"),
        statuses=statuses,
        kinds=given.choices("kind", KINDS),
        words=(given.text("q") or "").casefold().split(),
        since=given.since(),
        request_id=given.text("request_id"),
    )


def order_of(given: Parameters, default: Order) -> Order:
    try:
        return Order(given.text("sort") or default)
    except ValueError:
        raise BadParameter(f"sort must be one of {', '.join(Order)}") from None


def row_shape(found: Issue, page: IssuePage, order: Order) -> Json:
    """The most recent ones are listed without the look at the fleet that `ongoing` takes."""
    ongoing = None if order is Order.RECENT else found.id in page.ongoing
    return {**issue_shape(found), "ongoing": ongoing}


def id_of(request: Request) -> str:
    issue_id: str = request.path_params["id"].lower()
    if not issue_id.isalnum():  # it could name one of an issue's other keys
        raise NotFound(MISSING)
    return issue_id


def period_of(given: Parameters) -> str:
    period = given.text("trend") or "1h"
    if period not in issue_parts.PERIODS:
        raise BadParameter(f"trend must be one of {', '.join(issue_parts.PERIODS)}")
    return period


async def details_of(store: Store, request: Request, given: Parameters) -> IssueDetails:
    periods, period = (*issue_parts.PERIODS, WHOLE_LIFE), given.text("trend")
    if period and period not in periods:
        raise BadParameter(f"trend must be one of {', '.join(periods)}")
    if (details := await store.issues.details(id_of(request), period=period)) is None:
        raise NotFound(MISSING)
    return details


def featured_of(details: IssueDetails, match: RequestMatch | None) -> Occurrence:
    return match.sample if match and match.sample else details.featured


def _listed_samples(samples: Sequence[Occurrence], featured: Occurrence) -> list[Occurrence]:
    """The title's and at most five more. A featured one from earlier replaces the last of those."""
    listed = list(samples[: 1 + RECENT_SAMPLES])
    return listed if featured in listed else [*listed[:-1], featured]


def window_shape(details: IssueDetails) -> Json:
    window = details.window
    return {
        "period": window.period,
        "since": timestamp(max(window.start, details.issue.first_seen)),
        "since_resolve": window.since_resolve,
        "count": window.count,
    }


def match_shape(match: RequestMatch) -> Json:
    found = match.failure or match.sample
    place = _request(found) if found else dict.fromkeys(("time", "worker", "trace_id"))
    return {"id": match.request_id, "kept": match.sample is not None, **place}


async def sample_shape(store: Store, details: IssueDetails, sample: Occurrence) -> Json:
    gpus, logs = await asyncio.gather(
        gpus_of(store, details, sample),
        _logs_before(store, details.issue.state.head.service, sample),
    )
    named = [{"uuid": gpu.uuid, **optionals(gpu, "index")} for gpu in gpus]
    return {**occurrence_shape(sample), "gpus": named, "logs": logs}


async def _logs_before(store: Store, service: str, sample: Occurrence) -> list[Json]:
    """Oldest first. They are looked up now, since they travel in other batches than errors do."""
    time = sample.time_unix_micro
    selector = Selector(service=service, worker=sample.worker, since=max(time - _PRECEDING_TIME, 0))
    matches = functools.partial(records.matching_logs, selector, None)
    page = await store.batches.search(
        Signal.LOGS, selector, matches, limit=_PRECEDING_LOGS, after=time.to_bytes(8)
    )
    return [shapes.log(found) for found in reversed(page.items)]


def issue_shape(found: Issue) -> Json:
    state = found.state
    return {
        "id": found.id,
        "title": state.head.title,
        "kind": state.head.kind,
        "service": state.head.service,
        "status": state.status,
        "status_set_at": timestamp(state.status_at) if state.status_at else None,
        "recovered_at": timestamp(state.recovered_at) if state.recovered_at else None,
        "count": found.count,
        "period_count": sum(found.trend.counts),
        "rate": round(found.rate, 3),
        "requests": found.requests,
        "workers": found.workers,
        "first_seen": timestamp(found.first_seen),
        "last_seen": timestamp(state.last_seen),
        "trend": {
            "start": timestamp(found.trend.start),
            "step_seconds": found.trend.step_seconds,
            "counts": found.trend.counts,
        },
        **({} if found.request is None else {"request": _request(found.request)}),
    }


def _request(found: FailedRequest | Occurrence) -> Json:
    return {
        "time": timestamp(found.time_unix_micro),
        "worker": found.worker,
        "trace_id": hex_id(found.trace_id),
    }


def _breakdowns(details: IssueDetails, counted: Mapping[str, Breakdown]) -> Json:
    live = details.fleet.workers.counts
    return {name: _breakdown(one, live.get(name)) for name, one in counted.items()}


def _breakdown(breakdown: Breakdown, live: Mapping[str, float] | None) -> Json:
    return {
        "values": [{"value": value, "count": count} for value, count in breakdown.values],
        "other": breakdown.other,
        "live_workers": {value: live.get(value, 0) for value, _ in breakdown.values}
        if live
        else None,
    }


def occurrence_shape(found: Occurrence) -> Json:
    return {
        "time": timestamp(found.time_unix_micro),
        **texts(found, "worker", "host", "type", "stack", "context"),
        **texts(found.sender, "replica", "role", "rank"),
        "model": found.model or found.anomaly.model or None,
        "model_version": found.model_version or found.anomaly.version or None,
        "message": found.message,
        "count": found.count or 1,
        "tensor": found.tensor or found.anomaly.tensor or None,
        "trace_id": hex_id(found.trace_id),
        "span_id": hex_id(found.span_id),
        "request_ids": list(found.request_ids),
        "anomaly": _anomaly(found.anomaly) if found.HasField("anomaly") else None,
        "error_status": _error(found.error_status) if found.HasField("error_status") else None,
        "last_steps": last_steps.last_steps(found),
        "out_of_memory": last_steps.out_of_memory(found),
    }


def _error(found: ErrorStatus) -> Json:
    return {
        **texts(found, "code", "description", "file", "function"),
        **texts(found, "node_name", "operator", "input_name"),
        **optionals(found, "line", "node_index"),
        "function_stack": list(found.function_stack),
    }


def _anomaly(found: Anomaly) -> Json:
    return {
        **texts(found, "kind", "model", "version", "tensor", "block"),
        **optionals(found, "limit", "attributed"),
        "rows": list(found.rows),
        "statistics": summary(found.statistics),
        "preceding": [summary(layer) for layer in found.preceding],
    }
