"""Invalid trace and span ids, for one of which a destination may refuse a whole batch."""

from collections.abc import Iterator
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tensortap_collector.batch import Request, Signal
from tensortap_collector.otlp_services import SERVICES, Response

_NO_TRACE = bytes(16)
_NO_SPAN = bytes(8)
_VALID = "a trace id is 16 bytes and a span id 8, not all zero, and hexadecimal in JSON"


def remove_invalid_ids(signal: Signal, request: Request) -> Response:
    """Change the request in place. The response has a `partial_success` if anything changed."""
    rejected = 0
    if isinstance(request, ExportTraceServiceRequest):
        rejected, linked = _remove_spans(request)
        links = (link for scope in linked for span in scope.spans for link in span.links)
        cleared, owners = _clear(links), "links"
    elif isinstance(request, ExportLogsServiceRequest):
        scopes = (scope for resource in request.resource_logs for scope in resource.scope_logs)
        cleared, owners = _clear(r for scope in scopes for r in scope.log_records), "log records"
    else:
        cleared, owners = _clear(_exemplars(request)), "exemplars"
    response = SERVICES[signal].response_type()
    if rejected or cleared:
        setattr(response.partial_success, SERVICES[signal].rejected_field, rejected)
        action = "rejected spans" if rejected else f"cleared {owners}' ids"
        response.partial_success.error_message = f"{action} because {_VALID}"
    return response


def _remove_spans(request: ExportTraceServiceRequest) -> tuple[int, list[Any]]:
    """Return how many were removed, and the scopes whose spans have links."""
    removed = 0
    linked: list[Any] = []
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            invalid, has_links = bytearray(len(scope.spans)), False
            for index, span in enumerate(scope.spans):
                if (
                    len(trace_id := span.trace_id) != 16
                    or len(span_id := span.span_id) != 8
                    or trace_id == _NO_TRACE
                    or span_id == _NO_SPAN
                    or len(span.parent_span_id) not in (0, 8)
                ):
                    invalid[index] = 1
                elif span.links:
                    has_links = True
            if count := invalid.count(1):
                # Rebuilt, since deleting one by one takes quadratic time.
                valid = [span for index, span in enumerate(scope.spans) if not invalid[index]]
                del scope.spans[:]
                scope.spans.extend(valid)
                removed += count
            if has_links:
                linked.append(scope)
    return removed, linked


def _clear(owners: Iterator[Any]) -> int:
    """OTLP keeps what only refers to a span, as referring to none. Return how many changed."""
    cleared = 0
    for owner in owners:
        if len(owner.trace_id) not in (0, 16) or len(owner.span_id) not in (0, 8):
            owner.trace_id = owner.span_id = b""
            cleared += 1
    return cleared


def _exemplars(request: ExportMetricsServiceRequest) -> Iterator[Any]:
    for resource in request.resource_metrics:
        for scope in resource.scope_metrics:
            for metric in scope.metrics:
                if (kind := metric.WhichOneof("data")) and kind != "summary":
                    for point in getattr(metric, kind).data_points:
                        yield from point.exemplars
