"""One OTLP export request, and the names that differ between OTLP's three services."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import (
    ExportLogsServiceRequest,
    ExportLogsServiceResponse,
)
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from tensortap_collector.otlp.columns import ResourceColumns, columns_of

Request = ExportTraceServiceRequest | ExportLogsServiceRequest | ExportMetricsServiceRequest


class Signal(enum.StrEnum):
    TRACES = "traces"
    LOGS = "logs"
    METRICS = "metrics"

    @property
    def request_type(self) -> type[Request]:
        return _REQUEST_TYPES[self]


_REQUEST_TYPES: dict[Signal, type[Request]] = {
    Signal.TRACES: ExportTraceServiceRequest,
    Signal.LOGS: ExportLogsServiceRequest,
    Signal.METRICS: ExportMetricsServiceRequest,
}


class Batch:
    """An export request. `data` is decompressed protobuf, and equal bytes are the same batch."""

    def __init__(self, signal: Signal, data: bytes, request: Request | None = None) -> None:
        self.signal, self.data = signal, data
        if request is not None:
            self.request = request

    @classmethod
    def decode(cls, signal: Signal, data: bytes) -> Self:
        """Raises protobuf's DecodeError when `data` is not a request of this signal."""
        batch = cls(signal, data)
        _ = batch.columns if signal is Signal.TRACES else batch.request
        return batch

    @cached_property
    def request(self) -> Request:
        return self.signal.request_type.FromString(self.data)

    @cached_property
    def columns(self) -> Iterable[ResourceColumns]:
        """Of traces, most of which never need to be decoded any further."""
        return columns_of(self.data)


Response = ExportTraceServiceResponse | ExportLogsServiceResponse | ExportMetricsServiceResponse


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    response_type: type[Response]
    rejected_field: str  # of the response's `partial_success`
    nesting: tuple[str, str, str]  # the repeated fields from a request down to its items


SERVICES = {
    Signal.TRACES: Service(
        "opentelemetry.proto.collector.trace.v1.TraceService",
        ExportTraceServiceResponse,
        "rejected_spans",
        ("resource_spans", "scope_spans", "spans"),
    ),
    Signal.LOGS: Service(
        "opentelemetry.proto.collector.logs.v1.LogsService",
        ExportLogsServiceResponse,
        "rejected_log_records",
        ("resource_logs", "scope_logs", "log_records"),
    ),
    Signal.METRICS: Service(
        "opentelemetry.proto.collector.metrics.v1.MetricsService",
        ExportMetricsServiceResponse,
        "rejected_data_points",
        ("resource_metrics", "scope_metrics", "metrics"),
    ),
}


def records_by_scope(signal: Signal, request: Request) -> list[Any]:
    resources, scopes, records = SERVICES[signal].nesting
    found = (scope for each in getattr(request, resources) for scope in getattr(each, scopes))
    return [getattr(scope, records) for scope in found]


def items_in(signal: Signal, request: Request) -> int:
    """Spans, log records or data points."""
    groups = records_by_scope(signal, request)
    if signal is not Signal.METRICS:
        return sum(map(len, groups))
    kinds = ((metric, metric.WhichOneof("data")) for group in groups for metric in group)
    return sum(len(getattr(metric, kind).data_points) for metric, kind in kinds if kind)
