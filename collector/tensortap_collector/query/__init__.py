"""The JSON API of docs/reference/api.md: every route under /api/v1."""

import functools

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.otlp import json
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import export, fleet, issues, records, requests, shapes
from tensortap_collector.query.params import (
    PAGING,
    Json,
    NotFound,
    Parameters,
    absent,
    fallback,
    listed,
    route,
    trace_id,
)
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector

__all__ = ["absent", "routes"]


def routes(store: Store) -> list[Route]:
    """With their full paths, /api/v1 included."""
    known = [
        route(store, "status", _status),
        *issues.routes(store),
        *requests.routes(store),
        route(store, "traces/{id}", _trace),
        route(store, "logs", _logs),
        route(store, "tensors", _tensors),
        *export.batch_routes(store),
        *fleet.routes(store),
        *export.parked_routes(store),
    ]
    return [*known, fallback(known)]


async def _status(store: Store, request: Request) -> Json:
    Parameters(request)
    return shapes.status(await store.status())


async def _trace(store: Store, request: Request) -> Json:
    Parameters(request)
    wanted = trace_id(request.path_params["id"])
    trace = ExportTraceServiceRequest()
    async for batch in store.batches.of_trace(wanted):
        trace.resource_spans.extend(records.spans_of_trace(batch, wanted))
    if not trace.resource_spans:
        raise NotFound("there is no such trace; it may have left the retention window")
    return json.to_json(trace)


async def _logs(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", "worker", "severity", "trace", "text", "since", *PAGING)
    selector = Selector(
        service=given.text("service"),
        worker=given.text("worker"),
        severity=given.severity(),
        trace_id=given.trace(),
        since=given.since(),
    )
    matches = functools.partial(records.matching_logs, selector, given.text("text"))
    page = await store.batches.search(
        Signal.LOGS, selector, matches, limit=given.limit(), after=given.cursor()
    )
    return listed("logs", page, shapes.log)


async def _tensors(store: Store, request: Request) -> Json:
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
