"""A trace's spans as a tree: which of them failed, and where the time went."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tensortap_collector.analyze import values
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

_FEWEST_ALIKE = 5  # spans of a name, for their median to say what is usual
_TIMES_USUAL = 3
_LEAST_SHARE = 0.01  # of the trace's duration, that an outlier must have added
_EXPLAINS = 0.8  # of the largest excess; an outlier's ancestors are late because of it


def is_handled(span: Span, event: Span.Event) -> bool:
    """Whether the span got over this exception. Many SDKs record a failure and set no status."""
    get = values.by_key(event.attributes).get
    if span.status.code == Status.STATUS_CODE_OK:
        return not values.boolean(get(names.EXCEPTION_ESCAPED))
    # The agent copies a logged warning into the open span.
    return values.text(get(names.LOG_SEVERITY)).lower() == "warning"


def failure_of(span: Span, limit: int = values.MAX_NAME) -> str:
    """Empty unless the span failed."""
    for event in span.events:
        if event.name == names.EXCEPTION_EVENT and not is_handled(span, event):
            return _described(event, limit)
    failed = span.status.code == Status.STATUS_CODE_ERROR
    return (values.clip(span.status.message, limit) or "failed") if failed else ""


def handled_in(span: Span, limit: int = values.MAX_NAME) -> str:
    """The first exception that the span got over, if any."""
    for event in span.events:
        if event.name == names.EXCEPTION_EVENT and is_handled(span, event):
            return _described(event, limit)
    return ""


def _described(event: Span.Event, limit: int) -> str:
    get = values.by_key(event.attributes).get
    parts = (values.text(get(k), limit) for k in (names.EXCEPTION_TYPE, names.EXCEPTION_MESSAGE))
    return ": ".join(filter(None, parts)) or "exception"


@dataclass(slots=True, eq=False)
class Node:
    """Times are in nanoseconds."""

    span: Span
    worker: Worker
    name: str
    failure: str
    start: int
    end: int
    parent: "Node | None" = None
    depth: int = 0
    descendants: int = 0  # which follow it directly in the tree's order
    own: int = 0  # the time in which none of its children ran
    stretch: int = 0  # the longest unbroken part of that

    @property
    def id(self) -> str:
        return self.span.span_id.hex()

    @property
    def duration(self) -> int:
        return self.end - self.start


def node_of(span: Span, worker: Worker, received: int) -> Node:
    end = span.end_time_unix_nano
    start = span.start_time_unix_nano or end or received * 1000
    return Node(span, worker, values.clip(span.name), failure_of(span), start, max(start, end))


def in_tree_order(nodes: Iterable[Node]) -> list[Node]:
    """Depth first, and with each node's place and own time filled in."""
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
            if node in ordered:
                continue
            ordered[node] = None
            node.parent, node.depth = parent, parent.depth + 1 if parent else 0
            node.own = node.stretch = node.duration
            if below := children.pop(node.span.span_id, None):
                below = [child for child in below if child not in ordered]
                gaps = list(_gaps(node, below))
                node.own, node.stretch = sum(gaps), max(gaps)
                stack += ((child, node) for child in reversed(below))
    for node in reversed(ordered):
        if node.parent:
            node.parent.descendants += 1 + node.descendants
    return list(ordered)


def _gaps(node: Node, children: Iterable[Node]) -> Iterator[int]:
    """Children come by their start. They may overlap, and may outlast their parent."""
    reached = node.start
    for child in children:
        yield max(min(child.start, node.end) - reached, 0)
        reached = max(reached, child.end)
    yield max(node.end - reached, 0)


def failures(nodes: Sequence[Node]) -> list[list[Node]]:
    """Grouped by message, the deepest first: its ancestors mostly failed because it did."""
    groups = defaultdict(list)
    for node in sorted((node for node in nodes if node.failure), key=lambda node: -node.depth):
        groups[node.failure].append(node)
    return list(groups.values())


@dataclass(frozen=True, slots=True)
class NameTotal:
    """The spans of one service and name."""

    service: str
    name: str
    spans: int
    failed: int
    total: int
    own: int
    median: int
    longest: Node


@dataclass(frozen=True, slots=True)
class ServiceTotal:
    name: str
    spans: int
    own: int


@dataclass(frozen=True, slots=True)
class Timing:
    """Where the time of some spans went."""

    start: int
    duration: int
    services: Sequence[ServiceTotal]  # as they first appear
    names: Sequence[NameTotal]  # the most own time first
    slowest: Node | None
    outlier: NameTotal | None  # whose longest span took far longer than is usual for the name


def timing(nodes: Sequence[Node]) -> Timing:
    """Of a tree or a subtree, in its order."""
    start = min((node.start for node in nodes), default=0)
    duration = max((node.end for node in nodes), default=0) - start
    alike = defaultdict(list)
    for node in nodes:
        alike[node.worker.service, node.name].append(node)
    totals = [_total(*key, group) for key, group in alike.items()]
    by_service = defaultdict(list)
    for total in totals:
        by_service[total.service].append(total)
    services = [
        ServiceTotal(name, sum(one.spans for one in own), sum(one.own for one in own))
        for name, own in by_service.items()
    ]
    totals.sort(key=lambda total: (-total.own, -total.total))
    return Timing(start, duration, services, totals, _slowest(nodes), _outlier(totals, duration))


def _total(service: str, name: str, group: Sequence[Node]) -> NameTotal:
    durations = [node.duration for node in group]
    return NameTotal(
        service,
        name,
        spans=len(group),
        failed=sum(bool(node.failure) for node in group),
        total=sum(durations),
        own=sum(node.own for node in group),
        median=statistics.median_low(durations),
        longest=group[durations.index(max(durations))],
    )


def _slowest(nodes: Sequence[Node]) -> Node | None:
    """By duration the root would win, and by own time the loop around thousands of short steps."""
    top = nodes[0].depth if nodes else 0
    inner = (node for node in nodes if node.depth > top or not node.descendants)
    return max(inner, key=lambda node: node.stretch, default=None)


def _outlier(totals: Iterable[NameTotal], duration: int) -> NameTotal | None:
    excesses = [
        (excess, total)
        for total in totals
        if total.spans >= _FEWEST_ALIKE
        and total.longest.duration >= _TIMES_USUAL * total.median
        and (excess := total.longest.duration - total.median) > _LEAST_SHARE * duration
    ]
    most = max((excess for excess, _ in excesses), default=0)
    causes = (total for excess, total in excesses if excess >= _EXPLAINS * most)
    return max(
        causes, key=lambda total: (total.longest.depth, total.longest.duration), default=None
    )
