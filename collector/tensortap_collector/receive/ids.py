"""Invalid trace and span ids, for one of which a destination may refuse a whole batch."""

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_NO_TRACE = bytes(16)
_NO_SPAN = bytes(8)


def remove_spans_with_invalid_ids(request: ExportTraceServiceRequest) -> int:
    """Return how many were removed."""
    removed = 0
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            invalid = [
                index
                for index, span in enumerate(scope.spans)
                if len(trace_id := span.trace_id) != 16
                or len(span_id := span.span_id) != 8
                or trace_id == _NO_TRACE
                or span_id == _NO_SPAN
                or len(span.parent_span_id) not in (0, 8)
            ]
            if invalid:
                # Rebuilt, since deleting one by one takes quadratic time.
                skip = set(invalid)
                valid = [span for index, span in enumerate(scope.spans) if index not in skip]
                del scope.spans[:]
                scope.spans.extend(valid)
                removed += len(invalid)
    return removed


def clear_invalid_log_ids(request: ExportLogsServiceRequest) -> int:
    """OTLP keeps such a record, as one outside any trace. Return how many were changed."""
    cleared = 0
    for resource in request.resource_logs:
        for scope in resource.scope_logs:
            for record in scope.log_records:
                if len(record.trace_id) not in (0, 16) or len(record.span_id) not in (0, 8):
                    record.trace_id = record.span_id = b""
                    cleared += 1
    return cleared
