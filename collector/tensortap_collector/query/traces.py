"""Reads a trace of any size in bounded memory: in pages, or as a tree with its failures."""

import asyncio
import contextlib
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

from tensortap_collector.analyze import values
from tensortap_collector.analyze.resource import origin_of
from tensortap_collector.otlp import json
from tensortap_collector.query.params import BadParameter, Json, NotFound, cursor_for
from tensortap_collector.store import Store
from tensortap_collector.store.batches import StoredBatch
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

PAGE_SPANS, _PAGE_BYTES = 5_000, 2 << 20
MAX_SPANS, _MAX_BYTES = 50_000, 16 << 20  # of a tree
_MORE_FAILURES, _MORE_BYTES = 1_000, 4 << 20  # that a full tree still takes
MAX_READ_BYTES = 256 << 20  # of batches, for a page or a tree
_LEAST_BYTES = 16 << 10  # that a batch counts as, for its round trip
_READ_IN_PLACE = 64 << 10  # more would hold up ingest and the probes

_OFFSET = struct.Struct(">I")  # ends a cursor: the trace's spans in its batch that have been sent


@dataclass(slots=True)
class _Room:
    spans: int
    bytes: int

    def take(self, span: Span) -> bool:
        if self.spans <= 0 or self.bytes <= 0:
            return False
        self.spans, self.bytes = self.spans - 1, self.bytes - span.ByteSize()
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
    reader, room = _Reader(trace_id), _Room(PAGE_SPANS, _PAGE_BYTES)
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


@dataclass(slots=True, eq=False)
class Node:
    """Times are Unix nanoseconds."""

    span: Span
    worker: Worker
    start: int
    end: int
    parent: "Node | None" = None
    depth: int = 0
    descendants: int = 0  # which follow it directly in the tree's order

    @property
    def id(self) -> str:
        return self.span.span_id.hex()

    @property
    def name(self) -> str:
        return values.clip(self.span.name)

    @property
    def failure(self) -> str:
        return _failure(self.span)


def _failure(span: Span) -> str:
    for event in span.events:
        if event.name == names.EXCEPTION_EVENT:
            get = values.by_key(event.attributes).get
            parts = (values.text(get(k)) for k in (names.EXCEPTION_TYPE, names.EXCEPTION_MESSAGE))
            return ": ".join(filter(None, parts)) or "exception"
    status = span.status
    failed = status.code == Status.STATUS_CODE_ERROR
    return (values.clip(status.message) or "failed") if failed else ""


@dataclass(frozen=True, slots=True)
class Tree:
    nodes: Sequence[Node]  # depth first
    left_out: int  # spans that were read, and for which there was no room
    failures_left_out: int  # among those
    is_read: bool  # to its end


async def tree(store: Store, trace_id: bytes) -> Tree:
    """The spans that arrived first, and beyond those the ones that failed."""
    reader, is_read = _Reader(trace_id), True
    room, reserve = _Room(MAX_SPANS, _MAX_BYTES), _Room(_MORE_FAILURES, _MORE_BYTES)
    left_out = failures_left_out = 0

    def keeps(_: int, span: Span) -> bool:
        nonlocal left_out, failures_left_out
        if room.take(span) or ((has_failed := bool(_failure(span))) and reserve.take(span)):
            return True
        left_out, failures_left_out = left_out + 1, failures_left_out + has_failed
        return False

    async with contextlib.aclosing(store.batches.of_trace(trace_id)) as batches:
        async for _, batch in batches:
            if not (is_read := reader.read <= MAX_READ_BYTES):
                break
            await reader.add(batch, keeps)
    nodes = await asyncio.to_thread(_in_tree_order, _nodes(reader.found))
    return Tree(nodes, left_out, failures_left_out, is_read)


def _nodes(found: Iterable[tuple[ResourceSpans, int]]) -> Iterator[Node]:
    for resource, received in found:
        worker = origin_of(resource.resource).worker
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            end = span.end_time_unix_nano
            start = span.start_time_unix_nano or end or received * 1000
            yield Node(span, worker, start, max(start, end))


def _in_tree_order(nodes: Iterable[Node]) -> list[Node]:
    by_time: Sequence[Node] = sorted(nodes, key=lambda node: (node.start, -node.end))
    ids = {node.span.span_id for node in by_time}
    children = defaultdict(list)
    for node in by_time:
        children[node.span.parent_span_id].append(node)
    ordered: dict[Node, None] = {}
    # Roots come first. A span whose parent has not arrived is one, and at last so is any in a loop.
    for root in sorted(by_time, key=lambda node: node.span.parent_span_id in ids):
        stack: list[tuple[Node, Node | None]] = [(root, None)]
        while stack:
            node, parent = stack.pop()
            if node not in ordered:
                ordered[node] = None
                node.parent, node.depth = parent, parent.depth + 1 if parent else 0
                stack += ((child, node) for child in reversed(children.pop(node.span.span_id, [])))
    for node in reversed(ordered):
        if node.parent:
            node.parent.descendants += 1 + node.descendants
    return list(ordered)
