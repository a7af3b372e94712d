"""Runs the agent into memory, so that tests can assert on their program's telemetry."""

import dataclasses
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tensortap import _api
from tensortap._base.records import Severity, SpanEvent
from tensortap._core import agent as agents
from tensortap._delivery.transport import MemoryTransport
from tensortap.logs import config as log_config
from tensortap_proto import attributes as names

__all__ = ["Anomaly", "Error", "Log", "Span", "SpanEvent", "Telemetry", "Tensor", "record"]

_TIMEOUT, _DRAINING_TIME = 30.0, 2.0
_CARRIERS = (
    names.TENSOR_STATS_SPAN,
    names.ANOMALY_REQUESTS_SPAN,
    names.INVENTORY_SPAN,
    names.REQUESTS_SPAN,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Record:
    """Ids are in hexadecimal. `attributes` holds all that was sent, under the wire's names."""

    trace_id: str | None
    span_id: str | None
    attributes: Mapping[str, Any]

    @property
    def request_id(self) -> str | None:
        return next(iter(self._request_ids()), None)

    def _request_ids(self) -> tuple[str, ...]:
        found = self.attributes.get(names.REQUEST_ID, ())
        return found if isinstance(found, tuple) else (found,)

    @property
    def model(self) -> str | None:
        return self.attributes.get(names.MODEL_NAME)


@dataclass(frozen=True, slots=True, kw_only=True)
class Span(_Record):
    """A span that has ended. `error` is None unless it failed."""

    name: str
    category: str | None
    parent_id: str | None
    start_ns: int
    end_ns: int
    events: tuple[SpanEvent, ...]
    error: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Log(_Record):
    """A log record. `severity` is a name, such as "warning"."""

    message: str
    severity: str  # verbose, info, warning, error or fatal
    category: str | None
    time_ns: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Error(_Record):
    """One failure, however many records show it. An error log may have no exception's `type`.

    In a storm, it stands for `count` failures.
    """

    type: str | None
    message: str
    stacktrace: str | None
    code: str | None  # of its Status
    time_ns: int
    count: int = 1

    @property
    def request_ids(self) -> tuple[str, ...]:
        return self._request_ids()


@dataclass(frozen=True, slots=True, kw_only=True)
class Tensor(_Record):
    """A tensor's statistics, as in `stats["mean"]`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str
    stats: Mapping[str, float]  # by name, such as "mean" or "nan"


@dataclass(frozen=True, slots=True, kw_only=True)
class Anomaly(_Record):
    """One step's anomaly. When it lasts, one stands for `count` steps and has no `rows`."""

    kind: str  # nan, inf, explosion, zeros or overflow
    title: str
    tensor: str
    block: str
    stats: Mapping[str, float]
    rows: tuple[int, ...]
    request_ids: tuple[str, ...]
    count: int = 1


class Telemetry:
    """What `record` has received, oldest first. Inside its block, each read flushes first."""

    def __init__(self) -> None:
        self._traces, self._logs = MemoryTransport(), MemoryTransport()
        self._live = True

    @property
    def spans(self) -> list[Span]:
        """The spans that have ended, apart from those that only carry tensors or inventories."""
        return [span for span in self._all_spans() if span.name not in _CARRIERS]

    def span(self, name: str) -> Span:
        """Return the one span of this name. Raises LookupError unless there is exactly one."""
        spans = self.spans
        found = [span for span in spans if span.name == name]
        if len(found) != 1:
            seen = sorted({span.name for span in spans})
            raise LookupError(f"{len(found)} spans are named {name!r}; the names are {seen}")
        return found[0]

    @property
    def logs(self) -> list[Log]:
        requests = map(ExportLogsServiceRequest.FromString, self._received(self._logs))
        scopes = (s for r in requests for group in r.resource_logs for s in group.scope_logs)
        found = (_log(log) for scope in scopes for log in scope.log_records)
        return sorted(found, key=lambda log: log.time_ns)

    @property
    def errors(self) -> list[Error]:
        """The failures that a collector would count, from logs and from spans."""
        found = [
            _error(log, log.attributes, log.message, log.time_ns)
            for log in self.logs
            if log.severity in ("error", "fatal") and names.ERROR_ECHO not in log.attributes
        ]
        found += (
            _error(span, {**span.attributes, **event.attributes}, "", event.time_ns)
            for span in self._all_spans()
            for event in span.events
            if event.name == names.EXCEPTION_EVENT and names.ERROR_ECHO not in event.attributes
        )
        return _merge_requests(sorted(found, key=lambda error: error.time_ns))

    @property
    def tensors(self) -> list[Tensor]:
        """The statistics of each observed tensor, and of each watched one for each window."""
        return [_tensor(span, event) for span in self._tensor_spans() for event in span.events]

    @property
    def anomalies(self) -> list[Anomaly]:
        spans = self._tensor_spans()
        return [_anomaly(span) for span in spans if names.ANOMALY_KIND in span.attributes]

    def _tensor_spans(self) -> list[Span]:
        return [span for span in self._all_spans() if span.name == names.TENSOR_STATS_SPAN]

    def _all_spans(self) -> list[Span]:
        requests = map(ExportTraceServiceRequest.FromString, self._received(self._traces))
        scopes = (s for r in requests for group in r.resource_spans for s in group.scope_spans)
        found = (_span(span) for scope in scopes for span in scope.spans)
        return sorted(found, key=lambda span: span.start_ns)

    def _received(self, transport: MemoryTransport) -> list[bytes]:
        if self._live:
            _api.flush(_TIMEOUT)
        return list(transport.payloads)


@contextmanager
def record(**options: Any) -> Iterator[Telemetry]:
    """Run an agent that sends to memory, for the whole process, and then restore the earlier one.

    `options` are those of `init`. No socket is opened, even if the code under test calls `init`.
    """
    telemetry = Telemetry()
    with _agent_set_aside():
        earlier = _api.use_transports({"traces": telemetry._traces, "logs": telemetry._logs})
        try:
            _api.init(**options)
            yield telemetry
        finally:
            _api.flush(_TIMEOUT)
            telemetry._live = False
            _api.shutdown()
            _api.use_transports(earlier)


@contextmanager
def _agent_set_aside() -> Iterator[None]:
    """Let no agent be the running one. The earlier one keeps its threads, and what it holds."""
    agent, profiling = agents.running, agents.profiling is not None
    levels = log_config.configured_levels()
    if agent:
        agent.drain(time.monotonic() + _DRAINING_TIME)
    agents.use(None)
    try:
        yield
    finally:
        # `init(log_level=...)` forgets the levels that `configure` had set for the same patterns.
        for pattern in levels.keys() - log_config.configured_levels().keys():
            named = None if pattern == log_config.DEFAULT else pattern
            log_config.configure(named, level=levels[pattern].name)
        if agent and agent.pid == os.getpid():
            log_config.set_initial(agent.config.log_rules)
            _api.activate(agent)
            agents.set_profiling(profiling)


def _merge_requests(errors: list[Error]) -> list[Error]:
    """A record with a count of 0 only names more requests of a failure that came before it."""
    merged: list[Error] = []
    latest: dict[object, int] = {}
    for error in errors:
        cause = (error.type, error.message, error.stacktrace, error.code)
        if error.count or cause not in latest:
            latest[cause] = len(merged)
            merged.append(error)
        else:
            first = merged[latest[cause]]
            request_ids = tuple(dict.fromkeys(first.request_ids + error.request_ids))
            attributes = {**first.attributes, names.REQUEST_ID: request_ids}
            merged[latest[cause]] = dataclasses.replace(first, attributes=attributes)
    return merged


def _span(span: Any) -> Span:
    attributes = _attributes(span)
    return Span(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        attributes=attributes,
        name=span.name,
        category=attributes.get(names.CATEGORY),
        parent_id=span.parent_span_id.hex() or None,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        events=tuple(SpanEvent(e.name, e.time_unix_nano, _attributes(e)) for e in span.events),
        error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
    )


def _log(log: Any) -> Log:
    attributes = _attributes(log)
    return Log(
        trace_id=log.trace_id.hex() or None,
        span_id=log.span_id.hex() or None,
        attributes=attributes,
        message=log.body.string_value,
        severity=Severity(log.severity_number).name.lower(),
        category=attributes.get(names.CATEGORY),
        time_ns=log.time_unix_nano,
    )


def _error(within: _Record, attributes: Mapping[str, Any], message: str, time_ns: int) -> Error:
    return Error(
        trace_id=within.trace_id,
        span_id=within.span_id,
        attributes=attributes,
        type=attributes.get(names.EXCEPTION_TYPE),
        message=attributes.get(names.EXCEPTION_MESSAGE, message),
        stacktrace=attributes.get(names.EXCEPTION_STACKTRACE),
        code=attributes.get(names.STATUS_CODE),
        time_ns=time_ns,
        count=attributes.get(names.ERROR_COUNT, 1),
    )


def _tensor(span: Span, event: SpanEvent) -> Tensor:
    found: dict[str, Any] = {**span.attributes, **event.attributes}
    return Tensor(
        trace_id=span.trace_id,
        span_id=span.span_id,
        attributes=found,
        name=found[names.TENSOR_NAME],
        dtype=found[names.TENSOR_DTYPE],
        shape=found[names.TENSOR_SHAPE],
        device=found[names.TENSOR_DEVICE],
        stats={name: found[key] for name, key in names.TENSOR_STATISTICS.items() if key in found},
    )


def _anomaly(span: Span) -> Anomaly:
    found = span.attributes
    return Anomaly(
        trace_id=span.trace_id,
        span_id=span.span_id,
        attributes=found,
        kind=found[names.ANOMALY_KIND],
        title=span.error or "",
        tensor=found[names.ANOMALY_TENSOR],
        block=found[names.ANOMALY_BLOCK],
        stats=_tensor(span, span.events[-1]).stats,
        rows=found[names.ANOMALY_ROWS],
        request_ids=found[names.ANOMALY_REQUEST_IDS],
        count=found.get(names.ERROR_COUNT, 1),
    )


def _attributes(message: Any) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in message.attributes}


def _value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return tuple(map(_value, value.array_value.values))
    return getattr(value, kind)
