"""One replica's tensor statistics over a stretch of time, beside those of its peers."""

import asyncio
import dataclasses
import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.analyze import occurrences, tensors, values
from tensortap_collector.analyze.facts import Finding, Source
from tensortap_collector.analyze.resource import Origin, origin_of
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.query import records
from tensortap_collector.query.fleet import FleetWorker
from tensortap_collector.store import Store
from tensortap_collector.store.batches import Row, Selector, StoredBatch, facet
from tensortap_collector.store.heartbeats import latest
from tensortap_collector.store.shard import Page
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import TensorSummary

_MAX_REPORTS = 1000
_KEYS = {key: name for name, key in names.TENSOR_STATISTICS.items()}

_Figures = Mapping[str, float]

# What can be drawn on a logarithmic scale, from a tensor's figures and its window's steps.
STATISTICS: Mapping[str, Callable[[_Figures], float]] = {
    "rms": lambda of: of["l2norm"] * math.sqrt(of["steps"] / of["count"]),
    "absmax": lambda of: of["absmax"] if "absmax" in of else max(of["max"], -of["min"]),
    "l2norm": lambda of: of["l2norm"],
    "mean": lambda of: abs(of["mean"]),
    "zeros": lambda of: of["zeros"] / of["count"],
}


@dataclass(frozen=True, slots=True)
class TensorReport:
    """A `tensor.stats` span. It stays serialised, or it would keep its whole batch in memory."""

    start: int
    time: int
    origin: Origin
    source: Source
    steps: int
    step_kind: str  # empty unless it ends a sample of like steps
    anomalous: bool
    serialised: bytes

    def measure(self, statistic: str) -> dict[str, float | None]:
        """Each tensor's value, in execution order. None when its figures do not give one."""
        found: dict[str, float | None] = {}
        for event in Span.FromString(self.serialised).events:
            figures = {"steps": float(self.steps)}
            for pair in event.attributes:
                if name := _KEYS.get(pair.key):
                    figures[name] = pair.value.double_value or pair.value.int_value
            try:
                value = STATISTICS[statistic](figures)
            except (KeyError, ZeroDivisionError, ValueError):
                value = math.nan
            found[tensors.tensor_name(event)] = value if 0 <= value < math.inf else None
        return found

    def typical(self) -> dict[str, float]:
        """Each tensor's median rms in steps of `step_kind`. Only these are fit to be compared."""
        return {
            tensors.tensor_name(event): pair.value.double_value
            for event in (Span.FromString(self.serialised).events if self.step_kind else ())
            for pair in event.attributes
            if pair.key == names.TENSOR_TYPICAL_RMS and 0 <= pair.value.double_value < math.inf
        }

    def summary(self, layer: str) -> TensorSummary | None:
        events = Span.FromString(self.serialised).events
        return next(
            (tensors.summary_of(e) for e in events if tensors.tensor_name(e) == layer), None
        )

    def finding(self) -> Finding:
        span = Span.FromString(self.serialised)
        return tensors.anomaly_in(span, values.by_key(span.attributes), self.time, self.origin)


@dataclass(frozen=True, slots=True)
class TensorHistory:
    reports: Sequence[TensorReport]  # oldest first, and at least one
    cut: bool  # there were too many, so it starts later than was asked
    earlier: int | None  # the time of the report before these


@dataclass(frozen=True, slots=True, kw_only=True)
class Anomalies(Selector):
    """Selects anomalies by their own index: a large fleet's windows would use up the search."""

    severity: int = values.ERROR

    def narrowest_facet(self) -> bytes:
        return facet("worker", self.worker) if self.worker else facet("severe")


async def search(
    store: Store, selector: Selector, *, until: int | None, limit: int, step_kind: str = ""
) -> Page[TensorReport]:
    """Newest first. A selector's severity finds only anomalies, and `step_kind` only samples."""
    matches = functools.partial(_matching, selector, step_kind)
    after = None if until is None else (until + 1).to_bytes(8)
    return await store.batches.search(Signal.TRACES, selector, matches, limit=limit, after=after)


async def history(store: Store, last: TensorReport, *, length: int) -> TensorHistory:
    """The reports of `last`'s replica in the `length` microseconds that end with it."""
    replica = Selector(**last.source._asdict())
    recent = dataclasses.replace(replica, since=max(last.time - length, 0))
    page = await search(store, recent, until=last.time, limit=_MAX_REPORTS)
    reports = page.items[::-1] or [last]  # unless it has just been trimmed
    before = await search(store, replica, until=reports[0].time - 1, limit=1)
    return TensorHistory(
        reports, page.next is not None, before.items[0].time if before.items else None
    )


