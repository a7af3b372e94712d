"""OTLP/HTTP, as protobuf or JSON."""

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
from tensortap_collector.receive.receiver import Receiver
from tensortap_collector.receive.refusal import Malformed, Refusal, TooLarge, Unsupported

_PROTOBUF = "application/x-protobuf"
_JSON = "application/json"


def otlp_routes(receiver: Receiver) -> list[Route]:
    return [
        Route(f"/v1/{signal.value}", partial(_export, receiver, signal), methods=["POST"])
        for signal in Signal
    ]


async def _export(receiver: Receiver, signal: Signal, request: Request) -> Response:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    read = partial(_read_as_protobuf, request, signal, media_type, receiver.max_request_bytes)
    try:
        return _respond(await receiver.receive(signal, "http", read), media_type, 200)
    except Refusal as refusal:
        response = _respond(refusal.to_status(), media_type, refusal.http_status)
        if refusal.retry_seconds is not None:
            response.headers["retry-after"] = str(refusal.retry_seconds)
        return response


async def _read_as_protobuf(request: Request, signal: Signal, media_type: str, limit: int) -> bytes:
    if media_type not in (_PROTOBUF, _JSON):
        raise Unsupported(f"Content-Type must be {_PROTOBUF} or {_JSON}")
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding not in ("", "identity", "gzip"):
        raise Unsupported("Content-Encoding must be gzip or absent")
    body = await _read_body(request, limit)
    if encoding == "gzip":
        body = _gunzip(body, limit)
    if media_type == _PROTOBUF:
        return body
    try:
        return from_json(body, signal.request_type).SerializeToString()
    except ValueError as error:
        raise Malformed(f"not OTLP/JSON {signal.value}: {error}") from None


async def _read_body(request: Request, limit: int) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), limit)
    body = io.BytesIO()
    try:
        async for chunk in request.stream():
            body.write(chunk)
            _check_size(body.tell(), limit)
    except ClientDisconnect:
        raise Malformed("the body was cut short") from None
    return body.getvalue()


def _gunzip(compressed: bytes, limit: int) -> bytes:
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
    return Response(message.SerializeToString(), status, media_type=_PROTOBUF)
