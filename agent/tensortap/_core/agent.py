"""The `Agent`, which owns all the state of one run from `init` to `shutdown`, and which one runs.

A second `init` and a forked child each build a new one.
"""

from __future__ import annotations

import os
import re
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from tensortap._base.context import OwnSpan, Sampler
from tensortap._base.guard import forward_warnings, guard
from tensortap._base.records import SpanRecord
from tensortap._core.backlog import backlog
from tensortap._core.recorder import Recorder
from tensortap._core.requests import InProgress, RequestRecorder
from tensortap._core.stalls import monitor
from tensortap._core.timings import Timer, Timings

if TYPE_CHECKING:
    from tensortap._base.resource import Identity
    from tensortap._delivery.pipeline import Pipeline
    from tensortap._delivery.settings import Settings
    from tensortap._delivery.transport import Transport

LONGEST_WAIT = 1e6  # Locks refuse an infinite timeout.
_ANSWER_PATIENCE = 0.5  # for the first heartbeat, whose answer says what the receiver is
_STOPPING_TIME = 0.2  # the part of a shutdown's timeout that is kept for ending the threads


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """All that `init` has read from its arguments and the environment."""

    settings: Settings
    identity: Identity
    redacted: Sequence[re.Pattern[str]]
    log_rules: Mapping[str, Any]  # the logger's options, by category pattern
    integrations: frozenset[str]  # the names of those that are enabled
    transports: Mapping[str, Transport]  # by signal, in place of the network


class Source(Protocol):
    """Something that holds telemetry back, such as a window of tensor statistics."""

    def tick(self) -> None:
        """Record what is due. Runs on the background thread about every 500 ms; must not block."""

    def drain(self, deadline: float) -> bool:
        """Record everything by a `time.monotonic` deadline, and return whether that worked.

        Runs on the thread that called `flush` or `shutdown`.
        """


class Services(Protocol):
    """What runs beside the pipeline: heartbeats, GPU health, spool recovery and crash files."""

    def start(self) -> None: ...

    def tick(self) -> bool:
        """Return whether more ticks are needed."""

    def beat_soon(self) -> None:
        """Ask for a heartbeat now. Requests close together share one."""

    def may_reach_collector(self, deadline: float) -> bool:
        """Whether what only tensortap's collector can read is worth sending."""

    def should_only_spool(self) -> bool:
        """Whether a process in a hurry to end had better not wait for the receiver."""

    def look_for_deaths(self) -> None:
        """If another process of the replica has died, name the requests in flight in its issue."""

    def expect_end(self) -> None:
        """Called as a stop begins. From then on, the process's end is no crash."""

    def leave(self, deadline: float) -> None:
        """Say goodbye to the collector."""

    def stop(self, deadline: float, *, spool_only: bool) -> None:
        """Called after the pipeline has stopped."""

    def abandon(self) -> None:
        """Called in a forked child."""


class OpenEvents:
    """The events that have begun and not ended. A second `init` takes them over."""

    def __init__(self) -> None:
        self.held: set[Any] = set()
        self.by_request: dict[str, OwnSpan] = {}  # the outermost that names each request
        self._weak: set[weakref.ref[Any]] = set()

    def hold_weakly(self, event: OwnSpan) -> None:
        """Let an event that holds something scarce be freed, should its `end` be forgotten."""
        self.held.discard(event)
        self._weak.add(weakref.ref(event, self._weak.discard))
        if event._request_id is not None and self.by_request.get(event._request_id) is event:
            del self.by_request[event._request_id]

    def trace_of(self, request_id: str) -> bytes:
        backlog.catch_up()
        event = self.by_request.get(request_id)
        return b"" if event is None else event._trace[0]

    def requests(self) -> list[InProgress]:
        named = ((event._request_id, event) for event in self._all())
        return [(id_, event._start_ns, event._trace[0]) for id_, event in named if id_ is not None]

    def end_all(self) -> None:
        """End them as unfinished, innermost first."""
        backlog.catch_up()
        for event in sorted(self._all(), key=lambda event: -event._start_ns):
            event._cut_short()

    def _all(self) -> set[Any]:
        return self.held.union(filter(None, [held() for held in self._weak.copy()]))


