"""The one object that owns a running agent's state."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from tensortap._guard import count, guard
from tensortap.logs.record import LogRecord, Severity
from tensortap.profiler import clock
from tensortap.profiler.context import Parent
from tensortap.profiler.ids import random_bits
from tensortap.profiler.span import FullSpan, SpanRecord, TreeSpan
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap._settings import Settings
    from tensortap.delivery.pipeline import Pipeline


class Source(Protocol):
    """Something that holds telemetry back, such as a window of tensor statistics."""

    def tick(self) -> None:
        """Record what is due. Runs on the background thread about every 200 ms; must not block."""

    def drain(self, deadline: float) -> bool:
        """Record everything by a `time.monotonic` deadline, and return whether that worked.

        Runs on the thread that called `flush` or `shutdown`.
        """


# Hot paths read this directly, to save a call.
running: Agent | None = None
_sources: list[Source] = []


def current() -> Agent | None:
    """Return the running agent: None before `init`, after `shutdown` and when disabled."""
    return running


def add_source(source: Source) -> None:
    """Have this and every later agent tick and drain `source`."""
    if source not in _sources:
        _sources.append(source)
    if agent := running:
        agent.pipeline.wake()


def remove_source(source: Source) -> None:
    if source in _sources:
        _sources.remove(source)


def tick_sources() -> bool:
    """Tick every source, and return whether there are any."""
    for source in tuple(_sources):
        with guard:
            source.tick()
    return bool(_sources)


class Agent:
    """Takes records from any thread, and routes each to its lane."""

    def __init__(self, settings: Settings, pipeline: Pipeline) -> None:
        self.settings = settings
        self.pipeline = pipeline
        self.spans = pipeline.spans
        self.log_level = settings.log_level
        self.sampler = settings.sampler
        self.keeps_every_root = settings.sampler.ratio == 1

    def record_span(self, record: SpanRecord) -> None:
        """Queue a finished span. One that failed or has no parent is never sampled out."""
        parent, span_id = record.parent, random_bits(64).to_bytes(8)
        if parent is None:
            self.record_full_span(FullSpan(record, random_bits(128).to_bytes(16), span_id, b""))
            return
        if record.error is None:
            if not self.sampler.keeps(parent.trace_id, parent.sampled):
                count("spans.sampled_out")
                return
        elif parent.request_id is not None:
            attributes = {names.REQUEST_ID: parent.request_id, **record.attributes}
            record = dataclasses.replace(record, attributes=attributes)
        trace_id, parent_id = parent.trace_id.to_bytes(16), parent.span_id.to_bytes(8)
        self.record_full_span(FullSpan(record, trace_id, span_id, parent_id, parent.trace_state))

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
        top, state = b"", ""
        if parent is not None:
            trace_id, top, state = parent.trace_id, parent.span_id.to_bytes(8), parent.trace_state
        elif trace_id is None:
            trace_id = random_bits(128)
        trace = trace_id.to_bytes(16)
        for span in spans:
            above = top if span.parent_id is None else span.parent_id.to_bytes(8)
            self.record_full_span(
                FullSpan(span.record, trace, span.span_id.to_bytes(8), above, state)
            )
        return trace_id

    def record_full_span(self, span: FullSpan) -> None:
        (self.spans if span.record.error is None else self.pipeline.failed_spans).put(span)

    def record_log(self, record: LogRecord) -> None:
        urgent = record.severity >= Severity.ERROR
        (self.pipeline.error_logs if urgent else self.pipeline.logs).put(record)

    def record_warning(self, message: str) -> None:
        """Send a warning of the agent's own."""
        attributes = {names.CATEGORY: "tensortap"}
        self.record_log(LogRecord(clock.now_ns(), Severity.WARNING, message, attributes))

    def flush(self, deadline: float) -> bool:
        # Sources get at most half the time, so that a hung GPU cannot keep its own errors in.
        halfway = (time.monotonic() + deadline) / 2
        drained = True
        for source in tuple(_sources):
            finished = False
            with guard:
                finished = source.drain(halfway)
            drained &= finished
        return self.pipeline.flush(deadline) and drained
