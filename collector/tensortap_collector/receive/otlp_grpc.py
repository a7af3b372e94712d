"""OTLP/gRPC."""

from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import grpc

from tensortap_collector.batch import Signal
from tensortap_collector.otlp_services import SERVICES
from tensortap_collector.receive.receiver import Receiver
from tensortap_collector.receive.refusal import Refusal, TooLarge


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
            # A load balancer spreads connections, so unless they end a new collector gets none.
            ("grpc.max_connection_age_ms", 300_000),
            ("grpc.max_connection_age_grace_ms", 60_000),
        ],
    )
    for signal, service in SERVICES.items():
        # The same as a unary method on the wire, but the body stays unread until it is admitted.
        handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_unary_rpc_method_handler(
            partial(_export, receiver, signal)
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.name, {"Export": handler})]
        )
    return server


async def _export(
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