def _matching(
    selector: Selector, step_kind: str, batch: StoredBatch
) -> Iterator[tuple[int, int, TensorReport]]:
    for n, resource in enumerate(ExportTraceServiceRequest.FromString(batch.data).resource_spans):
        origin = origin_of(resource.resource)
        spans = (span for scope in resource.scope_spans for span in scope.spans)
        for order, span in enumerate(spans, n << 32):
            if span.name != names.TENSOR_STATS_SPAN or not span.events:
                continue
            attributes = values.by_key(span.attributes)
            source, anomalous = origin.source_of(attributes), names.ANOMALY_KIND in attributes
            wanted = not occurrences.is_echo(attributes) if anomalous else not selector.severity
            kind = "" if anomalous else values.text(attributes.get(names.STEP_KIND))
            if wanted and step_kind in ("", kind) and records.selects(selector, source):
                time = values.believable_time(span.end_time_unix_nano, batch.received)
                start = min(span.start_time_unix_nano // 1000 or time, time)
                steps = values.integer(attributes.get(names.STEPS)) or 1
                data = span.SerializeToString()
                yield (
                    time,
                    order,
                    TensorReport(start, time, origin, source, steps, kind, anomalous, data),
                )


_WINDOWS = 3  # of each replica, since one window follows its traffic
_SAMPLE = 96  # windows in all: in a large fleet, those of the replicas that reported last
_BEFORE, _AFTER = 120 * 10**6, 15 * 10**6


@dataclass(frozen=True, slots=True)
class Standing:
    """A layer's typical rms on one replica, beside the range of its peers'.

    `low` and `high` enclose all the peers, or the middle 80% when there are ten or more.
    """

    own: float
    low: float
    median: float
    high: float


@dataclass(frozen=True, slots=True)
class Comparison:
    """How each layer of a replica compares with the same layer of its `peers`."""

    peers: Sequence[str]
    layers: Mapping[str, Standing]


class _WithoutAnomalies(Selector):
    """Passes over their batches unread, or one worker's storm would use up the whole search."""

    def may_match(self, row: Row) -> bool:
        return row.severity < values.ERROR and super().may_match(row)


async def compare(
    store: Store, own: Sequence[TensorReport], holders: Iterable[FleetWorker]
) -> Comparison:
    """`own` is a replica's reports, oldest first. Its latest kind of step is compared.

    `holders` are the workers that are known to have its model.
    """
    kind = next((report.step_kind for report in reversed(own) if report.step_kind), "")
    if not kind:
        return Comparison((), {})
    windows = [report for report in own if report.step_kind == kind][-_WINDOWS:]
    source, time = windows[-1].source, windows[-1].time
    cohort = _WithoutAnomalies(
        service=source.service,
        model=source.model,
        version=source.version,
        since=max(time - _BEFORE, 0),
    )
    others: defaultdict[str, list[TensorReport]] = defaultdict(list)
    samples = await search(store, cohort, until=time + _AFTER, limit=_SAMPLE, step_kind=kind)
    for report in samples.items:
        if report.source != source:
            others[report.source.worker].append(report)
    parts = await _parts(store, source, {source.worker, *others}, holders) if others else {}
    peers = sorted(one for one in others if parts.get(one, "") == parts.get(source.worker, ""))
    theirs = [others[peer][:_WINDOWS] for peer in peers]
    return Comparison(peers, await asyncio.to_thread(_standings, windows, theirs))


async def _parts(
    store: Store, source: Source, workers: Collection[str], holders: Iterable[FleetWorker]
) -> dict[str, str]:
    """Which part of a split model each worker holds. Other parts may reuse the layers' names."""
    known = {one.worker.id: one.heartbeat for one in holders if one.worker.id in workers}
    heartbeats, missing = store.fleet.heartbeats, set(workers) - known.keys()
    replies = await asyncio.gather(*(heartbeats.headers(source.service, one) for one in missing))
    for stored in await heartbeats.details(latest(itertools.chain(*replies)).values()):
        known[stored.worker.id] = stored.heartbeat
    return {
        worker: model.weights.shard
        for worker, heartbeat in known.items()
        for model in heartbeat.models
        if (model.name, model.version) == (source.model, source.version)
    }


def _standings(
    own: Sequence[TensorReport], peers: Sequence[Sequence[TensorReport]]
) -> dict[str, Standing]:
    theirs = [_levels(windows) for windows in peers]
    found = {}
    for layer, level in _levels(own).items():
        if levels := sorted(peer[layer] for peer in theirs if layer in peer):
            tail = len(levels) // 10
            found[layer] = Standing(
                level, levels[tail], statistics.median(levels), levels[-1 - tail]
            )
    return found


def _levels(windows: Sequence[TensorReport]) -> dict[str, float]:
    measured = defaultdict(list)
    for window in windows:
        for layer, value in window.typical().items():
            measured[layer].append(value)
    return {layer: statistics.median(found) for layer, found in measured.items()}
