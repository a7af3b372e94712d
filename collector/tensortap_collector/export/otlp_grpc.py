"""Sending over OTLP/gRPC."""

from pathlib import Path

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from tensortap_collector.batch import Signal
from tensortap_collector.export.outcome import Accepted, Objection, Outcome, Refused, TryLater
from tensortap_collector.otlp_services import SERVICES
from tensortap_collector.settings import Destination

_RETRYABLE = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DATA_LOSS,
}
_OBJECTIONS = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: Objection.SIZE,
    grpc.StatusCode.UNIMPLEMENTED: Objection.SIGNAL,
    grpc.StatusCode.UNAUTHENTICATED: Objection.CREDENTIALS,
    grpc.StatusCode.PERMISSION_DENIED: Objection.CREDENTIALS,
}


class GrpcTransport:
    def __init__(self, destination: Destination) -> None:
        target = "dns:///" + destination.endpoint.partition("://")[2]
        options = [
            # gRPC's own backoff grows to two minutes, and would hide that a destination is back.
            ("grpc.max_reconnect_backoff_ms", 5000),
            ("grpc.lb_policy_name", "round_robin"),
        ]
        compression = grpc.Compression.Gzip if destination.compression == "gzip" else None
        if destination.uses_tls:
            credentials = grpc.ssl_channel_credentials(
                root_certificates=_read(destination.ca_file),
                private_key=_read(destination.key_file),
                certificate_chain=_read(destination.cert_file),
            )
            self._channel = grpc.aio.secure_channel(target, credentials, options, compression)
        else:
            self._channel = grpc.aio.insecure_channel(target, options, compression)
        self._methods: dict[Signal, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {
            signal: self._channel.unary_unary(f"/{service.name}/Export")
            for signal, service in SERVICES.items()
        }
        self._metadata = tuple((k, v.get_secret_value()) for k, v in destination.headers.items())
        self._timeout = destination.timeout_seconds

    async def send(self, signal: Signal, payload: bytes) -> Outcome:
        try:
            call = self._methods[signal](payload, metadata=self._metadata, timeout=self._timeout)
            return Accepted(await call or b"")
        except grpc.aio.AioRpcError as error:
            return _interpret(error)

    async def close(self) -> None:
        await self._channel.close(None)


def _interpret(error: grpc.aio.AioRpcError) -> Outcome:
    code = error.code()
    reason = f"{code.name}: {error.details()}"
    delay = _retry_delay(error)
    if code in _RETRYABLE or (code is grpc.StatusCode.RESOURCE_EXHAUSTED and delay is not None):
        return TryLater(reason, delay or 0)
    return Refused(reason, _OBJECTIONS.get(code, Objection.CONTENT))


def _retry_delay(error: grpc.aio.AioRpcError) -> float | None:
    details = (error.trailing_metadata() or grpc.aio.Metadata()).get("grpc-status-details-bin")
    retry = error_details_pb2.RetryInfo()
    try:
        if any(
            detail.Unpack(retry) for detail in status_pb2.Status.FromString(details or b"").details
        ):
            return float(retry.retry_delay.ToNanoseconds() / 1e9)
    except DecodeError:
        pass
    return None


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None
