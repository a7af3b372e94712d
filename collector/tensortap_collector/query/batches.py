"""The routes that give stored OTLP requests, for `tensortap export` and `tensortap import`."""

import base64
import contextlib
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.resource import origin_of
from tensortap_collector.analyze.values import MAX_CLOCK_LEAD, believable_time
from tensortap_collector.otlp.batch import SERVICES, Signal
from tensortap_collector.query.params import (
    PAGING,
    BadParameter,
    Json,
    Parameters,
    cursor_for,
    route,
)
from tensortap_collector.store import Store
from tensortap_collector.store.batches import END_OF_TIME, Arrival, arrival_position

_PAGE_BYTES = 2 << 20  # looked at, whether or not they match
_PAGE_BATCHES = 1000

# The range travels in the cursor, or an age would move on from page to page.
_POSITION_BYTES = len(arrival_position(0))
_CURSOR = struct.Struct(f">QQ{_POSITION_BYTES}s{_POSITION_BYTES}s")


@dataclass(frozen=True, slots=True)
class _Wanted:
    since: int
    until: int
    service: str | None


def routes(store: Store) -> list[Route]:
    return [route(store, "batches", _batches), route(store, "batches/{id}", _is_held)]


async def _batches(store: Store, request: Request) -> Json:
    """The stored OTLP requests: `batches`, with `id`, `signal` and `data` (protobuf in base64)."""
    given = Parameters(request, "signal", "service", "since", "until", *PAGING)
    signals = [Signal(name) for name in given.choices("signal", list(Signal)) or Signal]
    limit = given.limit()
    since, until, after, up_to = await _bounds(store, given)
    wanted = _Wanted(since, until, given.text("service"))
    found: list[Json] = []
    size = looked_at = 0
    async for arrival in store.batches.arrivals(signals, after=after, up_to=up_to):
        if data := _select(arrival, wanted):
            encoded = base64.b64encode(data).decode()
            found.append({"id": arrival.digest.hex(), "signal": arrival.signal, "data": encoded})
        size, looked_at = size + len(arrival.batch.data), looked_at + 1
        if len(found) == limit or size >= _PAGE_BYTES or looked_at == _PAGE_BATCHES:
            cursor = _CURSOR.pack(since, until, arrival.position, up_to)
            return {"batches": found, "next_cursor": cursor_for(cursor)}
    return {"batches": found, "next_cursor": None}


async def _is_held(store: Store, request: Request) -> Json:
    """Whether that batch is still `held`."""
    Parameters(request)
    digest = request.path_params["id"]
    if not re.fullmatch("[0-9a-f]{32}", digest):
        raise BadParameter("a batch's id must be 32 hex digits")
    return {"id": digest, "held": await store.batches.holds(bytes.fromhex(digest))}


async def _bounds(store: Store, given: Parameters) -> tuple[int, int, bytes, bytes]:
    if (cursor := given.cursor()) is not None:
        with contextlib.suppress(struct.error):
            return _CURSOR.unpack(cursor)
        raise BadParameter("cursor must be the next_cursor of an earlier answer")
    since = given.since()
    until = given.since("until") if given.text("until") else END_OF_TIME
    if until <= since:
        raise BadParameter("until must be later than since")
    # A record can arrive any time after it was made, so `until` does not end the search.
    # What arrives from now on does, or a busy fleet would keep it going for ever.
    start = arrival_position(since - MAX_CLOCK_LEAD)  # Records may arrive before their own time.
    return since, until, start, await store.batches.last_arrival()


def _select(arrival: Arrival, wanted: _Wanted) -> bytes | None:
    """A batch stays whole where it can, because a store knows a repeat only by its bytes."""
    if wanted == _Wanted(0, END_OF_TIME, None):
        return arrival.batch.data
    request = arrival.signal.request_type.FromString(arrival.batch.data)
    resources = getattr(request, SERVICES[arrival.signal].nesting[0])
    kept = [
        resource
        for resource in resources
        if wanted.service in (None, origin_of(resource.resource).source.service)
    ]
    received = arrival.batch.received
    if not any(
        believable_time(start or end, received) < wanted.until
        and believable_time(end, received) >= wanted.since
        for resource in kept
        for start, end in _times(arrival.signal, resource)
    ):
        return None
    if len(kept) == len(resources):
        return arrival.batch.data
    cut: Any = arrival.signal.request_type()
    getattr(cut, SERVICES[arrival.signal].nesting[0]).extend(kept)
    return bytes(cut.SerializeToString())


def _times(signal: Signal, resource: Any) -> Iterator[tuple[int, int]]:
    """Each record's start, or 0 for a moment, and its end."""
    _, scopes, records = SERVICES[signal].nesting
    for scope in getattr(resource, scopes):
        for record in getattr(scope, records):
            if signal is Signal.TRACES:
                yield record.start_time_unix_nano, record.end_time_unix_nano
            elif signal is Signal.LOGS:
                yield 0, record.time_unix_nano or record.observed_time_unix_nano
            elif kind := record.WhichOneof("data"):
                yield from ((0, each.time_unix_nano) for each in getattr(record, kind).data_points)
