"""Sends one request to a destination, over OTLP/gRPC or OTLP/HTTP."""

import asyncio
import gzip
from pathlib import Path
from typing import Protocol

import grpc
import httpx

from tensortap_collector.otlp.batch import Signal, items_in
from tensortap_collector.settings import Destination
from tensortap_proto import __version__, otlp
from tensortap_proto.otlp import Cause, Delivery, Outcome, TryAgain
from tensortap_proto.wire import Batch, halves

_PATIENCE = 3  # Export is at least once, so an early split costs nothing.
THROTTLES = 24  # of one request in a row, which takes over a minute


class Transport(Protocol):
    """The way to one destination, for any number of tasks."""

    async def send(self, signal: Signal, payload: bytes) -> Outcome:
        """Send one serialised OTLP request, once."""

    async def close(self) -> None: ...


def transport_to(destination: Destination) -> Transport:
    """Call this in the event loop that will use it."""
    return GrpcTransport(destination) if destination.uses_grpc else HttpTransport(destination)


def halve(signal: Signal, batch: Batch) -> tuple[Batch, Batch] | None:
    """Like `halves`, but metrics count by their data points."""
    both = halves(batch.payload)
    if both is None or signal is not Signal.METRICS:
        return both
    points = items_in(signal, signal.request_type.FromString(both[0].payload))
    return Batch(both[0].payload, points), Batch(both[1].payload, batch.records - points)


def delivery_of(signal: Signal, batch: Batch) -> Delivery:
    return Delivery(
        batch, patience=_PATIENCE, throttles=THROTTLES, split=lambda whole: halve(signal, whole)
    )


class GrpcTransport:
    """OTLP/gRPC, spread over all of a name's addresses."""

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
            signal: self._channel.unary_unary(otlp.GRPC_METHODS[signal]) for signal in Signal
        }
        self._metadata = tuple((k, v.get_secret_value()) for k, v in destination.headers.items())
        self._timeout = destination.timeout_seconds

    async def send(self, signal: Signal, payload: bytes) -> Outcome:
        try:
            call = self._methods[signal](payload, metadata=self._metadata, timeout=self._timeout)
            return otlp.accepted(await call or b"")
        except grpc.aio.AioRpcError as error:
            trailers = error.trailing_metadata() or grpc.aio.Metadata()
            details = trailers.get("grpc-status-details-bin")
            code, message = error.code().value[0], error.details() or ""
            outcome = otlp.grpc_failure(code, message, details if type(details) is bytes else b"")
        is_connected = self._channel.get_state() is grpc.ChannelConnectivity.READY
        if isinstance(outcome, TryAgain) and outcome.may_be_the_payload and not is_connected:
            return TryAgain(outcome.reason)
        return outcome

    async def close(self) -> None:
        await self._channel.close(None)


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None


class HttpTransport:
    """OTLP/HTTP with protobuf bodies."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        headers = {"user-agent": f"tensortap/{__version__}"}
        headers |= {name: value.get_secret_value() for name, value in destination.headers.items()}
        headers |= {"content-type": "application/x-protobuf", "accept-encoding": "identity"}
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
            return TryAgain(
                f"no answer in {self._destination.timeout_seconds:g} s", Cause.UNANSWERED
            )
        except (httpx.RemoteProtocolError, httpx.ReadError) as error:
            # OpenTelemetry's SDKs write a gRPC endpoint as http://HOST:4317 too.
            reason = f"no HTTP answer ({error!r}); for a gRPC port, write grpc://HOST:PORT"
            return TryAgain(reason, Cause.UNANSWERED)
        except (httpx.HTTPError, OSError) as error:
            return TryAgain(f"{type(error).__name__}: {error}")
        return otlp.http_outcome(
            response.status_code, body, response.headers.get("retry-after", "")
        )

    async def close(self) -> None:
        await self._client.aclose()


async def _read_body(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > otlp.MAX_RESPONSE_BYTES:
            break
    return bytes(body)
