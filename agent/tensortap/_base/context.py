"""Trace and span ids, which traces are sampled, and the open span of this thread or task.

Events live in OpenTelemetry's own context variable, as its current span. So an application's
spans and ours nest both ways, and its propagators see our ids, with no bridge between the two.
"""

import random
import re
import struct
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensortap._base.forks import reset_in_child

_STOCK = 256
_LOW_BITS = (1 << 64) - 1

_generator = random.Random()
random_bits = _generator.getrandbits

# Drawn many at a time. Taking one is atomic, and raises IndexError when a `new_` call is due.
_span_ids: list[bytes] = []
_trace_ids: list[bytes] = []
take_span_id, take_trace_id = _span_ids.pop, _trace_ids.pop
_span_stock, _trace_stock = struct.Struct("8s" * _STOCK), struct.Struct("16s" * _STOCK)


def new_span_id() -> bytes:
    return _restock(_span_ids, _span_stock)


def new_trace_id() -> bytes:
    return _restock(_trace_ids, _trace_stock)


def _restock(stock: list[bytes], layout: struct.Struct) -> bytes:
    drawn: tuple[bytes, ...] = layout.unpack(_generator.randbytes(layout.size))
    stock += drawn[1:]
    return drawn[0]


# The key of the nearest event that names a request. Contexts inherit it, also through the
# application's spans. It is the event and not the id, since a context may outlive the request.
REQUEST_KEY = "tensortap.request"

# Stand-ins until `connect`, so that importing tensortap does not import OpenTelemetry.
variable: ContextVar[dict[str, Any]] = ContextVar("tensortap", default={})  # noqa: B039
span_key = "tensortap.span"

# The name and version of the model in use. What is recorded while it is set carries both.
model: ContextVar[tuple[str, str | None] | None] = ContextVar("tensortap.model", default=None)

_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class Parent(NamedTuple):
    """A span's identity, which may be kept and used on any thread."""

    trace_id: int
    span_id: int
    sampled: bool = True
    trace_state: str = ""
    request_id: str | None = None

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.sampled:02x}"


@dataclass(frozen=True, slots=True)
class Sampler:
    """Head sampling: OpenTelemetry's six standard samplers, deciding as its Python SDK does."""

    ratio: float = 1.0
    parent_based: bool = True

    def keeps(self, trace_id: int, parent_sampled: bool | None = None) -> bool:
        if self.parent_based and parent_sampled is not None:
            return parent_sampled
        return trace_id & _LOW_BITS < round(self.ratio * (_LOW_BITS + 1))


class OwnSpan:
    """The part of an event that its children and log records read."""

    __slots__ = ("_outer_request", "_request_id", "_span_id", "_trace")

    _request_id: str | None  # the id that this event names, until it ends
    _outer_request: "OwnSpan | None"  # an enclosing event that names the same request
    _span_id: bytes
    # Trace id (empty until the start), sampled, trace state and, unless it is sampled, the id of
    # its local root. A root and the events under it share one tuple.
    _trace: tuple[bytes, bool, str, bytes]


def connect(event_class: type) -> None:
    """Move into OpenTelemetry's context, and have it take `event_class` for a span."""
    global variable, span_key
    from opentelemetry import context, trace

    probe = trace.set_span_in_context(trace.INVALID_SPAN, context.Context())
    token: Any = context.attach(probe)
    context.detach(token)
    trace.Span.register(event_class)
    variable, (span_key,) = token.var, probe


def current() -> dict[str, Any]:
    """Return the context, without the id and the trace of a request that has ended.

    A task, thread, callback or generator keeps the context in which it was made, for ever.
    """
    found = variable.get()
    named = found.get(REQUEST_KEY)
    if named is None or named._request_id is not None:
        return found
    found = found.copy()
    if (enclosing := _open_request(named)) is not None:
        found[REQUEST_KEY] = enclosing
        return found
    del found[REQUEST_KEY]
    span = found.get(span_key)
    if span is not None and not span.is_recording():
        parent = identify(span, None)
        if parent is None or parent.trace_id.to_bytes(16) == named._trace[0]:
            del found[span_key]
    return found


def request_id_of(span: OwnSpan | None) -> str | None:
    """Return the id of the open request that an event names or runs under."""
    named = _open_request(span)
    return None if named is None else named._request_id


def _open_request(span: OwnSpan | None) -> OwnSpan | None:
    while span is not None and span._request_id is None:
        span = span._outer_request
    return span


def current_span() -> Any:
    """Return the open event or OpenTelemetry span, or None."""
    return current().get(span_key)


def current_request_id() -> str | None:
    """Return the request id of the nearest enclosing event that has one, while that is open."""
    return request_id_of(variable.get().get(REQUEST_KEY))


def current_parent() -> Parent | None:
    """Return the identity of the open event or OpenTelemetry span."""
    found = current()
    return identify(found.get(span_key), request_id_of(found.get(REQUEST_KEY)))


def identify(span: Any, request_id: str | None) -> Parent | None:
    """Return the identity of an event or an OpenTelemetry span, if it has one."""
    if span is None:
        return None
    if isinstance(span, OwnSpan):
        trace_id, sampled, state, _ = span._trace
        if not trace_id:
            return None
        fields = int.from_bytes(trace_id), int.from_bytes(span._span_id), sampled, state, request_id
        return tuple.__new__(Parent, fields)  # skips a Python call on the hot path
    ids = span.get_span_context()
    if not ids.is_valid:
        return None
    state = ids.trace_state.to_header() if ids.trace_state else ""
    return Parent(ids.trace_id, ids.span_id, ids.trace_flags.sampled, state, request_id)


def trace_id_of(span: Any) -> bytes:
    """Return the trace id of an event or an OpenTelemetry span, or b""."""
    if isinstance(span, OwnSpan):
        return span._trace[0]
    parent = identify(span, None)
    return parent.trace_id.to_bytes(16) if parent else b""


def traceparent() -> str | None:
    """Return the W3C `traceparent` header of the open span, or None when there is none."""
    parent = current_parent()
    return parent.traceparent if parent else None


def parse_traceparent(header: object) -> Parent | None:
    """Return the caller's span that a W3C `traceparent` header names, or None if it is invalid."""
    if isinstance(header, bytes):
        header = header.decode("latin-1")
    match = _TRACEPARENT.fullmatch(header.strip()) if isinstance(header, str) else None
    if not match or (match[1] == "00" and match[5]):
        return None
    trace_id, span_id, flags = (int(digits, 16) for digits in match.group(2, 3, 4))
    return Parent(trace_id, span_id, bool(flags & 1)) if trace_id and span_id else None


def _part_from_parent() -> None:
    _generator.seed()
    _span_ids.clear()
    _trace_ids.clear()
    # The child would never learn that its parent's request has ended.
    while (named := _open_request(variable.get().get(REQUEST_KEY))) is not None:
        named._request_id = None


reset_in_child(_part_from_parent)
