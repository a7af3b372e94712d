"""The Fleet service, over gRPC and HTTP."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import grpc
from prometheus_client import CollectorRegistry, Counter
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector.receive import otlp, validate
from tensortap_collector.receive.admission import ByteSemaphore, Overloaded, Refusal, Unsupported
from tensortap_collector.receive.otlp import PROTOBUF
from tensortap_proto import fleet_pb2
from tensortap_proto.fleet_pb2 import Heartbeat, HeartbeatReply

_NAME = fleet_pb2.DESCRIPTOR.services_by_name["Fleet"].full_name
_MAX_CONCURRENT = 32
_MAX_IN_PROGRESS = 4096
_SECONDS = 10
_FROZEN_SECONDS = 2  # A sender whose body takes longer is at fault itself.
_DECODED_AT_ONCE = 4 << 20


class Listener(Protocol):
    """Where heartbeats go."""

    async def beat(self, heartbeat: Heartbeat) -> HeartbeatReply:
        """Return the reply, or raise `Refusal`."""

    def missed(self) -> None:
        """A heartbeat was turned away or answered too late, so a silence may not be a worker's."""


class FleetService:
    """Admits and reads heartbeats, and passes them to a `Listener`.

    They have slots of their own, so that a flood of batches makes no worker look dead.
    """

    def __init__(
        self, listener: Listener, registry: CollectorRegistry, *, max_request_bytes: int
    ) -> None:
        self._listener = listener
        self._max_request_bytes = max_request_bytes
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT)
        self._room = ByteSemaphore(_DECODED_AT_ONCE)
        self._in_progress = 0
        self._requests = Counter(
            "tensortap_receive_heartbeats",
            "Heartbeats, by whether they were accepted or why not.",
            ["transport", "outcome"],
            registry=registry,
        )

    def add_to(self, server: grpc.aio.Server) -> None:
        # The same as a unary method on the wire, but the body stays unread until it is admitted.
        handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_unary_rpc_method_handler(
            self._over_grpc
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(_NAME, {"Beat": handler})]
        )

    def routes(self) -> list[Route]:
        return [Route("/v1/heartbeat", self._over_http, methods=["POST"])]

    async def _over_grpc(
        self, _requests: object, context: grpc.aio.ServicerContext[bytes, bytes]
    ) -> bytes:
        try:
            return await self._receive("grpc", partial(otlp.read_message, context))
        except Refusal as refusal:
            await otlp.abort(refusal, context)

    async def _over_http(self, request: Request) -> Response:
        async def read() -> bytes:
            media_type, encoding = otlp.format_of(request)
            if media_type != PROTOBUF or encoding not in ("identity", "gzip"):
                raise Unsupported(f"a heartbeat is {PROTOBUF}, with or without gzip")
            limit = self._max_request_bytes
            body = await otlp.read_body(request, limit)
            return otlp.gunzip(body, limit) if encoding == "gzip" else body

        try:
            return Response(await self._receive("http", read), media_type=PROTOBUF)
        except Refusal as refusal:
            return otlp.refuse(refusal, PROTOBUF)

    async def _receive(self, transport: str, read: Callable[[], Awaitable[bytes]]) -> bytes:
        self._in_progress += 1
        try:
            await self._take_slot()
            try:
                reply = await self._answer(await self._read_in_time(read))
            finally:
                self._slots.release()
        except Refusal as refusal:
            self._requests.labels(transport, refusal.reason).inc()
            raise
        finally:
            self._in_progress -= 1
        self._requests.labels(transport, "accepted").inc()
        return reply.SerializeToString()

    async def _take_slot(self) -> None:
        admitted = False
        try:
            async with asyncio.timeout(_SECONDS if self._in_progress <= _MAX_IN_PROGRESS else 0):
                admitted = await self._slots.acquire()
        except TimeoutError:
            raise Overloaded("too many heartbeats are in progress") from None
        finally:
            if not admitted:  # also when the sender gave up first
                self._listener.missed()

    async def _read_in_time(self, read: Callable[[], Awaitable[bytes]]) -> bytes:
        began = time.monotonic()
        try:
            async with asyncio.timeout(_SECONDS):
                return await read()
        except TimeoutError:
            raise Overloaded(f"the body did not arrive in {_SECONDS} s") from None
        except asyncio.CancelledError:
            # It has spent its time in gRPC's own queue, where others expire without being seen.
            if time.monotonic() - began < _FROZEN_SECONDS:
                self._listener.missed()
            raise

    async def _answer(self, body: bytes) -> HeartbeatReply:
        try:
            async with self._room.holding(len(body)):
                heartbeat = await validate.decode(body, Heartbeat, "a heartbeat")
                return await self._listener.beat(heartbeat)
        except asyncio.CancelledError:  # The sender has given up.
            self._listener.missed()
            raise
