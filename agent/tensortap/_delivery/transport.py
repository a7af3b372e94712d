"""What a transport does: one attempt to export one payload."""

from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tensortap._delivery.destination import Destination

LONGEST_REQUESTED_DELAY = 60.0  # seconds, whatever a receiver asks for


@dataclass(frozen=True, slots=True)
class Accepted:
    """The receiver has the batch, apart from `rejected` records, which must not be resent."""

    rejected: int = 0
    reason: str = ""
    body: bytes = field(default=b"", compare=False, repr=False)  # the answer as it came


@dataclass(frozen=True, slots=True)
class TryAgain:
    reason: str
    after: float = 0.0  # seconds, if the receiver asked for a delay


@dataclass(frozen=True, slots=True)
class Refused:
    reason: str
    unknown_method: bool = False  # the receiver has no such service or path
    unauthorized: bool = False  # the credentials are at fault, and not the payload
    too_large: bool = False


Outcome: TypeAlias = Accepted | TryAgain | Refused


class Transport(Protocol):
    def send(self, payload: bytes) -> Outcome:
        """Connect if need be, and export. One thread at a time calls this."""

    def disconnect(self) -> None:
        """End the connection and any `send` in progress, from any thread."""


def transport_to(destination: Destination) -> Transport:
    if destination.protocol == "grpc":
        from tensortap._delivery.grpc import GrpcTransport

        return GrpcTransport(destination)
    from tensortap._delivery.http import HttpTransport

    return HttpTransport(destination)


def read_response(body: bytes) -> Accepted:
    """Read the answer to a successful export. Every signal's has the same fields."""
    try:
        partial = ExportTraceServiceResponse.FromString(body).partial_success
    except DecodeError:  # Some receivers answer with plain text; their status is what counts.
        return Accepted(body=body)
    return Accepted(max(partial.rejected_spans, 0), partial.error_message, body)


class MemoryTransport:
    def __init__(self) -> None:
        self.payloads: list[bytes] = []

    def send(self, payload: bytes) -> Outcome:
        self.payloads.append(payload)
        return Accepted()

    def disconnect(self) -> None:
        pass
