"""The reasons to turn a request away, and how OTLP says each over gRPC and HTTP."""

from typing import ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2


class Refusal(Exception):
    """Nothing of the request was kept. The message goes to the sender."""

    reason: ClassVar[str]  # its label in /metrics
    grpc_code: ClassVar[grpc.StatusCode]
    http_status: ClassVar[int]
    retry_seconds: ClassVar[int | None] = None

    def to_status(self) -> status_pb2.Status:
        # The message may quote the request, and gRPC clients refuse trailers over 8 KiB.
        message = str(self)[:500].encode("ascii", "backslashreplace")[:1000].decode()
        status = status_pb2.Status(code=self.grpc_code.value[0], message=message)
        if self.retry_seconds is not None:
            retry = error_details_pb2.RetryInfo()
            retry.retry_delay.FromSeconds(self.retry_seconds)
            status.details.add().Pack(retry)
        return status


class Malformed(Refusal):
    reason = "malformed"
    grpc_code = grpc.StatusCode.INVALID_ARGUMENT
    http_status = 400


class Unsupported(Refusal):
    """A content type or encoding that OTLP does not have."""

    reason = "unsupported"
    grpc_code = grpc.StatusCode.INVALID_ARGUMENT
    http_status = 415


class Unimplemented(Refusal):
    reason = "unimplemented"
    grpc_code = grpc.StatusCode.UNIMPLEMENTED
    http_status = 501


class TooLarge(Refusal):
    reason = "too_large"
    grpc_code = grpc.StatusCode.RESOURCE_EXHAUSTED
    http_status = 413


class Unavailable(Refusal):
    """The request cannot be kept just now, and the sender should try again."""

    reason = "unavailable"
    grpc_code = grpc.StatusCode.UNAVAILABLE
    http_status = 503
    retry_seconds = 1


class Overloaded(Unavailable):
    reason = "overloaded"


class RateLimited(Unavailable):
    """Not RESOURCE_EXHAUSTED, which some senders take as final."""

    reason = "rate_limited"
    http_status = 429


class Full(Unavailable):
    reason = "full"
    retry_seconds = 2
