"""The one object that owns a running agent's state."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from tensortap._base import clock
from tensortap._base.context import Parent, random_bits
from tensortap._base.guard import guard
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
from tensortap._base.sampler import Sampler
from tensortap._core import error_reporter
from tensortap._core.error_reporter import Sample, Storm
from tensortap._core.sampling import DroppedSpanCounts, TailSampler
from tensortap._core.timings import Timings
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from tensortap._delivery.pipeline import Pipeline
    from tensortap._delivery.settings import Settings

_ANSWER_PATIENCE = 0.5  # for the first heartbeat, whose answer says what the receiver is


class Source(Protocol):
    """Something that holds telemetry back, such as a window of tensor statistics."""

    def tick(self) -> None:
        """Record what is due. Runs on the background thread about every 500 ms; must not block."""

    def drain(self, deadline: float) -> bool:
        """Record everything by a `time.monotonic` deadline, and return whether that worked.

        Runs on the thread that called `flush` or `shutdown`.
        """


# Hot paths read these directly, to save a call.
running: Agent | None = None
profiling: Agent | None = None  # the running agent, unless the profiler is stopped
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


class Agent:
    """Takes records from any thread, and routes each to its lane."""

    def __init__(
        self, settings: Settings, pipeline: Pipeline, *, gpus: Sequence[str], forked: bool
    ) -> None:
        from tensortap.fleet.services import FleetServices

        self.pid = os.getpid()
        self.settings = settings
        self.pipeline = pipeline
        self.spans = pipeline.spans
        self.heads_key = pipeline.heads_key
        self.sampler = settings.sampler
        self.keeps_every_root = settings.sampler.ratio == 1
        self.unsent = DroppedSpanCounts(send=self._record_unsent, wake=pipeline.wake)
        self.undecided = TailSampler(
            capacity=settings.traces.batching.capacity,
            slow=settings.slow_request,
            send=self.spans.put,
            tally=self.unsent.add,
            wake=pipeline.wake,
        )
        self.storm = Storm(
            send=self._record_fold, is_crowded=pipeline.errors_are_crowded, wake=pipeline.wake
        )
        self.timings = Timings(self._timings_changed)
        # Whether the end of an event has nothing to do but queue it.
        self.only_queues = not settings.log_events
        self._ticking = False
        self._closed = False
        self.successor: Agent | None = None  # what a later `init` started in its place
        self.member = FleetServices(self, gpus, forked=forked)

    def start(self) -> None:
        self.pipeline.start(self.tick)
        self.member.start()

    def set_sample_ratio(self, ratio: float | None) -> None:
        """None goes back to the sampler of the settings."""
        self.sampler = self.settings.sampler if ratio is None else Sampler(ratio)
        self.keeps_every_root = self.sampler.ratio == 1

    def heir(self) -> Agent | None:
        """Return the agent that can still deliver an event begun under this one, if any."""
        agent: Agent | None = self
        while agent is not None and agent._closed:
            agent = agent.successor
        return agent

    def record_event(self, ended: EndedEvent) -> None:
        if ended.error is None or error_reporter.admits_failed_event(self.storm, ended):
            self._route(ended.queued(), ended.trace_id, sampled=ended.sampled)
        else:
            self.unsent.add([ended[:6]], failed=True)

    def record_span(self, record: SpanRecord) -> None:
        """Queue a finished span. One that failed or has no parent is never sampled out."""
        parent, span_id = record.parent, random_bits(64).to_bytes(8)
        if parent is None:
            trace_id = random_bits(128).to_bytes(16)
            self._route(FullSpan(record, trace_id, span_id, b""), trace_id, sampled=True)
            return
        if record.error is not None and parent.request_id is not None:
            attributes = {names.REQUEST_ID: parent.request_id, **record.attributes}
            record = dataclasses.replace(record, attributes=attributes)
        trace_id, parent_id = parent.trace_id.to_bytes(16), parent.span_id.to_bytes(8)
        span = FullSpan(record, trace_id, span_id, parent_id, parent.trace_state)
        self._route(span, trace_id, sampled=self._is_sampled(parent))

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
            self.undecided.keep(trace)
        for span in spans:
            above = top if span.parent_id is None else span.parent_id.to_bytes(8)
            full = FullSpan(span.record, trace, span.span_id.to_bytes(8), above, state)
            self._route(full, trace, sampled=sampled)
        return trace_id

    def record_log(self, record: LogRecord) -> None:
        if record.severity < Severity.ERROR:
            self.pipeline.logs.put(record)
            return
        self.pipeline.error_logs.put(record)
        if record.parent is not None and not self._is_sampled(record.parent):
            self.undecided.keep(record.parent.trace_id.to_bytes(16))
        self._keep_requests(record.attributes)

    def record_warning(self, message: str) -> None:
        """Send a warning of the agent's own."""
        attributes = {names.CATEGORY: "tensortap"}
        self.record_log(LogRecord(clock.now_ns(), Severity.WARNING, message, attributes))

    def tick(self) -> bool:
        """Do the background thread's periodic work, and return whether there will be more."""
        self._ticking = False
        more = bool(_sources)
        for source in tuple(_sources):
            with guard:
                source.tick()
        with guard:
            more |= self.storm.tick()
        with guard:
            more |= self.member.tick()
        with guard:
            # After the sources, whose anomalies keep traces.
            more |= self.timings.tick() | self.undecided.tick() | self.unsent.tick()
        self._ticking = more
        return more

    def flush(self, deadline: float) -> bool:
        # Devices get at most half the time, so that a hung GPU cannot keep its own errors in.
        drained = self.drain((time.monotonic() + deadline) / 2)
        if self.storm.has_repeats:
            # Counts are safe where they are, and could be dropped from a full backlog.
            if self.pipeline.errors_are_crowded() and not self.pipeline.send_all(deadline):
                return False
            self.storm.release()
        return self.pipeline.flush(deadline) and drained

    def drain(self, deadline: float) -> bool:
        """Queue all that is held back, and return whether that worked."""
        began = time.monotonic()
        drained = True
        for source in tuple(_sources):
            finished = False
            with guard:
                finished = source.drain(deadline)
            drained &= finished
        with guard:
            self.timings.drain(deadline)
            if drained:
                self.undecided.settle(began)
            if self.unsent:
                self.member.may_reach_collector(min(deadline, time.monotonic() + _ANSWER_PATIENCE))
                self.unsent.release()
        return drained

    def stop(self, deadline: float) -> None:
        self._closed, self.only_queues = True, False
        self.storm.release()
        self.pipeline.stop(deadline)
        self.member.stop(deadline)
        self.undecided.close()

    def abandon(self) -> None:
        """In a forked child, let inherited events end, whichever thread held a lock."""
        self._closed = True  # With no successor, since the parent delivers those events.
        self.undecided.lock, self.timings.lock = threading.RLock(), threading.RLock()
        self.storm.lock, self.unsent.lock = threading.RLock(), threading.RLock()
        self.pipeline.close_journals()
        self.member.abandon()

    def _record_fold(self, record: Sample) -> None:
        if isinstance(record, LogRecord):
            self.pipeline.error_logs.put(record)
        else:
            self.record_span(record)

    def _record_unsent(self, record: SpanRecord) -> None:
        if self.member.may_reach_collector(0):
            self.record_span(record)

    def _is_sampled(self, parent: Parent) -> bool:
        return self.sampler.keeps(parent.trace_id, parent.sampled)

    def _route(self, span: QueuedSpan, trace_id: bytes, *, sampled: bool) -> None:
        if isinstance(span, FullSpan) and span.record.error is not None:
            self.pipeline.failed_spans.put(span)
            if not sampled:
                self.undecided.keep(trace_id)
            self._keep_requests(span.record.attributes)
        elif sampled:
            self.spans.put(span)
        else:
            self.undecided.add(trace_id, span)

    def _keep_requests(self, attributes: Attributes) -> None:
        """Keep the traces of the requests that a failure names."""
        named = (attributes.get(names.REQUEST_ID), attributes.get(names.ANOMALY_REQUEST_IDS))
        ids = [one for some in named for one in (some if isinstance(some, tuple) else (some,))]
        self.undecided.keep_requests(one for one in ids if isinstance(one, str))

    def _timings_changed(self) -> None:
        self.only_queues = not (self.settings.log_events or self.timings.waiting or self._closed)
        if self.timings.waiting and not self._ticking:
            self._ticking = True
            self.pipeline.wake()
