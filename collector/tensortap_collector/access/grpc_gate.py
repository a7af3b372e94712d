"""The gate before gRPC's services."""

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Self
from urllib.parse import unquote

import grpc

from tensortap_collector.access.gate import Denial, Gate, Permission

_HEALTH = "/grpc.health.v1.Health/"


class GrpcGate(grpc.aio.ServerInterceptor):
    """Every call but a health check sends data. A denied call's body is never read."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    @classmethod
    def if_needed(cls, gate: Gate) -> list[Self]:
        """An interceptor costs each call something, even if it lets all pass."""
        return [cls(gate)] if gate.guards(Permission.INGEST) else []

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if not handler_call_details.method.startswith(_HEALTH):
            metadata = dict(handler_call_details.invocation_metadata)
            try:
                self._gate.check(Permission.INGEST, str(metadata.get("authorization", "")))
            except Denial as denial:
                return self._denying(denial)
        return await continuation(handler_call_details)

    def _denying(self, denial: Denial) -> "grpc.RpcMethodHandler[bytes, bytes]":
        async def deny(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> NoReturn:
            self._gate.record(denial, transport="grpc", peer=unquote(context.peer()))
            await context.abort(denial.grpc_code, str(denial))

        return grpc.stream_unary_rpc_method_handler(deny)
