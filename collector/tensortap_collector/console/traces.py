"""A trace's page: a waterfall of its spans, with its logs."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from opentelemetry.proto.trace.v1.trace_pb2 import Span
from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector import formats
from tensortap_collector.analyze import tensors, values
from tensortap_collector.console.pages import Site, View, page, page_of
from tensortap_collector.query import records, shapes, traces
from tensortap_collector.query.params import Json, NotFound, Parameters, trace_id
from tensortap_collector.query.traces import Node
from tensortap_collector.store.shard import Page
from tensortap_proto import attributes as names
from tensortap_proto import request_ids

_SPANS_ON_A_PAGE = 250


@dataclass(frozen=True, slots=True)
class _Axis:
    """In nanoseconds."""

    start: int
    length: int

    def place(self, time: int) -> str:
        return self.width(min(max(time - self.start, 0), self.length))

    def width(self, length: int) -> str:
        return f"{100 * length / self.length:.2f}%"

    @property
    def ticks(self) -> range:
        """Round offsets, which leave room for the last label."""
        power = 10 ** int(math.log10(max(self.length // 6, 1)))
        step = next(n * power for n in (1, 2, 5, 10) if 6 * n * power >= self.length - 6 * power)
        return range(0, self.length * 9 // 10 + 1, step)


@dataclass(frozen=True, slots=True)
class _Details:
    """What an opened span shows. Only the selected one's is complete, to bound the page's size."""

    attributes: Sequence[tuple[str, str]]
    events: Sequence[tuple[Span.Event, Sequence[tuple[str, str]]]]
    tensors: Sequence[Json]
    cut: bool


def routes(site: Site) -> list[Route]:
    return [page(site, "/traces/{id}", _trace)]


async def _trace(site: Site, request: Request) -> View:
    given = Parameters(request, "span", "root", "q", "page")
    wanted = trace_id(request.path_params["id"])
    tree, found = await asyncio.gather(
        traces.tree(site.store, wanted), records.logs(site.store, wanted)
    )
    return await asyncio.to_thread(_view, site, given, wanted, tree, found)


def _view(
    site: Site, given: Parameters, wanted: bytes, tree: traces.Tree, found: Page[records.FoundLog]
) -> View:
    nodes = tree.nodes
    if not nodes and not found.items:
        raise NotFound("there is no such trace; it may be unsampled, or past the retention window")
    logs = [shapes.log(one) for one in reversed(found.items)]
    logs_of = defaultdict(list)
    for record in logs:
        logs_of[record["span_id"]].append(record)

    root, within = _subtree(nodes, given.text("root"))
    words = (given.text("q") or "").casefold().split()
    shown = [node for node in within if all(word in node.name.casefold() for word in words)]
    selected = _index(shown, given.text("span"))
    jaeger = site.settings.jaeger_url
    return View(
        "trace.html",
        {
            "id": wanted.hex(),
            "nodes": nodes,
            "whole": _axis(nodes),
            "workers": list({(n.worker.service, n.worker.id): n.worker for n in nodes}.values()),
            "requests": _requests(nodes),
            "failures": _failures(nodes),
            "tree": tree,
            "root": root,
            "axis": _axis(within),
            "spans": page_of(shown, given, size=_SPANS_ON_A_PAGE, holding=selected or 0),
            "selected": None if selected is None else shown[selected],
            "logs": logs,
            "logs_of": logs_of,
            "more_logs": found.next is not None,
            "jaeger": jaeger and f"{jaeger}/trace/{wanted.hex()}",
            "details": _details,
            "duration": formats.short_duration,
        },
    )


def _index(nodes: Sequence[Node], span_id: str | None) -> int | None:
    if span_id is None:
        return None
    return next((n for n, node in enumerate(nodes) if node.id == span_id.lower()), None)


def _subtree(nodes: Sequence[Node], span_id: str | None) -> tuple[Node | None, Sequence[Node]]:
    if (at := _index(nodes, span_id)) is None:
        return None, nodes
    return nodes[at], nodes[at : at + 1 + nodes[at].descendants]


def _axis(nodes: Sequence[Node]) -> _Axis:
    start = min((node.start for node in nodes), default=0)
    return _Axis(start, max(max((node.end for node in nodes), default=0) - start, 1))


def _failures(nodes: Sequence[Node]) -> list[list[Node]]:
    """Grouped by message, the deepest first: its ancestors mostly failed because it did."""
    groups = defaultdict(list)
    for node in sorted(nodes, key=lambda node: -node.depth):
        if failure := node.failure:
            groups[failure].append(node)
    return list(groups.values())


def _requests(nodes: Sequence[Node]) -> list[str]:
    keys = {*request_ids.ATTRIBUTES, names.ANOMALY_REQUEST_IDS}
    pairs = (pair for node in nodes for pair in node.span.attributes if pair.key in keys)
    return list(dict.fromkeys(one for pair in pairs for one in values.texts(pair.value)))


def _details(node: Node, *, complete: bool) -> _Details:
    most, longest = (512, values.MAX_STACK) if complete else (12, 1000)
    span, cut = node.span, False

    def read(holder: Span | Span.Event) -> list[tuple[str, str]]:
        nonlocal cut
        pairs = [(pair.key, values.whole_text(pair.value)) for pair in holder.attributes[:most]]
        cut |= len(holder.attributes) > most or any(len(text) > longest for _, text in pairs)
        return [(values.clip(key), values.clip(text, longest)) for key, text in pairs]

    events = span.events[-most:]  # the last ones hold the exception, or the blamed tensor
    measured = span.name == names.TENSOR_STATS_SPAN
    return _Details(
        attributes=read(span),
        events=[] if measured else [(event, read(event)) for event in events],
        tensors=[shapes.summary(tensors.summary_of(event)) for event in events if measured],
        cut=cut or len(span.events) > most,
    )
