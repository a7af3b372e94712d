"""An event, from its start until it is queued as a span. This is the hot path."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextvars import Token
from time import monotonic_ns
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from tensortap._base import clock, context
from tensortap._base.compiling import is_compiling
from tensortap._base.context import (
    REQUEST_KEY,
    OwnSpan,
    Parent,
    new_span_id,
    new_trace_id,
    random_bits,
    take_span_id,
    take_trace_id,
)
from tensortap._base.forks import reset_in_child
from tensortap._base.guard import count, guard
from tensortap._base.records import EndedEvent, Shape, SpanEvent, SpanRecord
from tensortap._base.values import clean_attributes, text
from tensortap._core import agent as _agent
from tensortap._core import error_reporter, failure
from tensortap._core.error_reporter import FOLDED
from tensortap._delivery.encode import END, PARENT_ID, SPAN_ID, START, child_tail, root_tail
from tensortap.logs.logger import Logger
from tensortap.profiler.decorators import decorate
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext, Status, StatusCode

    from tensortap._core.agent import Agent


_MAX_ATTRIBUTES = 4096  # The encoder applies the configured limit; this one bounds memory.
_LABELS = frozenset({names.FINGERPRINT, names.MODEL_NAME, names.MODEL_VERSION})


class OpenSpan(OwnSpan):
    __slots__ = ("_agent", "_error", "_events", "_request_id", "_shape")

    _agent: Agent | None  # Set while the event is open.
    _error: str | None
    _events: tuple[SpanEvent, ...]
    _request_id: str | None
    _shape: Shape

    @property
    def traceparent(self) -> str | None:
        """The W3C header that makes another process's spans children of this event."""
        identity = self._identity()
        return identity.traceparent if identity else None

    def set_attribute(self, key: str, value: object) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, object]) -> None:
        if is_compiling():
            return
        with guard:
            shape = self._shape.with_attributes(clean_attributes(attributes))
            if len(shape.attributes) <= _MAX_ATTRIBUTES:
                self._shape = shape
            else:
                count("attributes.over_limit", len(attributes))

    def add_event(
        self,
        name: str,
        attributes: Mapping[str, object] | None = None,
        timestamp: int | None = None,
    ) -> None:
        """Mark a moment within the event, such as the first token."""
        if is_compiling() or (agent := self._agent) is None:
            return
        with guard:
            if len(self._events) >= agent.settings.max_span_events:
                count("span_events.over_limit")
                return
            found = {} if attributes is None else clean_attributes(attributes)
            self._events += (SpanEvent(text(name), time_or_now(timestamp), found),)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, object] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        """Mark the event as failed by `exception`, without ending it."""
        # A span that will never be sent must leave the counting to a later report.
        if is_compiling() or (agent := self._agent) is None or (heir := agent.heir()) is None:
            return
        with guard:
            shape, given = self._shape, clean_attributes(attributes) if attributes else {}
            # Not the event's own error type and echo, which are about an earlier exception.
            labels = {key: shape.attributes[key] for key in shape.attributes.keys() & _LABELS}
            admitted, fold = error_reporter.admit(
                heir.storm, shape.name, None, "", labels | given, exception, self._request_id
            )
            if not admitted:
                if self._error is None:
                    self._error = error_reporter.FOLDED
                else:
                    heir.storm.explain(self._span_id, folded=True)
                return
            seen = failure.report(exception)
            found = {**given, **seen.attributes()}
            own: dict[str, Any] = {names.ERROR_TYPE: seen.type}
            if self._request_id is not None:
                found[names.REQUEST_ID] = own[names.REQUEST_ID] = self._request_id
            if seen.is_echo and (self._error is None or self._error is error_reporter.FOLDED):
                own[names.ERROR_ECHO] = True
            self._shape = self._shape.with_attributes(own)
            if not seen.is_echo:  # An earlier echo must not hide this failure.
                self._shape.attributes.pop(names.ERROR_ECHO, None)
            self._error = seen.summary
            event = SpanEvent(names.EXCEPTION_EVENT, time_or_now(timestamp), found)
            if not seen.is_echo:
                shown = {names.CATEGORY: shape.category, **self._shape.attributes}
                sample = SpanRecord(shape.name, 0, 0, None, shown, (event,), seen.summary)
                error_reporter.note_sent(heir.storm, fold, sample)
            # The one event that counts is kept even when warnings have used up the limit.
            if len(self._events) < _MAX_ATTRIBUTES:
                self._events += (event,)
            else:
                count("span_events.over_limit")

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if self._error is error_reporter.FOLDED:  # OpenTelemetry sets it after each exception.
            return
        if getattr(getattr(status, "status_code", status), "name", None) == "ERROR":
            self._error = text(getattr(status, "description", description) or "")

    def update_name(self, name: str) -> None:
        self._shape = Shape(self._shape.category, text(name), self._shape.attributes)

    def add_link(self, context: SpanContext, attributes: object = None) -> None:
        count("span_links.unsupported")

    def is_recording(self) -> bool:
        return self._agent is not None

    def get_span_context(self) -> SpanContext:
        from opentelemetry import trace

        own = self._identity()
        if own is None:
            return trace.INVALID_SPAN_CONTEXT
        state = trace.TraceState.from_header([own.trace_state]) if own.trace_state else None
        flags = trace.TraceFlags(own.sampled)
        return trace.SpanContext(own.trace_id, own.span_id, False, flags, state)

    def _identity(self) -> Parent | None:
        return context.identify(self, self._request_id) if self._trace[0] else None

    def _fail(self, error: BaseException) -> None:
        if self._agent is None:
            return
        if isinstance(error, Exception):
            self.record_exception(error)
        elif not isinstance(error, GeneratorExit | SystemExit):
            # A cancelled request or a Ctrl-C shows in the trace, but is nobody's fault.
            self.set_attribute(names.ERROR_TYPE, failure.type_name(error))


