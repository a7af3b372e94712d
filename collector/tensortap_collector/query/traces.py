"""Reads a trace of any size in bounded memory: in pages, or as a tree with its logs."""

import asyncio
import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from tensortap_collector.analyze import values
from tensortap_collector.analyze.resource import origin_of
from tensortap_collector.analyze.spans import (
    NameTotal,
    Node,
    failure_of,
    failures,
    in_tree_order,
    node_of,
    timing,
)
from tensortap_collector.otlp import json
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import records, shapes
from tensortap_collector.query.params import BadParameter, Json, NotFound, cursor_for
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Selector, StoredBatch

PAGE_SPANS, _PAGE_BYTES = 5_000, 2 << 20
MAX_SPANS, _MAX_BYTES = 50_000, 16 << 20  # of a tree
MAX_LOGS = 20_000
_LISTED = 100  # names, failures and errors in a summary
_MORE_FAILURES, _MORE_BYTES = 1_000, 4 << 20  # that a full tree or log still takes
MAX_READ_BYTES = 256 << 20  # of batches, for a page or a tree
_LEAST_BYTES = 16 << 10  # that a batch counts as, for its round trip
_READ_IN_PLACE = 64 << 10  # more would hold up ingest and the probes

_OFFSET = struct.Struct(">I")  # ends a cursor: the trace's spans in its batch that have been sent


@dataclass(slots=True)
class _Budget:
    """How many more records, and bytes, an answer may take."""

    items: int
    bytes: int

    def take(self, item: Span | LogRecord) -> bool:
        if self.items <= 0 or self.bytes <= 0:
            return False
        self.items, self.bytes = self.items - 1, self.bytes - item.ByteSize()
        return True


class _Reader:
    """Gathers those spans of a trace that `keeps` accepts, each once."""

    def __init__(self, trace_id: bytes) -> None:
        self.trace_id = trace_id
        self.found: list[tuple[ResourceSpans, int]] = []  # each with its arrival
        self.read = 0
        self._kept: set[tuple[bytes, int]] = set()

    async def add(self, batch: StoredBatch, keeps: Callable[[int, Span], bool]) -> None:
        """`keeps` gets each span after its number among the trace's spans in the batch."""
        self.read += max(len(batch.data), _LEAST_BYTES)
        resources = self._pick(batch, keeps)
        is_small = len(batch.data) <= _READ_IN_PLACE
        picked = list(resources) if is_small else await asyncio.to_thread(lambda: list(resources))
        self.found += ((resource, batch.received) for resource in picked)

    def _pick(
        self, batch: StoredBatch, keeps: Callable[[int, Span], bool]
    ) -> Iterator[ResourceSpans]:
        """Copies, since a span would keep its whole batch in memory."""
        number = 0
        for resource in ExportTraceServiceRequest.FromString(batch.data).resource_spans:
            scopes = []
            for scope in resource.scope_spans:
                spans = []
                for span in (span for span in scope.spans if span.trace_id == self.trace_id):
                    key = (span.span_id, span.start_time_unix_nano)
                    if key not in self._kept and keeps(number, span):
                        self._kept.add(key)
                        spans.append(span)
                    number += 1
                if spans:
                    scopes.append(
                        ScopeSpans(scope=scope.scope, schema_url=scope.schema_url, spans=spans)
                    )
            if scopes:
                yield ResourceSpans(
                    resource=resource.resource, schema_url=resource.schema_url, scope_spans=scopes
                )


async def page(store: Store, trace_id: bytes, cursor: bytes | None) -> Json:
    """As OTLP/JSON, with a `next_cursor` if there is more."""
    if cursor is not None and len(cursor) <= _OFFSET.size:
        raise BadParameter("cursor must be the next_cursor of an earlier answer")
    reader, room = _Reader(trace_id), _Budget(PAGE_SPANS, _PAGE_BYTES)
    start, position, following = cursor or b"", b"", None

    def keeps(number: int, span: Span) -> bool:
        nonlocal following
        if following or (place := position + _OFFSET.pack(number)) < start:
            return False
        if reader.read > MAX_READ_BYTES or not room.take(span):
            following = place
        return not following

    batches = store.batches.of_trace(trace_id, start=start[: -_OFFSET.size])
    async with contextlib.aclosing(batches):
        async for position, batch in batches:  # noqa: B007 (`keeps` reads it)
            await reader.add(batch, keeps)
            if following:
                break
    if not (reader.found or cursor or following):
        raise NotFound("there is no such trace; it may have left the retention window")
    trace = ExportTraceServiceRequest(resource_spans=(one for one, _ in reader.found))
    document: Json = {"resourceSpans": []} | await asyncio.to_thread(json.to_json, trace)
    return document | {"next_cursor": cursor_for(following)} if following else document


@dataclass(frozen=True, slots=True)
class Tree:
    """A trace's spans, as far as they fit."""

    nodes: Sequence[Node]  # depth first
    left_out: int  # spans that were read, and for which there was no room
    failures_left_out: int  # among those
    is_read: bool  # to its end