class Agent:
    """Owns the pipeline, the recorder, the request records and the open events.

    `services` builds what runs beside them. `start_timer` times the caller's GPU stream.
    """

    def __init__(
        self,
        config: Config,
        pipeline: Pipeline,
        *,
        services: Callable[[Agent], Services],
        start_timer: Callable[[], Timer | None],
        replaces: Agent | None = None,
    ) -> None:
        self.pid = os.getpid()
        self.config, self.settings, self.pipeline = config, config.settings, pipeline
        self.open_events: OpenEvents = replaces.open_events if replaces else OpenEvents()
        self.requests = RequestRecorder(send=self._record_summary, wake=pipeline.wake)
        self.requests.in_progress.append(self.open_events.requests)
        self.recorder = Recorder(
            self.settings,
            pipeline,
            send_summary=self._record_summary,
            note_failed=self.requests.add_failure,
            trace_of=self.open_events.trace_of,
        )
        self.record_span, self.record_tree = self.recorder.record_span, self.recorder.record_tree
        self.record_log = self.recorder.record_log
        self.start_timer = start_timer
        self.timings = Timings(self._timings_changed)

        # Every event reads these, so they are one step from the agent.
        self.spans, self.heads_key = pipeline.spans, pipeline.heads_key
        self.held_events = self.open_events.held
        self.keeps_every_root = self.settings.sampler.ratio == 1
        self.only_queues = not self.settings.log_events  # whether an event's end has no more to do

        self.has_delivered = False  # whether a flush has seen records acknowledged
        self._ticking = self._stopped = False
        self._successor: Agent | None = None
        self.services = services(self)
        if replaces:
            replaces._successor = self

    def start(self) -> None:
        self.pipeline.start(self.tick)
        self.services.start()

    def set_sample_ratio(self, ratio: float | None) -> None:
        """None goes back to the sampler of the settings."""
        self.recorder.sampler = self.settings.sampler if ratio is None else Sampler(ratio)
        self.keeps_every_root = self.recorder.sampler.ratio == 1

    def latest(self) -> Agent | None:
        """Return the agent that can still deliver an event begun under this one, if any."""
        agent: Agent | None = self
        while agent is not None and agent._stopped:
            agent = agent._successor
        return agent

    def tick(self) -> bool:
        """Do the background thread's periodic work, and return whether there will be more."""
        self._ticking = False
        with guard:
            monitor.tick()
        more = backlog.tick() | bool(_sources)
        for source in tuple(_sources):
            with guard:
                source.tick()
        # The recorder after the sources, whose anomalies keep traces.
        for part in (self.services, self.timings, self.recorder, self.requests):
            with guard:
                more |= part.tick()
        self._ticking = more
        return more

    def flush(self, deadline: float, *, final: bool = False) -> bool:
        """Return whether all that was recorded has been acknowledged by the deadline."""
        # Devices get at most half the time, so that a hung GPU cannot keep its own errors in.
        drained = self.drain((time.monotonic() + deadline) / 2, final=final)
        if limiter := self.recorder.errors.limiter:
            # Counts are safe where they are, and could be dropped from a full queue.
            if self.pipeline.errors_are_crowded() and not self.pipeline.send_all(deadline):
                return False
            limiter.release()
        is_acknowledged = self.pipeline.flush(deadline)
        self.has_delivered |= is_acknowledged and self.pipeline.has_sent
        return is_acknowledged and drained

    def spool(self, deadline: float) -> None:
        """Put all that was recorded on the disk, without waiting for the network."""
        self.drain((time.monotonic() + deadline) / 2, ask_receiver=False)
        self.recorder.errors.limiter.release()
        self.pipeline.persist(deadline)

    def drain(self, deadline: float, *, final: bool = False, ask_receiver: bool = True) -> bool:
        """Queue all that is held back, and return whether that worked."""
        began = time.monotonic()
        drained = True
        backlog.catch_up()
        for source in tuple(_sources):
            finished = False
            with guard:
                finished = source.drain(deadline)
            drained &= finished
        with guard:
            self.timings.drain(deadline)
            if drained:
                self.recorder.tail_sampler.settle(began)
            if self.recorder.dropped or self.requests:
                if ask_receiver:
                    answered_by = min(deadline, time.monotonic() + _ANSWER_PATIENCE)
                    self.services.may_reach_collector(answered_by)
                self.recorder.dropped.release()
                self.requests.release(final=final)
        return drained

    def stop(self, timeout: float, *, hurried: bool = False) -> bool:
        """Deliver or spool everything, end the threads, and return what `flush` would.

        A `hurried` stop does not wait for a receiver that is unlikely to answer.
        """
        deadline = time.monotonic() + timeout
        flushed_by = deadline - min(_STOPPING_TIME, timeout / 2)
        spool_only = hurried and self.services.should_only_spool()
        try:
            with guard:
                self.services.expect_end()  # Another thread may end the process meanwhile.
                if not spool_only:
                    return self.flush(flushed_by, final=True)
                self.drain((time.monotonic() + flushed_by) / 2, final=True, ask_receiver=False)
            return False
        finally:
            if running is self:
                use(None)
            with guard:
                if not spool_only:
                    self.services.leave(deadline - min(_STOPPING_TIME, timeout) / 4)
            with guard:
                self._stopped, self.only_queues = True, False
                self.recorder.errors.limiter.release()
                self.pipeline.stop(deadline, spool_only=spool_only)
                self.services.stop(deadline, spool_only=spool_only)
                self.recorder.tail_sampler.close()

    def abandon(self) -> None:
        """In a forked child, leave everything to the parent. No lock of this agent is safe here."""
        self._stopped, self.only_queues = True, False
        self.pipeline.abandon()
        self.services.abandon()

    def _record_summary(self, record: SpanRecord) -> None:
        if self.services.may_reach_collector(0):
            self.recorder.record_summary(record)

    def _timings_changed(self) -> None:
        self.only_queues = not (self.settings.log_events or self.timings.waiting or self._stopped)
        if self.timings.waiting and not self._ticking:
            self._ticking = True
            self.pipeline.wake()


