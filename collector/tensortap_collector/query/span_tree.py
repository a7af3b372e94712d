"""A trace's spans in the order of their tree, and its log records."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tensortap_collector.analyze import values
from tensortap_collector.analyze.origin import origin_of
from tensortap_collector.batch import Signal
from tensortap_collector.query import records
from tensortap_collector.query.records import FoundLog
from tensortap_collector.store import Store
from tensortap_collector.store.page import Page
from tensortap_collector.store.timeline import Selector
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

MAX_SPANS = 100_000
MAX_LOGS = 500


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
        for event in self.span.events:
            if event.name == names.EXCEPTION_EVENT:
                get = values.by_key(event.attributes).get
                parts = (
                    values.text(get(k)) for k in (names.EXCEPTION_TYPE, names.EXCEPTION_MESSAGE)
                )
                return ": ".join(filter(None, parts)) or "exception"
        status = self.span.status
        failed = status.code == Status.STATUS_CODE_ERROR
        return (values.clip(status.message) or "failed") if failed else ""


async def spans(store: Store, trace_id: bytes) -> list[Node]:
    """Depth first. It stops reading at MAX_SPANS."""
    found: dict[tuple[bytes, int], Node] = {}  # a span that was sent twice is shown once
    async for batch in store.batches.of_trace(trace_id):
        for resource in records.spans_of_trace(batch, trace_id):
            worker = origin_of(resource.resource).worker
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                end = span.end_time_unix_nano
                start = span.start_time_unix_nano or end or batch.received * 1000
                found[span.span_id, span.start_time_unix_nano] = Node(
                    span, worker, start, max(start, end)
                )
        if len(found) >= MAX_SPANS:
            break
    return _in_tree_order(found.values())


async def logs(store: Store, trace_id: bytes) -> Page[FoundLog]:
    """The last MAX_LOGS, newest first."""
    selector = Selector(trace_id=trace_id)
    matches = functools.partial(records.matching_logs, selector, None)
    return await store.batches.search(Signal.LOGS, selector, matches, limit=MAX_LOGS, after=None)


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