async def tree(store: Store, trace_id: bytes) -> Tree:
    """The spans that arrived first, and beyond those the ones that failed."""
    reader, is_read = _Reader(trace_id), True
    room, reserve = _Budget(MAX_SPANS, _MAX_BYTES), _Budget(_MORE_FAILURES, _MORE_BYTES)
    left_out = failures_left_out = 0

    def keeps(_: int, span: Span) -> bool:
        nonlocal left_out, failures_left_out
        if room.take(span) or ((has_failed := bool(failure_of(span))) and reserve.take(span)):
            return True
        left_out, failures_left_out = left_out + 1, failures_left_out + has_failed
        return False

    async with contextlib.aclosing(store.batches.of_trace(trace_id)) as batches:
        async for _, batch in batches:
            if not (is_read := reader.read <= MAX_READ_BYTES):
                break
            await reader.add(batch, keeps)
    nodes = await asyncio.to_thread(in_tree_order, _nodes(reader.found))
    return Tree(nodes, left_out, failures_left_out, is_read)


def _nodes(found: Iterable[tuple[ResourceSpans, int]]) -> Iterator[Node]:
    for resource, received in found:
        worker = origin_of(resource.resource).worker
        for scope in resource.scope_spans:
            yield from (node_of(span, worker, received) for span in scope.spans)


@dataclass(frozen=True, slots=True)
class Log:
    found: records.FoundLog
    severity: int
    span_id: str


@dataclass(frozen=True, slots=True)
class Logs:
    """A trace's log records, as far as they fit."""

    records: Sequence[Log]  # the oldest first
    left_out: int  # records that were read, and for which there was no room
    errors_left_out: int  # among those
    is_read: bool  # to their end

    @property
    def errors(self) -> list[Log]:
        return [log for log in self.records if log.severity >= values.ERROR]


async def logs(store: Store, trace_id: bytes) -> Logs:
    """The records that arrived first, and beyond those the errors."""
    room, reserve = _Budget(MAX_LOGS, _MAX_BYTES), _Budget(_MORE_FAILURES, _MORE_BYTES)
    kept: list[Log] = []
    read = left_out = errors_left_out = 0

    def add(batch: StoredBatch) -> None:
        nonlocal left_out, errors_left_out
        for _, _, found in records.matching_logs(Selector(trace_id=trace_id), None, batch):
            record = found.record
            is_error = (severity := values.severity_of(record)) >= values.ERROR
            if room.take(record) or (is_error and reserve.take(record)):
                kept.append(Log(found, severity, record.span_id.hex()))
            else:
                left_out, errors_left_out = left_out + 1, errors_left_out + is_error

    is_read = True
    async with contextlib.aclosing(store.batches.of_trace(trace_id, signal=Signal.LOGS)) as batches:
        async for _, batch in batches:
            if not (is_read := read <= MAX_READ_BYTES):
                break
            read += max(len(batch.data), _LEAST_BYTES)
            if len(batch.data) <= _READ_IN_PLACE:
                add(batch)
            else:
                await asyncio.to_thread(add, batch)
    kept.sort(key=lambda log: log.found.time)
    return Logs(kept, left_out, errors_left_out, is_read)


async def with_logs(store: Store, trace_id: bytes) -> tuple[Tree, Logs]:
    spans, logged = await asyncio.gather(tree(store, trace_id), logs(store, trace_id))
    if not (spans.nodes or logged.records):
        raise NotFound("there is no such trace; it may be unsampled, or past the retention window")
    return spans, logged


async def summary(store: Store, trace_id: bytes) -> Json:
    return await asyncio.to_thread(_summary, trace_id, *await with_logs(store, trace_id))


def _summary(trace_id: bytes, found: Tree, logged: Logs) -> Json:
    times, failed, errors = timing(found.nodes), failures(found.nodes), logged.errors

    def span(node: Node) -> Json:
        return {
            "span_id": node.id,
            "name": node.name,
            "service": node.worker.service,
            "worker": node.worker.id,
            "start_seconds": (node.start - times.start) / 1e9,
            "duration_seconds": node.duration / 1e9,
            "own_seconds": node.own / 1e9,
        }

    def name(total: NameTotal) -> Json:
        return {
            "service": total.service,
            "name": total.name,
            "spans": total.spans,
            "failed": total.failed,
            "total_seconds": total.total / 1e9,
            "own_seconds": total.own / 1e9,
            "median_seconds": total.median / 1e9,
            "longest": span(total.longest),
        }

    return {
        "id": trace_id.hex(),
        "complete": found.is_read and logged.is_read and not (found.left_out or logged.left_out),
        "duration_seconds": times.duration / 1e9,
        "counts": {
            "spans": len(found.nodes) + found.left_out,
            "failed": sum(map(len, failed)) + found.failures_left_out,
            "failures": len(failed),
            "names": len(times.names),
            "logs": len(logged.records) + logged.left_out,
            "errors": len(errors) + logged.errors_left_out,
        },
        "services": [
            {"name": one.name, "spans": one.spans, "own_seconds": one.own / 1e9}
            for one in times.services
        ],
        "names": [name(total) for total in times.names[:_LISTED]],
        "slowest": times.slowest and span(times.slowest),
        "outlier": times.outlier and name(times.outlier),
        "failures": [
            {"message": alike[0].failure, "spans": len(alike), "deepest": span(alike[0])}
            for alike in failed[:_LISTED]
        ],
        "errors": [shapes.log(log.found) for log in errors[:_LISTED]],
    }
