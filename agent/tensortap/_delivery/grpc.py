"""OTLP/gRPC."""

import functools
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.duration_pb2 import Duration
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from tensortap._delivery.destination import Destination, is_loopback
from tensortap._delivery.transport import Outcome, Refused, TryAgain, read_response

_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "logs": "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    "heartbeat": "/tensortap.fleet.v1.Fleet/Beat",
}
_RETRYABLE = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DATA_LOSS,
}
_UNAUTHORIZED = {grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED}
_OPTIONS = (
    # In a forked child, the shared pool would hand out the parent's connections.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.client_idle_timeout_ms", 60_000),
)


class GrpcTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._channel: grpc.Channel | None = None

    def send(self, payload: bytes) -> Outcome:
        destination = self._destination
        try:
            channel = self._channel = self._channel or self._connect()
        except OSError as error:  # A certificate is being replaced.
            return TryAgain(f"{type(error).__name__}: {error}")
        headers = destination.current_headers()
        try:
            export: Any = channel.unary_unary(_METHODS[destination.signal])
            body = export(payload, timeout=destination.timeout, metadata=headers)
        except ValueError:
            if self._channel is channel:
                raise
            return TryAgain("disconnected")
        except grpc.RpcError as error:
            code, delay = error.code(), _retry_delay(error)
            reason = f"{code.name}: {error.details()}"
            if delay is not None and code in {*_RETRYABLE, grpc.StatusCode.RESOURCE_EXHAUSTED}:
                return TryAgain(reason, delay)
            if code not in _RETRYABLE:
                return Refused(
                    reason,
                    unknown_method=code == grpc.StatusCode.UNIMPLEMENTED,
                    unauthorized=code in _UNAUTHORIZED,
                    too_large=code == grpc.StatusCode.RESOURCE_EXHAUSTED,
                )
            # A failed channel has a backoff of its own, of up to two minutes, and a connection
            # that timed out may be dead. The next attempt starts afresh.
            self.disconnect()
            return TryAgain(reason)
        return read_response(body)

    def disconnect(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _connect(self) -> grpc.Channel:
        # Without gRPC's fork handlers, a child can use it only if it had shut down in the parent.
        if os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() not in {"0", "false", "no"}:
            _keep_grpc_running(os.getpid())
        destination = self._destination
        target = f"dns:///{destination.address}"
        options = (*_OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback(destination.host))))
        if destination.socket is not None:
            target = f"unix:{quote(destination.socket)}"
        compression = grpc.Compression.Gzip if destination.gzip else None
        if (tls := destination.tls) is None:
            return grpc.insecure_channel(target, options, compression)
        files = (tls.certificate, tls.client_key, tls.client_certificate)
        credentials = grpc.ssl_channel_credentials(
            *(path.read_bytes() if path else None for path in files)
        )
        return grpc.secure_channel(target, credentials, options, compression)


@functools.cache
def _keep_grpc_running(pid: int) -> grpc.Channel:
    """A channel that never connects and is never closed. gRPC may close a child's inherited one.

    When its last channel goes, gRPC shuts down in the background. A fork that meets that leaves
    a timer thread behind, for which the next fork waits for ever.
    """
    return grpc.insecure_channel(f"unix:{os.devnull}")


def _retry_delay(error: grpc.RpcError) -> float | None:
    """Return the delay in a status's RetryInfo, if it has one."""
    trailers: Any = error.trailing_metadata() or ()
    try:
        for detail in _field(dict(trailers).get("grpc-status-details-bin", b""), 3):
            packed = AnyMessage.FromString(detail)
            if packed.type_url.endswith("/google.rpc.RetryInfo"):
                delay = Duration.FromString(b"".join(_field(packed.value, 1)))
                return delay.seconds + delay.nanos / 1e9
    except DecodeError:
        pass
    return None


def _field(message: bytes, number: int) -> Iterator[bytes]:
    # google.rpc's classes are in a package that the agent does not require.
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    for field in fields:
        if field.field_number == number and isinstance(field.data, bytes):
            yield field.data
