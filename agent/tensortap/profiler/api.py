"""`event` and `begin`, and the event that also times the GPU work queued inside it.

Before `init`, after `shutdown` and in code that torch.compile traces, an event only runs its body.
GPU work is not timed during a graph's capture, so the event belongs around the replay.
"""

import functools
import sys
from collections.abc import Mapping
from functools import lru_cache
from types import TracebackType
from typing import Any, Self

from tensortap._base import context
from tensortap._base.compiling import is_compiling
from tensortap._base.context import Parent
from tensortap._base.guard import count, guard, reraise_interruption
from tensortap._base.records import EndedEvent, Shape
from tensortap._base.values import PLAIN_TYPES, clean_attributes, cut_message, text
from tensortap._core.agent import Agent
from tensortap._core.timings import Timer
from tensortap.profiler.event import NO_TRACE, Event, Function
from tensortap_proto import attributes as names

_SHORT = 512  # characters in all the texts of an event
_OPTIONS = frozenset(
    {"request_id", "parent", "traceparent", "attributes", "device", "fingerprint", names.REQUEST_ID}
)
_has_no_options = _OPTIONS.isdisjoint


class DeviceEvent(Event):
    """An event whose span waits until its GPU has said how long the work took."""

    __slots__ = ("__weakref__", "_timer")

    _timer: Timer | None

    def __enter__(self, make_current: bool = True) -> Self:
        if self._agent is not None:
            return super().__enter__(make_current)
        self._timer = None
        super().__enter__(make_current)
        if (agent := self._agent) is not None:
            with guard:
                self._timer = agent.start_timer()
            if self._timer is not None and not make_current:
                agent.open_events.hold_weakly(self)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._token is not None:
            self.end(error=error)
        super().__exit__(None, None, None)

    def _cut_short(self) -> None:
        self._timer = None  # Only its own thread may touch its stream.
        super()._cut_short()

    def _hand_over(self, agent: Agent, ended: EndedEvent) -> None:
        timer, self._timer = self._timer, None
        # A failure goes out at once, and may have left the GPU unusable.
        if timer is not None and ended.error is None:
            with guard:
                if timer.stop():
                    agent.timings.add(timer, functools.partial(_deliver, agent, ended))
                    return
        agent.recorder.record_event(ended)


def _deliver(agent: Agent, ended: EndedEvent, elapsed_ns: int | None) -> None:
    if elapsed_ns is not None:
        shape = ended.shape.with_attributes({names.DEVICE_DURATION: elapsed_ns})
        ended = ended._replace(shape=shape)
    agent.recorder.record_event(ended)


class _CompiledEvent(Event):
    """What code gets while torch.compile traces it. It reads no state, so it adds no guards."""

    __slots__ = ()

    def __enter__(self, make_current: bool = True) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __call__(self, function: Function) -> Function:
        return function


def _compiled_event() -> Event:
    # A new one each time: torch.compile enters only context managers made in the traced code.
    return _CompiledEvent()._prepare(Shape("", "", {}), None)


def event(category: str, name: str, /, **keywords: Any) -> Event:
    """Time a `with` block, or each call of a decorated function or generator, as a span.

    `category` is "session", "node", "op", "backend" or one of your own.
    Events and OpenTelemetry spans inside it become its children. An exception that leaves it is
    recorded and propagates. `request_id` reaches every log record and error under the event.
    `parent` (an event or span) or `traceparent` (a W3C header) replaces the open span as parent.
    `device=True` also times the work queued on the current CUDA stream, without waiting for it.
    `fingerprint` chooses the issue of an exception that this event is the first to record.
    Other keywords are attributes; `attributes` takes those whose names are not identifiers.
    """
    compiler = sys.modules.get("torch.compiler")
    try:  # As is_compiling does, without the cost of a call.
        if compiler is not None and compiler.is_dynamo_compiling():
            return _compiled_event()
    except AttributeError:
        pass
    # The options are not parameters, because Python would compare every attribute's name to them.
    if "request_id" in keywords and (request_id := keywords.pop("request_id")) is not None:
        # Such an event is not cached: it would only push out those that repeat.
        if type(request_id) is not str:
            request_id = text(request_id)
        if not _is_plain(category, name, keywords, _SHORT - len(request_id)):
            return _event_with_options(category, name, request_id=request_id, **keywords)
        keywords[names.REQUEST_ID] = request_id
        shape = Shape(category, name, keywords, True)
    else:
        try:
            shape = _cached_shape(category, name, **keywords)
        except _Uncacheable:
            return _event_with_options(category, name, **keywords)
        except Exception as error:  # noqa: BLE001 - the cache calls the values' __hash__
            reraise_interruption(error)
            return _event_with_options(category, name, **keywords)
    made = Event()  # As _prepare does, without the cost of a call.
    made._shape = shape
    made._parent = made._agent = made._token = None
    made._trace = NO_TRACE
    return made


