"""OTLP/HTTP, as protobuf or JSON."""

import asyncio
import gzip
import io
import zlib
from functools import partial

from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tensortap_collector.batch import Signal
from tensortap_collector.otlp_json import from_json, to_json
from tensortap_collector.receive import shape
from tensortap_collector.receive.receiver import Receiver
from tensortap_collector.receive.refusal import Malformed, Refusal, TooLarge, Unsupported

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
        return await asyncio.get_running_loop().run_in_executor(shape.DECODER, convert, body)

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
    shape.check_json(body)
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
