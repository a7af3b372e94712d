"""The routes that list, retry and discard the batches that a destination refused."""

import functools
import re

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import shapes
from tensortap_collector.query.params import (
    PAGING,
    BadParameter,
    Json,
    NotFound,
    Parameters,
    json_body,
    listed,
    route,
)
from tensortap_collector.store import Store
from tensortap_collector.store.export import ParkedBatch, Release

_CHOICES = ("id", "destination", "signal")


def routes(store: Store) -> list[Route]:
    return [
        route(store, "parked", _list),
        route(store, "parked/retry", functools.partial(_release, "retry"), method="POST"),
        route(store, "parked/discard", functools.partial(_release, "discard"), method="POST"),
    ]


async def _list(store: Store, request: Request) -> Json:
    """The batches that destinations refused: `parked`, with `id`, `destination`, `signal`, `items`,
    `bytes`, `reason`, `parked_at`.
    """
    given = Parameters(request, "destination", "signal", *PAGING)
    page = await store.parked.page(
        destination=given.text("destination"),
        signal=_signal(given.text("signal")),
        limit=given.limit(),
        after=given.cursor(),
    )
    return listed("parked", page, _shape)


async def _release(action: Release, store: Store, request: Request) -> Json:
    """Act on the parked batches that the body chooses by `id`, `destination`, `signal` or `"all":
    true`, and count the `batches` and `items`.
    """
    Parameters(request)
    body = await json_body(request)
    # A misspelt or empty filter must not widen a discard to everything.
    if unknown := sorted(body.keys() - {*_CHOICES, "all"}):
        raise BadParameter(
            f"unknown field {unknown[0]!r}; this route takes id, destination, signal, all"
        )
    chosen = {name: body.get(name) for name in _CHOICES}
    for name, value in chosen.items():
        if value is not None and not (isinstance(value, str) and value and value.isprintable()):
            raise BadParameter(f"{name} must be printable text, and not empty")
    if any(chosen.values()) == (body.get("all") is True):
        raise BadParameter("give either an id, a destination or a signal, or else all")
    if chosen["id"] and not re.fullmatch("[0-9a-f]{16}", chosen["id"]):
        raise BadParameter("a parked batch's id is 16 hex digits")
    batches, items = await store.parked.release(
        action,
        batch_id=chosen["id"],
        destination=chosen["destination"],
        signal=_signal(chosen["signal"]),
    )
    if chosen["id"] and not batches:
        raise NotFound("there is no such parked batch")
    return {**chosen, "batches": batches, "items": items}


def _signal(name: str | None) -> Signal | None:
    try:
        return Signal(name) if name else None
    except ValueError:
        raise BadParameter(f"signal must be one of {', '.join(Signal)}") from None


def _shape(batch: ParkedBatch) -> Json:
    return {
        "id": batch.id,
        "destination": batch.destination,
        "signal": batch.signal,
        "items": batch.items,
        "bytes": batch.bytes,
        "reason": batch.reason,
        "parked_at": shapes.timestamp(batch.parked_at * 1000),
    }
