"""The trace of an engine's step: `NAME.step`, with a span for each of the engine's calls in it.

An engine makes hundreds a second, with cold caches. So the step's thread only opens one event and
notes the times of its calls, and the agent's thread makes the spans of many steps at once. What
the engine logs or records within a call therefore has the step's span as its parent.
"""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

from tensortap._base import context
from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard
from tensortap._base.records import Shape
from tensortap._base.values import clean_attributes
from tensortap._core import agent
from tensortap._core.models import labels
from tensortap._core.step import ModelKey, Step
from tensortap.profiler.event import Event
from tensortap_proto import attributes as names

Call: TypeAlias = tuple[str, int, int]  # a method, its start and its end
# What a step's spans are made from: its event, its calls, and the requests that are new in it.
_Ended: TypeAlias = tuple["StepTrace", Event, Step, Sequence[Call], Sequence[str]]

_MAX_WAITING = 1024  # steps. Beyond that, their own thread makes their spans.


class StepTrace:
    """Makes the spans of one model's steps."""

    def __init__(self, engine: str, model: ModelKey) -> None:
        self._engine, self._labels = engine, clean_attributes(labels(model))
        self._shape = Shape("session", f"{engine}.step", self._labels)
        self._calls: dict[str, Shape] = {}  # by method

    def begin(self, step: Step) -> Event:
        """Open the step's span, and make it the step's parent."""
        span = Event()._prepare(self._shape, None).__enter__(False)
        step.parent = context.identify(span, None)
        return span

    def end(
        self,
        span: Event,
        step: Step,
        calls: Sequence[Call],
        new_requests: Sequence[str],
        error: BaseException | None,
        in_call: bool,
    ) -> None:
        """If the step ends `in_call`, an `error` is also that of its last call."""
        if (running := span._agent) is None:  # The profiler is stopped, or the process is ending.
            return
        is_usual = error is None and running.only_queues and not span._parent_id
        if is_usual and len(_waiting.steps) < _MAX_WAITING:
            running.held_events.discard(span)
            trace_id, is_sampled, state, _ = span._trace
            if not is_sampled:  # At once, or the wait would make it a slow trace, which is kept.
                seconds = (step.end_ns - span._start_ns) / 1e9
                running.recorder.tail_sampler.close_root(trace_id, seconds)
                span._trace = trace_id, False, state, b""
            _waiting.steps.append((self, span, step, calls, new_requests))
            if not _waiting.is_source:
                _waiting.become_source()
            return
        for number, (method, start_ns, end_ns) in enumerate(calls, 1):
            call = Event()._prepare(self._shape_of(method), step.parent).__enter__(False)
            call._start_ns = start_ns
            call.end(end_ns, error=error if in_call and number == len(calls) else None)
        self._describe(span, step, new_requests)
        span.end(error=error)

    def _send(
        self, span: Event, step: Step, calls: Sequence[Call], new_requests: Sequence[str]
    ) -> None:
        """Queue what `end` would have for a sound step that is a trace of its own."""
        if span._agent and (running := span._agent.latest()):
            (trace_id, is_sampled, _, _), parent_id = span._trace, span._span_id
            for method, start_ns, end_ns in calls:
                own_id = context.random_bits(64).to_bytes(8)
                plain = self._shape_of(method), trace_id, own_id, parent_id, start_ns, end_ns
                if is_sampled:
                    running.spans.put_short(plain)
                else:
                    running.recorder.tail_sampler.add(trace_id, plain)
            self._describe(span, step, new_requests)
            span._finish(step.end_ns)

    def _shape_of(self, method: str) -> Shape:
        if (shape := self._calls.get(method)) is None:
            shape = self._calls[method] = Shape("op", f"{self._engine}.{method}", self._labels)
        return shape

    def _describe(self, span: Event, step: Step, new_requests: Sequence[str]) -> None:
        """Only as it ends, since an engine may learn these during the step."""
        attributes: dict[str, Any] = {}
        if step.load is not None:
            attributes[names.STEP_REQUESTS] = len(step.request_ids)
            attributes[names.STEP_TOKENS] = step.load
        if step.phase is not None:
            attributes[names.STEP_PHASE] = step.phase
        if step.queued is not None:
            attributes[names.STEP_QUEUED] = step.queued
        if step.kv_cache_usage is not None:
            attributes[names.STEP_KV_CACHE_USAGE] = step.kv_cache_usage
        # Listing every request in every step would dwarf all other telemetry.
        if new_requests:
            new = list(dict.fromkeys(new_requests))
            attributes |= clean_attributes({names.STEP_NEW_REQUEST_IDS: new})
        span._shape = span._shape.with_attributes(attributes)


class _WaitingSteps:
    """The ended steps whose spans are yet to be made, as a source for the agent."""

    def __init__(self) -> None:
        self.steps: deque[_Ended] = deque()
        self.is_source = False
        self._lock = threading.RLock()  # so that a flush waits for the steps that a tick has taken

    def become_source(self) -> None:
        self.is_source = True
        agent.add_source(self)

    def tick(self) -> None:
        if not self.steps:  # An idle agent's thread sleeps.
            agent.remove_source(self)
            self.is_source = False
            if self.steps:  # One has just ended.
                self.become_source()
        self.drain(0)

    def drain(self, deadline: float) -> bool:
        with self._lock, guard:
            for _ in range(len(self.steps)):
                if self.steps:  # unless a signal handler has flushed meanwhile
                    trace, span, step, calls, new_requests = self.steps.popleft()
                    trace._send(span, step, calls, new_requests)
        return True

    def after_fork(self) -> None:
        """The parent will send them."""
        self.steps.clear()
        self._lock = threading.RLock()


_waiting = _WaitingSteps()
reset_in_child(_waiting.after_fork)
