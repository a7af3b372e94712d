"""OTLP over gRPC, and over HTTP as protobuf or JSON."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import grpc
from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tensortap_collector.otlp.batch import SERVICES, Signal
from tensortap_collector.otlp.json import from_json, to_json
from tensortap_collector.receive import validate
from tensortap_collector.receive.admission import (
    Malformed,
    Receiver,
    Refusal,
    TooLarge,
    Unsupported,
)

_MAX_PENDING = 8192  # calls that wait for the event loop, each with at most 64 KiB of its body


def grpc_server(
    receiver: Receiver,
    *,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    reuse_port: bool = False,
) -> grpc.aio.Server:
    """Return a server for the three OTLP services, with no port yet and not started."""
    server = grpc.aio.server(
        interceptors=interceptors,
        options=[
            # gRPC applies this limit after decompression too.
            ("grpc.max_receive_message_length", receiver.max_request_bytes),
            # Otherwise a second server binds the same port and silently takes half the traffic.
            ("grpc.so_reuseport", int(reuse_port)),
            # Otherwise flow-control windows grow until waiting requests are buffered whole.
            ("grpc.http2.bdp_probe", 0),
            # Otherwise senders that probe idle connections are cut off for "too many pings".
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),
            # Otherwise gRPC refuses calls beyond 1,000, unseen, and their workers seem to vanish.
            ("grpc.server.max_pending_requests", _MAX_PENDING),
            ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING),
            # A load balancer spreads connections, so unless they end a new collector gets none.
            ("grpc.max_connection_age_ms", 300_000),
            ("grpc.max_connection_age_grace_ms", 60_000),
        ],
    )
    for signal, service in SERVICES.items():
        # The same as a unary method on the wire, but the body stays unread until it is admitted.
        handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_unary_rpc_method_handler(
            partial(_export_grpc, receiver, signal)
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.name, {"Export": handler})]
        )
    return server


async def _export_grpc(
    receiver: Receiver,
    signal: Signal,
    _requests: object,
    context: grpc.aio.ServicerContext[bytes, bytes],
) -> bytes:
    try:
        response = await receiver.receive(signal, "grpc", partial(read_message, context))
    except Refusal as refusal:
        await abort(refusal, context)
    return response.SerializeToString()


async def read_message(context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
    payload = await context.read()
    if not isinstance(payload, bytes):
        # gRPC withholds a message over the limit and answers by itself. This gets it counted.
        raise TooLarge("the call held no message within the size limit")
    return payload


async def abort(refusal: Refusal, context: grpc.aio.ServicerContext[bytes, bytes]) -> NoReturn:
    status = refusal.to_status()
    details = (("grpc-status-details-bin", status.SerializeToString()),)
    await context.abort(refusal.grpc_code, status.message, details)


PROTOBUF = "application/x-protobuf"
_JSON = "application/json"


def otlp_routes(receiver: Receiver) -> list[Route]:
    return [
        Route(f"/v1/{signal.value}", partial(_export, receiver, signal), methods=["POST"])
        for signal in Signal
    ]


async def _export(receiver: Receiver, signal: Signal, request: Request) -> Response:
    media_type, encoding = format_of(request)
    limit = receiver.max_request_bytes

    async def read() -> bytes:
        if media_type not in (PROTOBUF, _JSON):
            raise Unsupported(f"Content-Type must be {PROTOBUF} or {_JSON}")
        if encoding not in ("identity", "gzip"):
            raise Unsupported("Content-Encoding must be gzip or absent")
        return await read_body(request, limit)

    def convert(body: bytes) -> bytes:
        if encoding == "gzip":
            body = gunzip(body, limit)
        return _json_to_protobuf(body, signal) if media_type == _JSON else body

    async def decode(body: bytes) -> bytes:
        if (media_type, encoding) == (PROTOBUF, "identity"):
            return body
        return await asyncio.get_running_loop().run_in_executor(validate.DECODER, convert, body)

    try:
        return _respond(await receiver.receive(signal, "http", read, decode), media_type, 200)
    except Refusal as refusal:
        return refuse(refusal, media_type)


def format_of(request: Request) -> tuple[str, str]:
    """The body's media type and encoding."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    return media_type, request.headers.get("content-encoding", "").lower() or "identity"


def refuse(refusal: Refusal, media_type: str) -> Response:
    response = _respond(refusal.to_status(), media_type, refusal.http_status)
    if refusal.retry_seconds is not None:
        response.headers["retry-after"] = str(refusal.retry_seconds)
    return response


async def read_body(request: Request, limit: int) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = io.BytesIO()
    try:
        async for chunk in request.stream():
            body.write(chunk)
            _check_size(body.tell(), limit)
    except ClientDisconnect:
        raise Malformed("the body was cut short") from None
    return body.getvalue()


def _json_to_protobuf(body: bytes, signal: Signal) -> bytes:
    validate.check_json(body)
    try:
        return from_json(body, signal.request_type, keep_bad_ids=True).SerializeToString()
    except ValueError as error:
        raise Malformed(f"not OTLP/JSON {signal}: {error}") from None


def gunzip(compressed: bytes, limit: int) -> bytes:
    try:
        with gzip.open(io.BytesIO(compressed)) as file:
            body = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Malformed(f"not valid gzip: {error}") from None
    _check_size(len(body), limit)
    return body


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"a request holds at most {limit} bytes, uncompressed; send smaller batches")


def _respond(message: Message, media_type: str, status: int) -> Response:
    if media_type == _JSON:
        return JSONResponse(to_json(message), status)
    return Response(message.SerializeToString(), status, media_type=PROTOBUF)
