"""The JSON API of docs/reference/api.md: every route under /api/v1."""

import asyncio
import functools

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import (
    batches,
    compare,
    find,
    issues,
    live_settings,
    parked,
    records,
    replica_list,
    requests,
    shapes,
    tensor_faults,
    traces,
    workers,
)
from tensortap_collector.query.params import (
    PAGING,
    BadParameter,
    Json,
    Parameters,
    absent,
    cursor_for,
    fallback,
    listed,
    route,
    trace_id,
)
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector

__all__ = ["absent", "routes"]


def routes(store: Store) -> list[Route]:
    """The routes, with their full paths.

    Each handler's docstring is its entry in the reference, and names the fields of its answer.
    """
    known = [
        route(store, "status", _status),
        *issues.routes(store),
        *requests.routes(store),
        *find.routes(store),
        route(store, "traces/{id}", _trace),
        route(store, "traces/{id}/summary", _trace_summary),
        route(store, "logs", _logs),
        route(store, "logs/new", _new_logs),
        route(store, "tensors", _tensors),
        *tensor_faults.routes(store),
        *batches.routes(store),
        *workers.routes(store),
        *live_settings.routes(store),
        *replica_list.routes(store),
        *compare.routes(store),
        *parked.routes(store),
    ]
    return [*known, fallback(known)]


async def _status(store: Store, request: Request) -> Json:
    """What is stored, and each destination's backlog.

    stored, held: the `spans`, `logs` and `metric_points` accepted so far, and still in Redis.
    repeated_batches: retries that were not stored again.
    issues_evicted: issues that were removed to make room.
    abandoned: items that waited for a destination when it was removed.
    index_errors: batches that queries miss a part of.
    notices: webhook messages `sent` and `dropped`.
    storage, retention: `format`, `shards`, `bytes`, `max_bytes`; `held_seconds`, `max_seconds`,
        `limited_by_bytes`.
    destinations: `name`, `signals`, `exported`, `backlog`, `parked`, `parked_reason`, `lost`,
        `dropped`, and `down` (`since`, `reason`).
    """
    Parameters(request)
    return shapes.status(await store.status())


async def _trace(store: Store, request: Request) -> Json:
    """A trace's spans as OTLP/JSON, in `resourceSpans`, up to 5,000 or 2 MiB a page."""
    cursor = Parameters(request, "cursor").cursor()
    return await traces.page(store, trace_id(request.path_params["id"]), cursor)


async def _trace_summary(store: Store, request: Request) -> Json:
    """Where a trace's time went, and what failed.

    id, duration_seconds, complete, counts, services: the trace as a whole.
    slowest: a span, with `span_id`, `name`, `service`, `worker`, `start_seconds`,
        `duration_seconds`, `own_seconds`.
    names, outlier: time by name, with `spans`, `failed`, `total_seconds`, `median_seconds`,
        `longest`; the name whose longest span stands out.
    failures, errors: failures (`message`, `spans`, `deepest`), and logged errors.
    """
    Parameters(request)
    return await traces.summary(store, trace_id(request.path_params["id"]))


_LOG_FILTERS = ("service", "worker", "severity", "trace", "text")


def _log_selector(given: Parameters) -> Selector:
    return Selector(
        service=given.text("service"),
        worker=given.text("worker"),
        severity=given.severity(),
        trace_id=given.trace(),
        since=given.since(),
    )


async def _new_logs(store: Store, request: Request) -> Json:
    """The `logs` that have arrived since `cursor`. `more` says to ask again at once, and `missed`
    counts those that were trimmed unread.
    """
    given = Parameters(request, *_LOG_FILTERS, "cursor")
    selector, text, tail = _log_selector(given), given.text("text"), store.log_tail
    position = given.cursor() or await tail.end()
    if not tail.is_position(position):
        raise BadParameter("cursor must be the next_cursor of an earlier answer")
    arrived = await tail.after(position, selector)

    def shaped() -> list[Json]:
        matches = (records.matching_logs(selector, text, batch) for batch in arrived.batches)
        found = [one for each in matches for _, _, one in each]
        return [shapes.log(one) for one in sorted(found, key=lambda one: one.time)]

    return {
        "logs": await asyncio.to_thread(shaped),
        "next_cursor": cursor_for(arrived.position),
        "more": arrived.has_more,
        "missed": arrived.missed,
    }


async def _logs(store: Store, request: Request) -> Json:
    """Log records, the newest first.

    `severity` is the lowest to show: `verbose`, `debug`, `info`, `warning` (or `warn`), `error`,
    `fatal`, or OpenTelemetry's number.

    logs: `time`, `service`, `worker`, `host`, `severity`, `severity_number`, `logger`, `message`,
        `event_name`, `trace_id`, `span_id`, `attributes`.
    """
    given = Parameters(request, *_LOG_FILTERS, "since", *PAGING)
    selector = _log_selector(given)
    matches = functools.partial(records.matching_logs, selector, given.text("text"))
    page = await store.batches.search(
        Signal.LOGS, selector, matches, limit=given.limit(), after=given.cursor()
    )
    return listed("logs", page, shapes.log)


async def _tensors(store: Store, request: Request) -> Json:
    """Each layer's statistics in each window of healthy steps. `name` is a shell pattern.

    tensors: `time`, `start`, `service`, `worker`, `model`, `version`, `steps`, `trace_id`,
        `position`, `name`, `dtype`, `shape`, `device`, and the fields of `tap.Stats`.
    """
    given = Parameters(request, "service", "model", "version", "worker", "name", "since", *PAGING)
    selector = Selector(
        service=given.text("service"),
        worker=given.text("worker"),
        model=given.text("model"),
        version=given.text("version"),
        since=given.since(),
    )
    matches = functools.partial(records.matching_tensors, selector, given.text("name"))
    page = await store.batches.search(
        Signal.TRACES, selector, matches, limit=given.limit(), after=given.cursor()
    )
    return listed("tensors", page, shapes.tensor)
