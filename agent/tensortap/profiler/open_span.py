"""What can be done with an event while it is open: the methods of an OpenTelemetry span."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensortap._compiling import is_compiling
from tensortap._guard import count, guard
from tensortap._values import clean_attributes, text
from tensortap.errors import failure, folding
from tensortap.profiler import clock, context
from tensortap.profiler.context import OwnSpan, Parent
from tensortap.profiler.shape import Shape
from tensortap.profiler.span import SpanEvent, SpanRecord
from tensortap_proto import attributes as names

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext, Status, StatusCode

    from tensortap._agent import Agent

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
            admitted, fold = folding.admit(
                heir.storm, shape.name, None, "", labels | given, exception, self._request_id
            )
            if not admitted:
                if self._error is None:
                    self._error = folding.FOLDED
                else:
                    heir.storm.explain(self._span_id, folded=True)
                return
            seen = failure.report(exception)
            found = {**given, **seen.attributes()}
            own: dict[str, Any] = {names.ERROR_TYPE: seen.type}
            if self._request_id is not None:
                found[names.REQUEST_ID] = own[names.REQUEST_ID] = self._request_id
            if seen.is_echo and (self._error is None or self._error is folding.FOLDED):
                own[names.ERROR_ECHO] = True
            self._shape = self._shape.with_attributes(own)
            if not seen.is_echo:  # An earlier echo must not hide this failure.
                self._shape.attributes.pop(names.ERROR_ECHO, None)
            self._error = seen.summary
            event = SpanEvent(names.EXCEPTION_EVENT, time_or_now(timestamp), found)
            if not seen.is_echo:
                shown = {names.CATEGORY: shape.category, **self._shape.attributes}
                sample = SpanRecord(shape.name, 0, 0, None, shown, (event,), seen.summary)
                folding.note_sent(heir.storm, fold, sample)
            # The one event that counts is kept even when warnings have used up the limit.
            if len(self._events) < _MAX_ATTRIBUTES:
                self._events += (event,)
            else:
                count("span_events.over_limit")

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        if self._error is folding.FOLDED:  # OpenTelemetry sets it after each exception.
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
