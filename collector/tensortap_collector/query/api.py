"""The routes under /api/v1."""

import functools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from tensortap_collector import otlp_json
from tensortap_collector.batch import Signal
from tensortap_collector.query import records, shapes
from tensortap_collector.query.parameters import BadParameter, Parameters, cursor_for, trace_id
from tensortap_collector.query.shapes import Json
from tensortap_collector.store import Store, StoreError
from tensortap_collector.store.page import Page
from tensortap_collector.store.timeline import Selector

T = TypeVar("T")
_Handler = Callable[[Store, Request], Awaitable[Json]]

_PAGING = ("limit", "cursor")


class _NotFound(LookupError):
    pass


def routes(store: Store) -> list[Route]:
    """With their full paths, /api/v1 included."""
    handlers: dict[str, _Handler] = {
        "status": _status,
        "issues": _issues,
        "issues/{id}": _issue,
        "traces/{id}": _trace,
        "logs": _logs,
        "tensors": _tensors,
        "workers": _workers,
        "models": _models,
    }
    return [
        Route(f"/api/v1/{path}", functools.partial(_answer, handler, store), name=path)
        for path, handler in handlers.items()
    ]


async def _answer(handler: _Handler, store: Store, request: Request) -> JSONResponse:
    try:
        return JSONResponse(await handler(store, request))
    except BadParameter as error:
        return JSONResponse({"error": str(error)}, 400)
    except _NotFound as error:
        return JSONResponse({"error": str(error)}, 404)
    except StoreError as error:
        return JSONResponse({"error": str(error)}, 503, {"Retry-After": "1"})


async def _status(store: Store, request: Request) -> Json:
    Parameters(request)
    return shapes.status(await store.status())


async def _issues(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", *_PAGING)
    page = await store.issues.page(
        service=given.text("service"), limit=given.limit(), after=given.cursor()
    )
    return _listed("issues", page, shapes.issue)


async def _issue(store: Store, request: Request) -> Json:
    Parameters(request)
    issue_id = request.path_params["id"].lower()
    # Anything else could name one of an issue's other keys.
    details = await store.issues.details(issue_id) if issue_id.isalnum() else None
    if details is None:
        raise _NotFound("there is no such issue; it may have expired")
    return shapes.issue_details(details)


async def _trace(store: Store, request: Request) -> Json:
    Parameters(request)
    wanted = trace_id(request.path_params["id"])
    trace = ExportTraceServiceRequest()
    async for batch in store.batches.of_trace(wanted):
        trace.resource_spans.extend(records.spans_of_trace(batch, wanted))
    if not trace.resource_spans:
        raise _NotFound("there is no such trace; it may have left the retention window")
    return otlp_json.to_json(trace)


async def _logs(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", "worker", "severity", "trace", "text", "since", *_PAGING)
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
    return _listed("logs", page, shapes.log)


async def _tensors(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", "model", "version", "worker", "name", "since", *_PAGING)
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
    return _listed("tensors", page, shapes.tensor)


async def _workers(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", *_PAGING)
    page = await store.fleet.workers(
        service=given.text("service"), limit=given.limit(), after=given.cursor()
    )
    return _listed("workers", page, shapes.worker)


async def _models(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", "model", "worker", *_PAGING)
    page = await store.fleet.models(
        service=given.text("service"),
        model=given.text("model"),
        worker=given.text("worker"),
        limit=given.limit(),
        after=given.cursor(),
    )
    return _listed("models", page, shapes.model)


def _listed(name: str, page: Page[T], shape: Callable[[T], Json]) -> Json:
    return {name: [shape(item) for item in page.items], "next_cursor": cursor_for(page.next)}