# Hot paths read these two directly, to save a call. Only `use` and `set_profiling` assign them.
running: Agent | None = None  # None before `init`, after `shutdown` and when disabled
profiling: Agent | None = None  # the running agent, unless the profiler is stopped
_sources: list[Source] = []  # They outlive agents, as a watched model does.


def current() -> Agent | None:
    return running


def use(agent: Agent | None) -> None:
    """Make `agent` the running one, with its profiler started."""
    global running, profiling
    running = profiling = agent
    backlog.tick_after(agent.pipeline.wake if agent else None)
    forward_warnings(agent.recorder.record_warning if agent else None)


def set_profiling(started: bool) -> None:
    global profiling
    backlog.catch_up()
    profiling = running if started else None
    if profiling is not None and profiling is not running:  # Another thread has just changed it.
        profiling = running


def flush(timeout: float = 5.0) -> bool:
    """Wait up to `timeout` seconds for the receiver to acknowledge everything recorded so far.

    Returns False if it did not, or if this agent has ever dropped a record. What is only in the
    spool is not acknowledged.
    """
    if (agent := running) is None:
        return True
    with guard:
        return agent.flush(time.monotonic() + min(timeout, LONGEST_WAIT))
    return False


def beat_soon() -> None:
    """Ask for a heartbeat now, such as for a new digest. Requests close together share one."""
    if agent := running:
        agent.services.beat_soon()


def add_source(source: Source) -> None:
    """Have this and every later agent tick and drain `source`."""
    if source not in _sources:
        _sources.append(source)
    if agent := running:
        agent.pipeline.wake()


def remove_source(source: Source) -> None:
    if source in _sources:
        _sources.remove(source)
