"""What an engine's front end knows of its requests, and which of them must fail."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensortap._base import clock, context, env
from tensortap._base.context import REQUEST_KEY
from tensortap._base.guard import count
from tensortap._base.records import Shape
from tensortap._base.values import clean_attributes, cut_message
from tensortap._core import agent
from tensortap._core.answers import Answer
from tensortap._core.backlog import backlog
from tensortap._core.models import labels
from tensortap._core.outputs import outputs
from tensortap._core.step import ModelKey
from tensortap.profiler.event import Event
from tensortap_proto import attributes as names
from tensortap_proto.request_records import NO_USAGE, UNKNOWN, Usage, attributes_of

NON_FINITE = "The model's output for this request is not finite (NaN or Inf)"  # for the client

# An offline job queues all its prompts at once, and each open span is looked at every 2 s and sent
# every 30 s. So further requests get their span only as they end.
_MAX_SPANS = 4096
_MAX_OPEN = 1 << 20  # requests, in case an engine forgets to end some
# Of a request's sequences, the reason that comes first here is shown. Others come before none.
_REASONS = ("error", "abort", "length")


class Enforcement(NamedTuple):
    """The settings with which a plugin does more than watch."""

    fail_requests: bool = False
    fail_health: bool = False

    @classmethod
    def from_environment(cls) -> "Enforcement":
        """Raises ValueError for a bad value."""
        return cls(_is_on("TENSORTAP_FAIL_REQUESTS"), _is_on("TENSORTAP_FAIL_HEALTH"))

    @property
    def needs_verdicts(self) -> bool:
        """Whether each request's output must be tested with `nonfinite_rows`."""
        return self.fail_requests or self.fail_health


def _is_on(variable: str) -> bool:
    return env.choice(variable, among=("0", "false", "1", "true"), default="0") in ("1", "true")


def nonfinite_rows(logits: Any) -> Any:
    """A bool tensor on the same device: the rows from which no token can be drawn. No sync.

    Those have a NaN, +Inf or only -Inf. Some -Inf is how a model masks tokens.
    """
    return ~logits.amax(-1).isfinite()


@dataclass(slots=True)
class _Request:
    span: Event | Callable[[], Event]  # or what begins it
    model: ModelKey | None
    sequences: int = 0  # that are open
    usage: Usage | None = None  # of those that have ended


class ServedRequests:
    """The requests in flight in a front end. Each is a span, `NAME.request`, and so a record.

    A request has a sequence for each prompt and sample, and ends with the last of them. The
    engine's thread only notes the time and leaves the rest in the backlog. `client_id` turns the id
    that a sequence is given by into that of its request.
    """

    def __init__(self, name: str, client_id: Callable[[str], str] = str) -> None:
        self._span_name, self._client_id = f"{name}.request", client_id
        self._open: OrderedDict[str, _Request] = OrderedDict()
        self._spans = 0  # that are open
        self._labels: tuple[ModelKey | None, dict[str, Any]] = None, {}

    def begin(
        self,
        own_id: str,
        *,
        traceparent: object = None,
        model: ModelKey | None = None,
        waited: float = 0.0,
    ) -> None:
        """A sequence arrived `waited` seconds ago. `traceparent` is a header, valid or not."""
        backlog.put(self._begin, own_id, traceparent, model, clock.now_ns(), waited, copy_context())
        if REQUEST_KEY in context.variable.get():  # The caller's event is a parent only while open.
            backlog.catch_up()

    def end(
        self,
        own_id: str,
        usage: Usage | Callable[[], Usage] = NO_USAGE,
        answer: Answer | None = None,
    ) -> None:
        """A sequence has ended. Of a prompt's samples, one gives its input and cached tokens.

        The finish reason "error" makes the request a failed one, and raises no issue. `usage` may
        be a function that returns it later. The answer's tokens must be copies from `ends_of`.
        """
        backlog.put(self._end, own_id, usage, answer, clock.now_ns())
        if REQUEST_KEY in context.variable.get():
            backlog.catch_up()

    def _begin(
        self,
        own_id: str,
        traceparent: object,
        model: ModelKey | None,
        time_ns: int,
        waited: float,
        callers: Context,
    ) -> None:
        request_id = self._client_id(own_id)
        if (request := self._open.get(request_id)) is None:
            outputs.expect(model)
            if len(self._open) >= _MAX_OPEN:
                self._forget_oldest()
            if 0 < waited * 1e9 < time_ns:
                time_ns -= round(waited * 1e9)

            def span() -> Event:
                return callers.run(self._begin_span, request_id, traceparent, model, time_ns)

            request = _Request(span() if self._spans < _MAX_SPANS else span, model)
            self._open[request_id] = request
        request.sequences += 1

    def _end(
        self, own_id: str, given: Usage | Callable[[], Usage], answer: Answer | None, end_ns: int
    ) -> None:
        request_id = self._client_id(own_id)
        if (request := self._open.get(request_id)) is None:
            return
        usage = given() if callable(given) else given
        if answer is not None:
            outputs.add_served(request.model, request_id, answer, usage.finish_reason)
        request.sequences -= 1
        usage = request.usage = usage if request.usage is None else _together(request.usage, usage)
        if not request.sequences:
            del self._open[request_id]
            running, attributes = agent.running, attributes_of(usage)
            if running and running.services.may_reach_collector(0):
                attributes[names.REQUEST_RECORDED] = True
            span = request.span if isinstance(request.span, Event) else request.span()
            self._spans -= 1
            span._shape = span._shape.with_attributes(attributes)  # They need no cleaning.
            span.end(end_ns)
            if usage.finish_reason == "error" and running:
                running.requests.add_failure((request_id,))

    def _begin_span(
        self, request_id: str, traceparent: object, model: ModelKey | None, arrival_ns: int
    ) -> Event:
        """As `tap.begin` would, without its checks of the arguments."""
        if model != self._labels[0]:
            self._labels = model, clean_attributes(labels(model))
        attributes = {**self._labels[1], names.REQUEST_ID: cut_message(request_id)}
        parent = None if traceparent is None else context.parse_traceparent(traceparent)
        span = Event()._prepare(Shape("session", self._span_name, attributes), parent)
        span.__enter__(False)._start_ns = arrival_ns
        self._spans += 1
        return span

    def _forget_oldest(self) -> None:
        count("requests.dropped")
        if isinstance(span := self._open.popitem(last=False)[1].span, Event):
            self._spans -= 1
            span.end()


def _together(one: Usage, other: Usage) -> Usage:
    """The earliest times, and the sums of the counts."""
    times = (min(_known(pair), default=UNKNOWN) for pair in zip(one[:2], other[:2], strict=True))
    counts = (_known(pair) for pair in zip(one[2:-1], other[2:-1], strict=True))
    reasons = (one.finish_reason, other.finish_reason)
    reason = next((r for r in _REASONS if r in reasons), reasons[0] or reasons[1])
    return Usage._make([*times, *(sum(known) if known else UNKNOWN for known in counts), reason])


def _known(values: Iterable[int]) -> list[int]:
    return [value for value in values if value != UNKNOWN]
