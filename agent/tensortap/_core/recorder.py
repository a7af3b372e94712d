"""Routes finished spans and log records to the pipeline, the tail sampler or a count."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

from tensortap._base import clock
from tensortap._base.context import Parent, Sampler, random_bits
from tensortap._base.records import (
    Attributes,
    EndedEvent,
    FullSpan,
    LogRecord,
    QueuedSpan,
    Severity,
    SpanRecord,
    TreeSpan,
)
from tensortap._core.error_reporter import ErrorReporter
from tensortap._core.last_steps import LastStepsReporter
from tensortap._core.rate_limiter import ErrorRecord
from tensortap._core.sampling import DroppedSpanCounts, TailSampler
from tensortap._core.step_log import StepLog
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap._delivery.pipeline import Pipeline
    from tensortap._delivery.settings import Settings

_ERROR = Severity.ERROR  # An enum's members are slow to read.


class Recorder:
    """Takes records from any thread. Failures go to their own buffers, and keep their traces.

    `send_summary` gets the spans that only tensortap's collector can read. `note_failed` and
    `trace_of` are the error reporter's.
    """

    def __init__(
        self,
        settings: Settings,
        pipeline: Pipeline,
        *,
        send_summary: Callable[[SpanRecord], None],
        note_failed: Callable[[Sequence[str]], None],
        trace_of: Callable[[str], bytes],
    ) -> None:
        self._pipeline = pipeline
        self.sampler: Sampler = settings.sampler
        self.dropped = DroppedSpanCounts(send=send_summary, wake=pipeline.wake)
        self.tail_sampler = TailSampler(
            capacity=settings.traces.batching.capacity,
            slow=settings.slow_request,
            send=pipeline.spans.put,
            tally=self.dropped.add,
            wake=pipeline.wake,
        )
        self.steps = StepLog()
        self.last_steps = LastStepsReporter(self.steps)
        self.errors = ErrorReporter(
            send=self._record_aggregate,
            note_failed=note_failed,
            trace_of=trace_of,
            is_crowded=pipeline.errors_are_crowded,
            wake=pipeline.wake,
        )

    def record_event(self, ended: EndedEvent) -> None:
        if ended.error is None or self.errors.admits_failed_event(ended):
            self._route(ended.queued(), ended.trace_id, sampled=ended.sampled)
        else:
            self.dropped.add([ended[:6]], failed=True)

    def record_anomaly(
        self,
        *,
        place: str,
        identity: Hashable,
        title: str,
        request_ids: Sequence[str],
        parent: Parent | None,
        build: Callable[[], SpanRecord],
    ) -> SpanRecord | None:
        """Return the span from `build` for the caller to record, or None if a count will do.

        The repeats of one `identity` are aggregated in a storm, with all their request ids.
        """
        if len(request_ids) == 1 and parent and parent.request_id in (None, request_ids[0]):
            requests = self.errors.requests(request_ids[0], parent.trace_id.to_bytes(16))
        else:
            requests = self.errors.requests(tuple(request_ids))

        def with_traces(_: object) -> SpanRecord:
            span = build()
            own = parent.trace_id.to_bytes(16) if parent else b""
            if all(trace_id in (b"", own) for _, trace_id in requests):
                return span
            traces = tuple(trace_id.hex() for _, trace_id in requests)
            ids = request_ids[0] if len(request_ids) == 1 else tuple(request_ids)
            paired = {names.REQUEST_ID: ids, names.ERROR_TRACE_IDS: traces}
            return dataclasses.replace(span, attributes={**span.attributes, **paired})

        kind = {names.ANOMALY_KIND: title}
        return self.errors.report(place, identity, title, kind, None, requests, with_traces)

    def record_span(self, record: SpanRecord) -> None:
        """Queue a finished span. One that failed or has no parent is never sampled out."""
        if (parent := record.parent) is None:
            root = _in_own_trace(record)
            self._route(root, root.trace_id, sampled=True)
            return
        if record.error is not None and parent.request_id is not None:
            attributes = {names.REQUEST_ID: parent.request_id, **record.attributes}
            record = dataclasses.replace(record, attributes=attributes)
        trace_id, parent_id = parent.trace_id.to_bytes(16), parent.span_id.to_bytes(8)
        span_id = random_bits(64).to_bytes(8)
        span = FullSpan(record, trace_id, span_id, parent_id, parent.trace_state)
        self._route(span, trace_id, sampled=self._is_sampled(parent))

    def record_summary(self, record: SpanRecord) -> None:
        """Queue request records or counts of spans, which a flood of spans must not crowd out."""
        self._pipeline.spans.put_in_reserve(_in_own_trace(record))

    def record_tree(
        self,
        spans: Iterable[TreeSpan],
        parent: Parent | None,
        *,
        trace_id: int | None = None,
        keep: bool = False,
    ) -> int:
        """Queue finished spans that have their ids, in any order, and return their trace's id.

        Those with no `parent_id` go under `parent`, such as `context.current_parent()`. With no
        `parent` they are roots of the trace `trace_id`, a new one by default, and always kept.
        Under a `parent` they are sampled with its trace, unless `keep` keeps that trace.
        The records get no attributes here, so give them `names.CATEGORY` and the model's.
        Like any spans they are dropped once `settings.traces.batching.capacity` are waiting:
        record a larger tree in parts, with a flush between them.
        """
        top, state, sampled = b"", "", True
        if parent is not None:
            trace_id, top, state = parent.trace_id, parent.span_id.to_bytes(8), parent.trace_state
            sampled = self._is_sampled(parent)
        elif trace_id is None:
            trace_id = random_bits(128)
        trace = trace_id.to_bytes(16)
        if keep and not sampled:
            self.tail_sampler.keep(trace)
        for span in spans:
            above = top if span.parent_id is None else span.parent_id.to_bytes(8)
            full = FullSpan(span.record, trace, span.span_id.to_bytes(8), above, state)
            self._route(full, trace, sampled=sampled)
        return trace_id

    def record_log(self, record: LogRecord) -> None:
        if record.severity < _ERROR:
            self._pipeline.logs.put(record)
            return
        is_fatal = record.severity >= Severity.FATAL
        attributes = self.last_steps.added_to(record.attributes, record.message, fatal=is_fatal)
        if attributes is not record.attributes:
            record = record._replace(attributes=attributes)
        self._pipeline.error_logs.put(record)
        if record.parent is not None and not self._is_sampled(record.parent):
            self.tail_sampler.keep(record.parent.trace_id.to_bytes(16))
        self._keep_requests(record.attributes)

    def record_warning(self, message: str) -> None:
        """Send a warning of the agent's own."""
        attributes = {names.CATEGORY: "tensortap"}
        self.record_log(LogRecord(clock.now_ns(), Severity.WARNING, message, attributes))

    def tick(self) -> bool:
        """Send what is due, and return whether anything is still held."""
        return self.errors.limiter.tick() | self.tail_sampler.tick() | self.dropped.tick()

    def _record_aggregate(self, record: ErrorRecord) -> None:
        """Unlike a single error, this keeps no trace: a storm would turn sampling off."""
        if isinstance(record, LogRecord):
            self._pipeline.error_logs.put(record)
        else:
            self._pipeline.failed_spans.put(_in_own_trace(record))

    def _is_sampled(self, parent: Parent) -> bool:
        return self.sampler.keeps(parent.trace_id, parent.sampled)

    def _route(self, span: QueuedSpan, trace_id: bytes, *, sampled: bool) -> None:
        if isinstance(span, FullSpan) and span.record.error is not None:
            self._pipeline.failed_spans.put(span)
            if not sampled:
                self.tail_sampler.keep(trace_id)
            self._keep_requests(span.record.attributes)
        elif sampled:
            self._pipeline.spans.put(span)
        else:
            self.tail_sampler.add(trace_id, span)

    def _keep_requests(self, attributes: Attributes) -> None:
        """Keep the traces of the requests that a failure names."""
        named = (attributes.get(names.REQUEST_ID), attributes.get(names.ANOMALY_REQUEST_IDS))
        ids = [one for some in named for one in (some if isinstance(some, tuple) else (some,))]
        self.tail_sampler.keep_requests(one for one in ids if isinstance(one, str))


def _in_own_trace(record: SpanRecord) -> FullSpan:
    return FullSpan(record, random_bits(128).to_bytes(16), random_bits(64).to_bytes(8), b"")
