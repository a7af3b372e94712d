"""One OTLP export request: the unit that the collector receives, stores and exports."""

import enum
from dataclasses import dataclass
from typing import Self

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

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


@dataclass(frozen=True, slots=True)
class Batch:
    signal: Signal
    data: bytes  # decompressed OTLP protobuf; equal bytes are the same batch
    request: Request  # `data`, decoded

    @classmethod
    def decode(cls, signal: Signal, data: bytes) -> Self:
        """Raises protobuf's DecodeError when `data` is not a request of this signal."""
        return cls(signal, data, signal.request_type.FromString(data))
