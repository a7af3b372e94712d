"""An event, from its start until it is queued as a span. This is the hot path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextvars import Token
from time import monotonic_ns
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from tensortap import _agent
from tensortap._compiling import is_compiling
from tensortap._guard import count, guard
from tensortap._values import clean_attributes, text
from tensortap.errors import failure
from tensortap.profiler import clock, context
from tensortap.profiler.context import REQUEST_KEY, OwnSpan, Parent
from tensortap.profiler.ids import random_bits
from tensortap.profiler.shape import Shape
from tensortap.profiler.span import FullSpan, SpanEvent, SpanRecord
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext, Status, StatusCode

Function = TypeVar("Function", bound=Callable[..., Any])

NO_TRACE = (b"", False, "")
_MAX_ATTRIBUTES = 4096  # The encoder applies the configured limit; this one bounds memory.


class Event(OwnSpan):
    """A timed piece of work, made by `event` or `begin`.

    It has the methods of an OpenTelemetry span, and is what `trace.get_current_span()` returns
    inside its `with` block.
    """

    __slots__ = (
        "_agent",
        "_error",
        "_events",
        "_parent",
        "_parent_id",
        "_request_id",
        "_shape",
        "_start_ns",
        "_token",
    )

    _error: str | None
    _events: tuple[SpanEvent, ...]
    _parent_id: bytes
    _request_id: str | None

    def _prepare(self, shape: Shape, parent: Parent | None) -> Self:
        # Not __init__, which Python calls at twice the cost of a method.
        self._shape = shape
        self._parent = parent
        self._agent: _agent.Agent | None = None  # Set while the event is open.
        self._token: Token[dict[str, Any]] | None = None
        self._trace = NO_TRACE
        return self

    def __enter__(self, make_current: bool = True) -> Self:
        # One method for `with` and `begin`, to save a call.
        outer = context.variable.get()
        if self._agent is None:
            agent = _agent.running
            if agent is None:
                return self
            if (model := context.model.get()) is not None:
                self._shape = self._shape.under_model(model)
            request_id = self._shape.request_id
            self._request_id = outer.get(REQUEST_KEY) if request_id is None else request_id
            span = outer.get(context.span_key)
            if span is None and self._parent is None and agent.keeps_every_root:
                self._trace = (random_bits(128).to_bytes(16), True, "")
                self._parent_id = b""
            elif type(span) is Event and self._parent is None and span._trace[0]:
                self._trace = span._trace
                self._parent_id = span._span_id
            else:
                self._join_trace(agent, span, own_request=request_id is not None)
            self._span_id = random_bits(64).to_bytes(8)
            self._events = ()
            self._error = None
            self._agent = agent
            self._start_ns = monotonic_ns() + clock.offset_ns
        elif self._token is not None:
            # A second token would replace the first, and leave this event current for ever.
            count("events.reentered")
            return self
        if make_current:
            inner = outer.copy()
            inner[context.span_key] = self
            if self._request_id is not None:
                inner[REQUEST_KEY] = self._request_id
            self._token = context.variable.set(inner)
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
        trace_id, sampled, state = self._trace
        # The usual case of _finish, without the cost of a call.
        if agent is not None and sampled and self._error is None and not (self._events or state):
            self._agent = None
            agent.spans.put(
                (self._shape, trace_id, self._span_id, self._parent_id, self._start_ns, end_ns)
            )
        else:
            self._finish(end_ns)
        variable = context.variable
        if variable.get().get(context.span_key) is self or not _restores_ended_event(token):
            try:
                variable.reset(token)
            except ValueError:  # Another thread or task entered it, and may yet leave it.
                self._token = token

    def __call__(self, function: Function) -> Function:
        """Record each call of a sync or async function."""
        import inspect

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("tensortap.event cannot decorate a generator: use begin() inside it")
        shape, parent = self._shape, self._parent

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(*args, **kwargs)
            with Event()._prepare(shape, parent):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with Event()._prepare(shape, parent):
                return await function(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))

    def end(self, end_time: int | None = None, *, error: BaseException | None = None) -> None:
        """End the event, on any thread, as failed if `error` is given. Later calls do nothing."""
        if is_compiling():
            return
        if isinstance(error, BaseException):
            self._fail(error)
        self._finish(_time_or_now(end_time))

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
            self._events += (SpanEvent(text(name), _time_or_now(timestamp), found),)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, object] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        """Mark the event as failed by `exception`, without ending it."""
        if is_compiling() or self._agent is None:
            return
        with guard:
            seen = failure.report(exception)
            found = {**clean_attributes(attributes or {}), **seen.attributes()}
            own: dict[str, Any] = {names.ERROR_TYPE: seen.type}
            if self._request_id is not None:
                found[names.REQUEST_ID] = own[names.REQUEST_ID] = self._request_id
            if seen.is_echo and self._error is None:
                own[names.ERROR_ECHO] = True
            self._shape = self._shape.with_attributes(own)
            self._error = seen.summary
            # The one event that counts is kept even when warnings have used up the limit.
            if len(self._events) < _MAX_ATTRIBUTES:
                self._events += (SpanEvent(names.EXCEPTION_EVENT, _time_or_now(timestamp), found),)
            else:
                count("span_events.over_limit")

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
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

    def _join_trace(self, agent: _agent.Agent, span: object, *, own_request: bool) -> None:
        parent = self._parent
        if parent is None:
            with guard:
                parent = context.identify(span, None)
        if parent is None:
            trace_id = random_bits(128)
            self._trace = (trace_id.to_bytes(16), agent.sampler.keeps(trace_id), "")
            self._parent_id = b""
            return
        sampled = agent.sampler.keeps(parent.trace_id, parent.sampled)
        self._trace = (parent.trace_id.to_bytes(16), sampled, parent.trace_state)
        self._parent_id = parent.span_id.to_bytes(8)
        if parent.request_id is not None and not own_request:
            self._request_id = parent.request_id

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.record_exception(error)
        elif not isinstance(error, GeneratorExit | SystemExit):
            # A cancelled request or a Ctrl-C shows in the trace, but is nobody's fault.
            self.set_attribute(names.ERROR_TYPE, failure.type_name(error))

    def _finish(self, end_ns: int) -> None:
        agent = self._agent
        if agent is None:
            return
        self._agent = None
        shape = self._shape
        trace_id, sampled, state = self._trace
        if self._error is None:
            if not sampled:
                count("spans.sampled_out")
                return
            if not (self._events or state):
                agent.spans.put(
                    (shape, trace_id, self._span_id, self._parent_id, self._start_ns, end_ns)
                )
                return
        attributes = {names.CATEGORY: shape.category, **shape.attributes}
        record = SpanRecord(
            shape.name, self._start_ns, end_ns, None, attributes, self._events, self._error
        )
        agent.record_full_span(FullSpan(record, trace_id, self._span_id, self._parent_id, state))


def _time_or_now(time_ns: object) -> int:
    return time_ns if type(time_ns) is int and 0 <= time_ns < 1 << 64 else clock.now_ns()


def _restores_ended_event(token: Token[dict[str, Any]]) -> bool:
    """Generators end their events out of order, which must not make an ended one current."""
    outer = token.old_value
    span = outer.get(context.span_key) if isinstance(outer, dict) else None
    return isinstance(span, Event) and not span.is_recording()
