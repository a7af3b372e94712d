"""One OTLP export request: the unit that the collector receives, stores and exports."""

import enum
from collections.abc import Iterable
from functools import cached_property
from typing import Self

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tensortap_collector.outline import Group, outline_of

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
    """`data` is decompressed OTLP protobuf, and equal bytes are the same batch."""

    def __init__(self, signal: Signal, data: bytes, request: Request | None = None) -> None:
        self.signal, self.data = signal, data
        if request is not None:
            self.request = request

    @classmethod
    def decode(cls, signal: Signal, data: bytes) -> Self:
        """Raises protobuf's DecodeError when `data` is not a request of this signal."""
        batch = cls(signal, data)
        _ = batch.outline if signal is Signal.TRACES else batch.request
        return batch

    @cached_property
    def request(self) -> Request:
        return self.signal.request_type.FromString(self.data)

    @cached_property
    def outline(self) -> Iterable[Group]:
        """Of traces, most of which never need to be decoded any further."""
        return outline_of(self.data)