def time_or_now(time_ns: object) -> int:
    return time_ns if type(time_ns) is int and 0 <= time_ns < 1 << 64 else clock.now_ns()


LEVEL_RULE = "Profiler.*=verbose"


def log_event(event: OpenSpan, elapsed_ns: int) -> None:
    shape = event._shape
    # The line belongs to this event, which one from `begin` would not otherwise be.
    token = context.variable.set({context.span_key: event})
    try:
        Logger(f"Profiler.{shape.category}").verbose(
            "%s took %.3f ms",
            shape.name,
            elapsed_ns / 1e6,
            request_id=event._request_id,
            attributes=shape.attributes,
        )
    finally:
        context.variable.reset(token)


Function = TypeVar("Function", bound=Callable[..., Any])

NO_TRACE = (b"", False, "", b"")

_MAX_OPEN = 16384  # A `begin` whose `end` is forgotten would stay for ever.
_open: set[Event] = set()
_opened, _closed = _open.add, _open.discard
_open_weakly: set[weakref.ref[Event]] = set()
reset_in_child(_open.clear)  # The parent delivers those.
reset_in_child(_open_weakly.clear)


class Event(OpenSpan):
    """A timed piece of work, made by `event` or `begin`.

    It has the methods of an OpenTelemetry span, and is what `trace.get_current_span()` returns
    inside its `with` block.
    """

    __slots__ = ("_parent", "_parent_id", "_start_ns", "_token")

    _parent_id: bytes

    def _prepare(self, shape: Shape, parent: Parent | None) -> Self:
        # Not __init__, which Python calls at twice the cost of a method.
        self._shape = shape
        self._parent = parent
        self._agent = None
        self._token: Token[dict[str, Any]] | None = None
        self._trace = NO_TRACE
        return self

    def __enter__(self, make_current: bool = True) -> Self:
        # One method for `with` and `begin`, to save a call.
        if self._token is not None and self._agent is not None:
            # A second token would replace the first, and leave this event current for ever.
            count("events.reentered")
            return self
        variable = context.variable
        outer = variable.get()
        if self._agent is None:
            agent = _agent.profiling
            if agent is None:
                if make_current and self._shape.request_id is not None:
                    self._name_request(outer)
                return self
            if (model := context.model.get()) is not None:
                self._shape = self._shape.under_model(model)
            request_id = self._request_id = self._shape.request_id
            if request_id is None and REQUEST_KEY in outer:
                self._request_id = outer[REQUEST_KEY]
            try:
                self._span_id = take_span_id()
            except IndexError:
                self._span_id = new_span_id()
            span = outer.get(context.span_key) if outer else None
            if span is None and self._parent is None and agent.keeps_every_root:
                try:
                    self._trace = (take_trace_id(), True, "", b"")
                except IndexError:
                    self._trace = (new_trace_id(), True, "", b"")
                self._parent_id = b""
            elif (
                type(span) is Event
                and self._parent is None
                # In an undecided trace, an event that names a request is a root of its own.
                and (span._trace[1] or (span._trace[0] and request_id is None))
            ):
                self._trace = span._trace
                self._parent_id = span._span_id
            else:
                self._join_trace(agent, span, own_request=request_id is not None)
            self._events = ()
            self._error = None
            self._agent = agent
            self._start_ns = monotonic_ns() + clock.offset_ns
            if make_current or len(_open) < _MAX_OPEN:
                _opened(self)
        if make_current:
            inner = outer.copy()
            inner[context.span_key] = self
            if self._request_id is not None:
                inner[REQUEST_KEY] = self._request_id
            self._token = variable.set(inner)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        token = self._token
        if token is None:
            return
        self._token = None
        if error is not None:
            self._fail(error)
        end_ns = monotonic_ns() + clock.offset_ns
        agent = self._agent
        trace_id, sampled, state, _ = self._trace
        # The usual case of _finish, without the cost of its calls.
        if (
            agent is not None
            and agent.only_queues
            and sampled
            and self._error is None
            and not (self._events or state)
        ):
            self._agent = None
            _closed(self)
            span_id, parent_id, start_ns = self._span_id, self._parent_id, self._start_ns
            encoded_by, root_head, child_head = self._shape.heads
            # Bytes cost less than a tuple, which the garbage collector and the encoder must visit.
            if encoded_by is not agent.heads_key:
                agent.spans.put((self._shape, trace_id, span_id, parent_id, start_ns, end_ns))
            elif parent_id:
                tail = child_tail(
                    trace_id, SPAN_ID, span_id, PARENT_ID, parent_id, START, start_ns, END, end_ns
                )
                agent.spans.put(child_head + tail)
            else:
                tail = root_tail(trace_id, SPAN_ID, span_id, START, start_ns, END, end_ns)
                agent.spans.put(root_head + tail)
        else:
            self._finish(end_ns)
        variable = context.variable
        is_current = variable.get().get(context.span_key) is self
        if is_current or not _restores_ended_event(token):
            try:
                variable.reset(token)
            except ValueError:  # Another thread or task entered it, and may yet leave it.
                self._token = token
                if is_current:  # A generator may be resumed in a new context each time.
                    variable.set(_outer_context(token))

    def __call__(self, function: Function) -> Function:
        """Record each call of a function, or each run of a generator, sync or async."""
        kind, shape, parent = type(self), self._shape, self._parent
        return cast(Function, decorate(function, lambda: kind()._prepare(shape, parent)))

    def end(self, end_time: int | None = None, *, error: BaseException | None = None) -> None:
        """End the event, on any thread, as failed if `error` is given. Later calls do nothing."""
        if is_compiling():
            return
        for given in (error, end_time):  # `end(error)` is an easy slip, and must not hide it.
            if isinstance(given, BaseException):
                self._fail(given)
        self._finish(time_or_now(end_time))

    def _name_request(self, outer: dict[str, Any]) -> None:
        """With the profiler stopped, logs and errors must still say which request they are of."""
        if _agent.running is not None and self._token is None:
            self._token = context.variable.set({**outer, REQUEST_KEY: self._shape.request_id})

    def _join_trace(self, agent: _agent.Agent, span: object, *, own_request: bool) -> None:
        parent = self._parent
        if parent is None and span is not None:
            with guard:
                parent = context.identify(span, None)
        if parent is None:
            number = random_bits(128)
            sampled, state = agent.sampler.keeps(number), ""
            self._parent_id = b""
        else:
            number = parent.trace_id
            sampled, state = agent.sampler.keeps(number, parent.sampled), parent.trace_state
            self._parent_id = parent.span_id.to_bytes(8)
            if parent.request_id is not None and not own_request:
                self._request_id = parent.request_id
        trace_id = number.to_bytes(16)
        self._trace = (trace_id, sampled, state, b"" if sampled else self._span_id)
        if not sampled:
            with guard:
                agent.undecided.open_root(trace_id, self._request_id)

    def _finish(self, end_ns: int) -> None:
        agent = self._agent
        if agent is None:
            return
        self._agent = None
        _closed(self)
        agent = agent.heir() or agent
        shape, span_id, start_ns = self._shape, self._span_id, self._start_ns
        end_ns = max(end_ns, start_ns)  # The caller may have given it, from another clock.
        trace_id, sampled, state, root_id = self._trace
        plain = (shape, trace_id, span_id, self._parent_id, start_ns, end_ns)
        with guard:
            noted = self._error is not None or self._events or state
            if self._error is FOLDED:
                agent.unsent.add([plain], failed=True)
                if self._parent_id:
                    agent.storm.explain(self._parent_id, folded=True)
            elif noted or not agent.only_queues or type(self) is not Event:
                ended = EndedEvent(*plain, sampled, state, self._events, self._error)
                self._hand_over(agent, ended)
                if agent.settings.log_events:
                    log_event(self, end_ns - start_ns)
                agent.timings.poll()
            elif sampled:
                agent.spans.put(plain)
            else:
                agent.undecided.add(trace_id, plain)
            if root_id is span_id:
                agent.undecided.close_root(trace_id, (end_ns - start_ns) / 1e9)

    def _hand_over(self, agent: _agent.Agent, ended: EndedEvent) -> None:
        agent.record_event(ended)

    def _cut_short(self) -> None:
        self._shape = self._shape.with_attributes({names.UNFINISHED: True})
        self._finish(clock.now_ns())


def hold_weakly(event: Event) -> None:
    """Let an open event that holds something scarce be freed, should its `end` be forgotten."""
    _closed(event)
    _open_weakly.add(weakref.ref(event, _open_weakly.discard))


def end_open_events(agent: _agent.Agent) -> None:
    """End what `agent` could no longer deliver later, innermost first."""
    events = _open.union(filter(None, [held() for held in _open_weakly.copy()]))
    for event in sorted(events, key=lambda event: -event._start_ns):
        if (owner := event._agent) is None:  # Another thread has just ended it.
            _closed(event)
        elif owner.heir() in (agent, None):
            event._cut_short()


def _outer_context(token: Token[dict[str, Any]]) -> dict[str, Any]:
    return token.old_value if isinstance(token.old_value, dict) else {}


def _restores_ended_event(token: Token[dict[str, Any]]) -> bool:
    """Generators end their events out of order, which must not make an ended one current."""
    span = _outer_context(token).get(context.span_key)
    return isinstance(span, Event) and not span.is_recording()
