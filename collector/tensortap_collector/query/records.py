"""Picks the records that a query asks for out of stored batches."""

import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.analyze import tensors, values
from tensortap_collector.analyze.facts import Source
from tensortap_collector.analyze.resource import origin_of
from tensortap_collector.store.batches import Selector, StoredBatch
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

# The records below hold serialised messages: a decoded one would keep its whole batch in memory.


@dataclass(frozen=True, slots=True)
class FoundLog:
    time: int
    worker: Worker
    scope: str
    serialised: bytes

    @property
    def record(self) -> LogRecord:
        return LogRecord.FromString(self.serialised)


@dataclass(frozen=True, slots=True)
class Window:
    """A `tensor.stats` span of healthy steps, without its tensors."""

    start: int
    end: int
    source: Source
    steps: int | None
    trace_id: bytes


@dataclass(frozen=True, slots=True)
class FoundTensor:
    window: Window
    position: int
    serialised: bytes

    @property
    def event(self) -> Span.Event:
        return Span.Event.FromString(self.serialised)


def matching_logs(
    selector: Selector, text: str | None, batch: StoredBatch
) -> Iterator[tuple[int, int, FoundLog]]:
    wanted = (text or "").casefold()
    for n, resource in enumerate(ExportLogsServiceRequest.FromString(batch.data).resource_logs):
        origin = origin_of(resource.resource)
        if not selects(selector, origin.source):
            continue
        records = ((s.scope.name, record) for s in resource.scope_logs for record in s.log_records)
        for order, (scope, record) in enumerate(records, n << 32):
            if (
                values.severity_of(record) >= selector.severity
                and selector.trace_id in (None, record.trace_id)
                and (not wanted or wanted in values.whole_text(record.body).casefold())
            ):
                time = values.time_of(record, batch.received)
                yield time, order, FoundLog(time, origin.worker, scope, record.SerializeToString())


def matching_tensors(
    selector: Selector, pattern: str | None, batch: StoredBatch
) -> Iterator[tuple[int, int, FoundTensor]]:
    for n, (window, span) in enumerate(_windows(batch)):
        if not selects(selector, window.source):
            continue
        for position, event in enumerate(span.events):
            if pattern is None or _is_named(tensors.tensor_name(event), pattern):
                found = FoundTensor(window, position, event.SerializeToString())
                yield window.end, (n << 32) - position, found


def _windows(batch: StoredBatch) -> Iterator[tuple[Window, Span]]:
    for resource in ExportTraceServiceRequest.FromString(batch.data).resource_spans:
        origin = origin_of(resource.resource)
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            if span.name != names.TENSOR_STATS_SPAN:
                continue
            attributes = values.by_key(span.attributes)
            if names.ANOMALY_KIND not in attributes:
                end = values.believable_time(span.end_time_unix_nano, batch.received)
                start = min(span.start_time_unix_nano // 1000 or end, end)
                steps = values.integer(attributes.get(names.STEPS))
                yield Window(start, end, origin.source_of(attributes), steps, span.trace_id), span


def _is_named(name: str, pattern: str) -> bool:
    # A name such as output[0] must match itself, although it reads as a pattern.
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def selects(selector: Selector, source: Source) -> bool:
    wanted = (selector.service, selector.worker, selector.model, selector.version)
    return all(value in (None, found) for value, found in zip(wanted, source, strict=True))
