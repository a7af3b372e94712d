"""The names that differ between OTLP's three services, which are otherwise alike."""

from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tensortap_collector.batch import Request, Signal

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
