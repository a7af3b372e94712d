"""Sends one request to a destination, over OTLP/gRPC or OTLP/HTTP."""

import asyncio
import gzip
import time
from email.utils import parsedate_to_datetime
from pathlib import Path

import grpc
import httpx
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from tensortap_collector.export.outcome import Accepted, Objection, Outcome, Refused, TryLater
from tensortap_collector.otlp.batch import SERVICES, Signal
from tensortap_collector.settings import Destination
from tensortap_proto import __version__

_GRPC_RETRYABLE = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.OUT_OF_RANGE,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DATA_LOSS,
}
_GRPC_OBJECTIONS = {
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
    delay = _grpc_retry_delay(error)
    if code in _GRPC_RETRYABLE or (
        code is grpc.StatusCode.RESOURCE_EXHAUSTED and delay is not None
    ):
        return TryLater(reason, delay or 0)
    return Refused(reason, _GRPC_OBJECTIONS.get(code, Objection.CONTENT))


def _grpc_retry_delay(error: grpc.aio.AioRpcError) -> float | None:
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


_PROTOBUF = "application/x-protobuf"
_MAX_RESPONSE_BYTES = 4 << 20
_RETRYABLE = {429, 502, 503, 504}
_OBJECTIONS = {
    401: Objection.CREDENTIALS,
    403: Objection.CREDENTIALS,
    413: Objection.SIZE,
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405, 501), Objection.SIGNAL),
}


class HttpTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        headers = {"user-agent": f"tensortap/{__version__}"}
        headers |= {name: value.get_secret_value() for name, value in destination.headers.items()}
        headers |= {"content-type": _PROTOBUF, "accept-encoding": "identity"}
        if destination.compression == "gzip":
            headers["content-encoding"] = "gzip"
        # httpx times each read and write; `send` puts one deadline on the whole exchange.
        self._client = httpx.AsyncClient(
            headers=headers, verify=destination.uses_tls and destination.tls_context(), timeout=None
        )

    async def send(self, signal: Signal, payload: bytes) -> Outcome:
        if self._destination.compression == "gzip":
            payload = await asyncio.to_thread(gzip.compress, payload, 1)
        url = f"{self._destination.endpoint}/v1/{signal.value}"
        try:
            async with (
                asyncio.timeout(self._destination.timeout_seconds),
                self._client.stream("POST", url, content=payload) as response,
            ):
                body = await _read_body(response)
        except TimeoutError:
            return TryLater(f"no answer in {self._destination.timeout_seconds:g} s")
        except (httpx.RemoteProtocolError, httpx.ReadError) as error:
            # OpenTelemetry's SDKs write a gRPC endpoint as http://HOST:4317 too.
            return TryLater(f"no HTTP answer ({error!r}); for a gRPC port, write grpc://HOST:PORT")
        except (httpx.HTTPError, OSError) as error:
            return TryLater(f"{type(error).__name__}: {error}")
        if response.is_success:
            return Accepted(body)
        reason = f"HTTP {response.status_code}: {_message(body)}"
        if response.status_code in _RETRYABLE:
            return TryLater(reason, _retry_delay(response.headers.get("retry-after", "")))
        return Refused(reason, _OBJECTIONS.get(response.status_code, Objection.CONTENT))

    async def close(self) -> None:
        await self._client.aclose()


async def _read_body(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > _MAX_RESPONSE_BYTES:
            break
    return bytes(body)


def _message(body: bytes) -> str:
    try:
        return str(status_pb2.Status.FromString(body).message)
    except DecodeError:  # a proxy's page, say
        return body.decode(errors="replace")


def _retry_delay(retry_after: str) -> float:
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
