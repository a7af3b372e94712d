"""A trace's page: where its time went, a waterfall of its spans, and its logs."""

import asyncio
import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from opentelemetry.proto.trace.v1.trace_pb2 import Span
from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector import formats
from tensortap_collector.analyze import spans, tensors, values
from tensortap_collector.analyze.spans import Node
from tensortap_collector.console.pages import Site, View, page, page_of
from tensortap_collector.query import shapes, traces
from tensortap_collector.query.params import Json, Parameters, trace_id
from tensortap_proto import attributes as names
from tensortap_proto import request_ids

_SPANS_ON_A_PAGE, _LOGS_ON_A_PAGE, _NAMES_ON_A_PAGE = 250, 100, 8
_LOGS_IN_A_SPAN = 3
_COLOURS = 8  # in trace.css
_SPAN_PARAMETERS = ("span", "root", "q", "name", "service", "status", "page")
_LOG_PARAMETERS = ("severity", "logs_from", "logs_in", "text", "logs_page")


@dataclass(frozen=True, slots=True)
class _Axis:
    """The waterfall's time axis, in nanoseconds."""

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


@dataclass(frozen=True, slots=True)
class _Error:
    """The first log record of an error's message."""

    log: traces.Log
    repeats: int
    place: int  # among the unfiltered records

    @property
    def page(self) -> int:
        return self.place // _LOGS_ON_A_PAGE + 1

    @property
    def row(self) -> int:
        return self.place % _LOGS_ON_A_PAGE + 1

    @property
    def record(self) -> Json:
        return shapes.log(self.log.found)


def routes(site: Site) -> list[Route]:
    return [page(site, "/traces/{id}", _trace)]


async def _trace(site: Site, request: Request) -> View:
    given = Parameters(request, *_SPAN_PARAMETERS, *_LOG_PARAMETERS, "names_page")
    wanted = trace_id(request.path_params["id"])
    tree, logs = await traces.with_logs(site.store, wanted)
    return await asyncio.to_thread(_view, site, given, wanted, tree, logs)


def _view(
    site: Site, given: Parameters, wanted: bytes, tree: traces.Tree, logs: traces.Logs
) -> View:
    nodes = tree.nodes
    root, within = _subtree(nodes, given.text("root"))
    whole = spans.timing(nodes)
    timing = spans.timing(within) if root else whole
    shown = _filtered(within, given)
    selected = _index(shown, given.text("span"))
    logged_by = sorted({log.found.worker.service for log in logs.records})
    services = dict.fromkeys([*(service.name for service in whole.services), *logged_by])
    jaeger = site.settings.jaeger_url
    return View(
        "trace.html",
        {
            "id": wanted.hex(),
            "nodes": nodes,
            "whole": whole,
            "timing": timing,
            "names": page_of(timing.names, given, size=_NAMES_ON_A_PAGE, name="names_page"),
            "colours": {name: n % _COLOURS for n, name in enumerate(services)},
            "workers": list({(n.worker.service, n.worker.id): n.worker for n in nodes}.values()),
            "requests": _requests(nodes),
            "failures": spans.failures(nodes),
            "handled_in": spans.handled_in,
            "tree": tree,
            "root": root,
            "axis": _Axis(timing.start, max(timing.duration, 1)),
            "spans": page_of(shown, given, size=_SPANS_ON_A_PAGE, holding=selected or 0),
            "selected": None if selected is None else shown[selected],
            "logged_by": logged_by,
            "jaeger": jaeger and f"{jaeger}/trace/{wanted.hex()}",
            "details": _details,
            "duration": formats.short_duration,
            **_log_values(logs, given),
        },
    )


def _filtered(nodes: Sequence[Node], given: Parameters) -> Sequence[Node]:
    if words := (given.text("q") or "").casefold().split():
        nodes = [node for node in nodes if all(word in node.name.casefold() for word in words)]
    if name := given.text("name"):
        nodes = [node for node in nodes if node.name == name]
    if service := given.text("service"):
        nodes = [node for node in nodes if node.worker.service == service]
    if given.choices("status", ["failed"]):
        nodes = [node for node in nodes if node.failure]
    return nodes


def _log_values(logs: traces.Logs, given: Parameters) -> dict[str, object]:
    least, service, span_id = given.severity(), given.text("logs_from"), given.text("logs_in")
    text = (given.text("text") or "").casefold()
    shown = [
        log
        for log in logs.records
        if log.severity >= least
        and service in (None, log.found.worker.service)
        and span_id in (None, log.span_id)
        and (not text or text in values.whole_text(log.found.record.body).casefold())
    ]
    by_span, errors = defaultdict(list), defaultdict(list)
    for log in logs.records:
        by_span[log.span_id].append(log)
    for place, log in enumerate(logs.records):
        if log.severity >= values.ERROR:
            errors[log.found.worker.service, values.text(log.found.record.body)].append(place)
    part = page_of(shown, given, size=_LOGS_ON_A_PAGE, name="logs_page")
    return {
        "logs": logs,
        "log_page": part,
        "log_records": [shapes.log(log.found) for log in part.items],
        "logs_by_span": by_span,
        "errors": [
            _Error(logs.records[first], len(others), first) for first, *others in errors.values()
        ],
        "gravest": _gravest,
    }


def _gravest(logs: Sequence[traces.Log]) -> list[Json]:
    """Those that an opened span has room for, in order of time."""
    chosen = heapq.nlargest(_LOGS_IN_A_SPAN, logs, key=lambda log: log.severity)
    return [shapes.log(log.found) for log in sorted(chosen, key=lambda log: log.found.time)]


def _index(nodes: Sequence[Node], span_id: str | None) -> int | None:
    if span_id is None:
        return None
    return next((n for n, node in enumerate(nodes) if node.id == span_id.lower()), None)


def _subtree(nodes: Sequence[Node], span_id: str | None) -> tuple[Node | None, Sequence[Node]]:
    if (at := _index(nodes, span_id)) is None:
        return None, nodes
    return nodes[at], nodes[at : at + 1 + nodes[at].descendants]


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
