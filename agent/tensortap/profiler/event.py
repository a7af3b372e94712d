"""An event, from its start until it is queued as a span. This is the hot path."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import Token
from time import monotonic_ns
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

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
from tensortap._base.guard import count, guard
from tensortap._base.records import NO_HEADS, EndedEvent, Shape, SpanEvent, SpanRecord
from tensortap._base.values import clean_attributes, cut_message, text
from tensortap._core import agent as agents
from tensortap._core import failure
from tensortap._core.agent import Agent
from tensortap._core.failure import Failure
from tensortap._delivery.encode import END, PARENT_ID, SPAN_ID, START, child_tail, root_tail
from tensortap.logs.logger import Logger
from tensortap.profiler.decorators import decorate
from tensortap_proto import attributes as names
from tensortap_proto.request_records import USAGE_ATTRIBUTES

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext, Status, StatusCode

Function = TypeVar("Function", bound=Callable[..., Any])

LEVEL_RULE = "Profiler.*=verbose"  # what `log_events` adds to the log levels
NO_TRACE = (b"", False, "", b"")

_MAX_OPEN = 16384  # A `begin` whose `end` is forgotten would stay for ever.
_MAX_ATTRIBUTES = 4096  # The encoder applies the configured limit; this one bounds memory.
_LABELS = frozenset({names.FINGERPRINT, names.MODEL_NAME, names.MODEL_VERSION})
_current_model = context.model.get
_has_no_usage = USAGE_ATTRIBUTES.isdisjoint


class OpenSpan(OwnSpan):
    """The methods that an event shares with an OpenTelemetry span."""

    __slots__ = ("_agent", "_error", "_events", "_shape")

    _agent: Agent | None  # Set while the event is open.
    # False if its failure was only counted, in a storm. Such an event is not sent.
    _error: str | Literal[False] | None
    _events: tuple[SpanEvent, ...]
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
            self._events += (SpanEvent(cut_message(text(name)), _time_or_now(timestamp), found),)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Mapping[str, object] | None = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        """Mark the event as failed by `exception`, without ending it."""
        # A span that will never be sent must leave the counting to a later report.
        if is_compiling() or self._agent is None or (agent := self._agent.latest()) is None:
            return
        with guard:
            self._report(agent, exception, clean_attributes(attributes or {}), timestamp)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        # OpenTelemetry sets it after each exception, also after one that was only counted.
        if self._agent is None or self._error is False:
            return
        if getattr(getattr(status, "status_code", status), "name", None) == "ERROR":
            self._error = cut_message(text(getattr(status, "description", description) or ""))

    def update_name(self, name: str) -> None:
        self._shape = Shape(self._shape.category, cut_message(text(name)), self._shape.attributes)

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
        if not self._trace[0]:
            return None
        return context.identify(self, context.request_id_of(self) or self._shape.request_id)

    def _report(
        self, agent: Agent, error: BaseException, given: dict[str, Any], timestamp: int | None
    ) -> None:
        shape, errors = self._shape, agent.recorder.errors
        own: dict[str, Any] = {}
        named = shape.attributes.get(names.REQUEST_ID) or context.request_id_of(self)
        if named is not None:
            own[names.REQUEST_ID] = named
        requests = errors.requests(named, self._trace[0])

        def build(seen: Failure | None) -> SpanRecord:
            assert seen is not None
            found = {**given, **seen.attributes(), **own}
            if type(named) is tuple and any(trace_id for _, trace_id in requests):
                found[names.ERROR_TRACE_IDS] = tuple(trace_id.hex() for _, trace_id in requests)
            shown = {**shape.attributes, **own, names.ERROR_TYPE: seen.type}
            if not seen.is_duplicate:  # An earlier duplicate must not hide this failure.
                shown.pop(names.ERROR_ECHO, None)
            elif self._error is None or self._error is False:
                shown[names.ERROR_ECHO] = True
            event = SpanEvent(names.EXCEPTION_EVENT, _time_or_now(timestamp), found)
            shown[names.CATEGORY] = shown.get(names.CATEGORY, shape.category)
            return SpanRecord(shape.name, 0, 0, None, shown, (event,), seen.summary)

        # Not the event's own error type and duplicate flag, which are about an earlier exception.
        labels = {key: shape.attributes[key] for key in shape.attributes.keys() & _LABELS}
        record = errors.report(shape.name, None, "", labels | given, error, requests, build)
        if record is not None:
            self._shape = Shape(shape.category, shape.name, dict(record.attributes))
            self._error = record.error
            # The one event that counts is kept even when warnings have used up the limit.
            if len(self._events) < _MAX_ATTRIBUTES:
                first = record.events[0]
                found = agent.recorder.last_steps.added_to(first.attributes, record.error or "")
                self._events += (SpanEvent(first.name, first.time_ns, found),)
            else:
                count("span_events.over_limit")
        elif self._error is None:
            self._error = False
        else:
            errors.note_failure_within(self._span_id, aggregated=True)

    def _fail(self, error: BaseException) -> None:
        if self._agent is None:
            return
        if isinstance(error, Exception):
            self.record_exception(error)
        elif not isinstance(error, GeneratorExit | SystemExit):
            # A cancelled request or a Ctrl-C shows in the trace, but is nobody's fault.
            self.set_attribute(names.ERROR_TYPE, failure.type_name(error))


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
        variable = context.variable
        outer = variable.get()
        enclosing = span = None
        if outer:
            enclosing = outer.get(REQUEST_KEY)
            if enclosing is not None and enclosing._request_id is None:  # Its request has ended.
                outer = context.current()
                enclosing = outer.get(REQUEST_KEY)
            span = outer.get(context.span_key)
        if self._agent is None:
            request_id = self._shape.request_id
            agent = agents.profiling
            if agent is None:
                if make_current and request_id is not None:
                    self._only_name_request(request_id, outer)
                return self
            if (model := _current_model()) is not None:
                self._shape = self._shape.under_model(model)
            self._request_id, self._outer_request = request_id, enclosing
            try:
                self._span_id = take_span_id()
            except IndexError:
                self._span_id = new_span_id()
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
                request_id = self._request_id
            self._events = ()
            self._error = None
            self._agent = agent
            self._start_ns = monotonic_ns() + clock.offset_ns
            if make_current or len(agent.held_events) < _MAX_OPEN:
                agent.held_events.add(self)
                if request_id is not None:
                    agent.open_events.by_request.setdefault(request_id, self)
                    agent.requests.expect()
            # What outlives this event must not fall to another request that happens to enclose it.
            if request_id is not None and enclosing and enclosing._request_id != request_id:
                self._outer_request = None
        elif self._token is not None:
            # A second token would replace the first, and leave this event current for ever.
            count("events.reentered")
            return self
        if make_current:
            inner = outer.copy()
            inner[context.span_key] = self
            if self._request_id is not None:
                inner[REQUEST_KEY] = self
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
            agent.held_events.discard(self)
            if self._request_id is not None or not (
                self._outer_request is None or _has_no_usage(self._shape.attributes)
            ):
                self._end_request(agent, end_ns)
            span_id, parent_id, start_ns = self._span_id, self._parent_id, self._start_ns
            shape = self._shape
            encoded_by, root_head, child_head = shape.heads or NO_HEADS
            # Bytes cost less than a tuple, which the garbage collector and the encoder must visit.
            if encoded_by is not agent.heads_key:
                plain = (shape, trace_id, span_id, parent_id, start_ns, end_ns)
                if shape.is_short:
                    agent.spans.put_short(plain)
                else:
                    agent.spans.put(plain)
            elif parent_id:
                tail = child_tail(
                    trace_id, SPAN_ID, span_id, PARENT_ID, parent_id, START, start_ns, END, end_ns
                )
                agent.spans.put_short(child_head + tail)
            else:
                tail = root_tail(trace_id, SPAN_ID, span_id, START, start_ns, END, end_ns)
                agent.spans.put_short(root_head + tail)
        else:
            self._finish(end_ns)
            self._request_id = None  # also if the profiler was stopped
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
        self._finish(_time_or_now(end_time))

    def _only_name_request(self, request_id: str, outer: dict[str, Any]) -> None:
        """With the profiler stopped, logs and errors must still say which request they are of."""
        if agents.running is not None and self._token is None:
            self._request_id, self._outer_request = request_id, None
            self._token = context.variable.set({**outer, REQUEST_KEY: self})

    def _end_request(self, agent: Agent, end_ns: int) -> None:
        """Add this event to its request's record. If it named the request, that ends here."""
        request_id, self._request_id = self._request_id, None
        if request_id is None:
            request_id = context.request_id_of(self)
            if request_id is None:
                return
        elif (by_request := agent.open_events.by_request).get(request_id) is self:
            by_request.pop(request_id, None)
        failed, attributes = self._error is not None, self._shape.attributes
        agent.requests.add_event(
            request_id, self._trace[0], self._start_ns, end_ns, attributes, failed
        )

    def _join_trace(self, agent: Agent, span: object, *, own_request: bool) -> None:
        parent = self._parent
        if parent is None and span is not None:
            with guard:
                parent = context.identify(span, None)
        if parent is None:
            number = random_bits(128)
            sampled, state = agent.recorder.sampler.keeps(number), ""
            self._parent_id = b""
        else:
            number = parent.trace_id
            sampled, state = (
                agent.recorder.sampler.keeps(number, parent.sampled),
                parent.trace_state,
            )
            self._parent_id = parent.span_id.to_bytes(8)
            if parent.request_id is not None and not own_request:
                self._request_id = parent.request_id
        trace_id = number.to_bytes(16)
        self._trace = (trace_id, sampled, state, b"" if sampled else self._span_id)
        if not sampled:
            with guard:
                agent.recorder.tail_sampler.open_root(trace_id, context.request_id_of(self))

    def _finish(self, end_ns: int) -> None:
        began_under = self._agent
        if began_under is None:
            return
        self._agent = None
        began_under.held_events.discard(self)
        agent = began_under.latest()
        if agent is None:  # It has stopped, or this is a forked child and the parent delivers.
            self._request_id = None
            return
        end_ns = max(end_ns, self._start_ns)  # The caller may have given it, from another clock.
        with guard:
            self._queue(agent, end_ns)
        with guard:
            if self._request_id is not None or self._outer_request is not None:
                self._end_request(agent, end_ns)

    def _queue(self, agent: Agent, end_ns: int) -> None:
        recorder, error = agent.recorder, self._error
        trace_id, sampled, state, root_id = self._trace
        # Its failure is its request's, also when it only has an error status.
        if error is not None and error is not False:
            self._name_inherited_request()
        plain = (self._shape, trace_id, self._span_id, self._parent_id, self._start_ns, end_ns)
        if error is False:
            recorder.dropped.add([plain], failed=True)
            if self._parent_id:
                recorder.errors.note_failure_within(self._parent_id, aggregated=True)
        elif (
            error is not None
            or self._events
            or state
            or not agent.only_queues
            or type(self) is not Event
        ):
            self._hand_over(agent, EndedEvent(*plain, sampled, state, self._events, error))
            if agent.settings.log_events:
                self._log(end_ns - self._start_ns)
            agent.timings.poll()
        elif sampled:
            agent.spans.put(plain)
        else:
            recorder.tail_sampler.add(trace_id, plain)
        if root_id is self._span_id:
            recorder.tail_sampler.close_root(trace_id, (end_ns - self._start_ns) / 1e9)

    def _name_inherited_request(self) -> None:
        request_id = context.request_id_of(self)
        if request_id is not None and names.REQUEST_ID not in self._shape.attributes:
            self._shape = self._shape.with_attributes({names.REQUEST_ID: request_id})

    def _hand_over(self, agent: Agent, ended: EndedEvent) -> None:
        agent.recorder.record_event(ended)

    def _log(self, elapsed_ns: int) -> None:
        shape = self._shape
        # The line belongs to this event, which one from `begin` would not otherwise be.
        token = context.variable.set({context.span_key: self})
        try:
            Logger(f"Profiler.{shape.category}").verbose(
                "%s took %.3f ms",
                shape.name,
                elapsed_ns / 1e6,
                request_id=context.request_id_of(self),
                attributes=shape.attributes,
            )
        finally:
            context.variable.reset(token)

    def _cut_short(self) -> None:
        if self._agent is not None:  # Another thread may have just ended it.
            self._shape = self._shape.with_attributes({names.UNFINISHED: True})
            self._finish(clock.now_ns())


def _time_or_now(time_ns: object) -> int:
    return time_ns if type(time_ns) is int and 0 <= time_ns < 1 << 64 else clock.now_ns()


def _outer_context(token: Token[dict[str, Any]]) -> dict[str, Any]:
    return token.old_value if isinstance(token.old_value, dict) else {}


def _restores_ended_event(token: Token[dict[str, Any]]) -> bool:
    """Generators end their events out of order, which must not make an ended one current."""
    span = _outer_context(token).get(context.span_key)
    return isinstance(span, Event) and not span.is_recording()