def begin(category: str, name: str, /, **keywords: Any) -> Event:
    """Start an event now, to be finished with its `end`. The arguments are those of `event`.

    It does not become the open span, so such events may overlap and end in any order. To put
    another event under it, pass it as that one's `parent`.
    """
    if is_compiling():
        return _compiled_event()
    return event(category, name, **keywords).__enter__(False)  # Not made current.


class _Uncacheable(Exception):
    """Raised, since `lru_cache` would keep the arguments of a call that returns."""


@lru_cache(maxsize=2048, typed=True)  # Typed, because 1, 1.0 and True are equal.
def _cached_shape(category: str, name: str, /, **attributes: Any) -> Shape:
    """Refuses options, and values that need cleaning or must not be kept, such as prompts."""
    if not _is_plain(category, name, attributes, _SHORT):
        raise _Uncacheable
    return Shape(category, name, attributes, True).share()


def _is_plain(category: object, name: object, keywords: dict[str, Any], room: int) -> bool:
    """Whether an event has no options, nothing to clean, and at most `room` characters of text."""
    if type(category) is not str or type(name) is not str or not _has_no_options(keywords):
        return False
    for value in keywords.values():
        if type(value) is str:
            room -= len(value)
        elif type(value) not in PLAIN_TYPES:
            return False
    return len(category) + len(name) <= room


def _event_with_options(
    category: str,
    name: str,
    /,
    *,
    request_id: object = None,
    parent: object = None,
    traceparent: str | bytes | None = None,
    attributes: Mapping[str, object] | None = None,
    device: object = None,
    fingerprint: object = None,
    **more: object,
) -> Event:
    if device is not None and type(device) is not bool:
        more["device"] = device  # Such as "cuda:0", which is an attribute like any other.
    if attributes is not None:
        more.update(attributes if type(attributes) is dict else _cleaned(attributes))
    if fingerprint is not None:
        more[names.FINGERPRINT] = fingerprint
    if request_id is None and type(more.get(names.REQUEST_ID)) is str:
        request_id = more.pop(names.REQUEST_ID)
    shape = None
    if request_id is None:
        try:
            shape = _cached_shape(category, name, **more)
        except Exception as error:  # noqa: BLE001 - the cache calls the values' __hash__
            if not isinstance(error, _Uncacheable):
                reraise_interruption(error)
    if shape is None:
        found = _cleaned(more)
        if request_id is not None:
            found[names.REQUEST_ID] = cut_message(text(request_id))
        shape = Shape(cut_message(text(category)), cut_message(text(name)), found)
    made = DeviceEvent() if device is True else Event()
    if parent is None and traceparent is None:
        return made._prepare(shape, None)
    return made._prepare(shape, _given_parent(parent, traceparent))


def _cleaned(attributes: Mapping[str, object]) -> dict[str, Any]:
    with guard:
        return clean_attributes(attributes)
    return {}


def _given_parent(parent: object, traceparent: object) -> Parent | None:
    if isinstance(parent, Event):
        return parent._identity()
    if isinstance(parent, Parent):
        return parent
    with guard:
        if hasattr(parent, "get_span_context"):
            return context.identify(parent, None)
    found = context.parse_traceparent(traceparent)
    if found is None:
        count("parents.invalid")
    return found
