"""Wires a relay together: it keeps batches on disk, and passes heartbeats on at once.

A worker's token and other headers are not passed upstream. Readiness ignores upstream and a full
spool, so that an outage of the collectors takes no GPU pod out of service.

A full spool drops nothing. Workers are told to retry, and keep their batches meanwhile.
"""

import asyncio
import contextlib
import dataclasses
import gc
import socket
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from prometheus_client import CollectorRegistry, ProcessCollector

from tensortap._delivery.destination import Destination
from tensortap._delivery.spool.directory import route_of
from tensortap._delivery.transport import NetworkTransport
from tensortap_collector.access import Certificates, Gate, GrpcGate
from tensortap_collector.analyze import values
from tensortap_collector.otlp.batch import Response, Signal, records_by_scope
from tensortap_collector.otlp.redaction import redacted
from tensortap_collector.receive import listen, validate
from tensortap_collector.receive.admission import (
    Malformed,
    Receiver,
    Refusal,
    Unavailable,
    Unimplemented,
)
from tensortap_collector.receive.fleet_service import FleetService
from tensortap_collector.receive.listen import Health, run_until_signalled
from tensortap_collector.receive.otlp import grpc_server, otlp_routes
from tensortap_collector.receive.validate import remove_invalid_ids
from tensortap_collector.relay.outbox import Outbox
from tensortap_collector.relay.settings import RelaySettings, socket_path
from tensortap_collector.settings import StartupError
from tensortap_proto.fleet_pb2 import Heartbeat, HeartbeatReply
from tensortap_proto.otlp import Accepted, Objection, Outcome, TryAgain
from tensortap_proto.wire import Batch

_CONNECTIONS = 8  # for heartbeats
_TIMEOUT = 4.0  # of a heartbeat; under the agent's, so that it hears why


class Intake:
    """Checks each request, and puts it into the outbox."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    async def keep(self, signal: Signal, payload: bytes) -> Response:
        request = await validate.decode(payload, signal.request_type, f"OTLP {signal}")
        groups = records_by_scope(signal, request)
        records, has_errors = sum(map(len, groups)), _has_errors(signal, groups)
        # Only for the answer. The bytes go on as a collector would have them, so that a repeat is
        # still known.
        response = remove_invalid_ids(signal, request)
        if records:
            payload = await asyncio.to_thread(redacted, payload, signal.request_type)
            await self._outbox.put(signal.value, Batch(payload, records), is_urgent=has_errors)
        return response

    async def keep_goodbye(self, heartbeat: bytes) -> None:
        await self._outbox.put("heartbeat", Batch(heartbeat, 0), is_urgent=True)

    async def check(self) -> None:
        await asyncio.to_thread(self._outbox.check)


def _has_errors(signal: Signal, groups: list[Any]) -> bool:
    records = (record for group in groups for record in group)
    if signal is Signal.LOGS:
        return any(values.severity_of(record) >= values.ERROR for record in records)
    if signal is Signal.TRACES:
        return any(span.status.code == Status.STATUS_CODE_ERROR for span in records)
    return False


class Heartbeats:
    """Passes heartbeats upstream at once: each says that its worker is alive now.

    Only a goodbye is kept for later, by `keep`, since its worker will not say it again.
    """

    def __init__(
        self, upstream: Destination, *, name: str, keep: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._name = name
        self._keep = keep
        upstream = dataclasses.replace(upstream, timeout=_TIMEOUT)
        self._transports = [NetworkTransport(upstream) for _ in range(_CONNECTIONS)]
        self._idle = list(self._transports)  # a stack, so that few of them ever connect
        self._threads = ThreadPoolExecutor(_CONNECTIONS, thread_name_prefix="relay-heartbeat")

    async def beat(self, heartbeat: Heartbeat) -> HeartbeatReply:
        heartbeat.relay = heartbeat.relay or self._name  # the nearest of a chain
        payload = heartbeat.SerializeToString()
        if heartbeat.goodbye:
            with contextlib.suppress(Refusal):
                await self._keep(payload)
                return HeartbeatReply()
        loop = asyncio.get_running_loop()
        return _reply(await loop.run_in_executor(self._threads, self._send, payload))

    def missed(self) -> None:
        """Its sender tries again, and the collector judges a relay's workers together."""

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for transport in self._transports:
            transport.close()

    def _send(self, payload: bytes) -> Outcome:
        transport = self._idle.pop()
        try:
            return transport.send(payload)
        finally:
            self._idle.append(transport)


def _reply(outcome: Outcome) -> HeartbeatReply:
    if isinstance(outcome, TryAgain):
        raise Unavailable(f"the relay's upstream is away: {outcome.reason}")
    if isinstance(outcome, Accepted):
        with contextlib.suppress(DecodeError):  # Some servers answer any path with a page.
            return HeartbeatReply.FromString(outcome.body)
    elif outcome.objection is not Objection.SIGNAL:
        raise Malformed(f"the relay's upstream answered {outcome.reason}")
    raise Unimplemented("the relay's upstream takes no heartbeats")


def run(settings: RelaySettings) -> None:
    """Serve until SIGINT or SIGTERM, printing one line once both ports answer.

    Raise `StartupError` if the relay cannot start. Call it from the main thread.
    """
    run_until_signalled(_serve(settings))


async def _serve(settings: RelaySettings) -> None:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    gate, tls = Gate(settings, registry), Certificates.of(settings)
    # The stack unwinds in the order that loses nothing: the ports close, then the spool drains.
    async with contextlib.AsyncExitStack() as stack:
        grpc_port = stack.enter_context(listen.reserve(settings.grpc, "grpc"))
        http_port = stack.enter_context(listen.reserve(settings.http, "http"))
        gate.check_exposure(grpc_port, http_port)
        for port in (grpc_port, http_port):
            is_same_path = socket_path(settings.upstream) == port.getsockname()
            if is_same_path or listen.leads_to(settings.upstream, port):
                raise StartupError(f"Cannot forward to {settings.upstream}: that is this relay.")
        grpc_address, http_url = listen.address_of(grpc_port), listen.url_of(http_port, tls=tls)
        name = settings.relay_name or _default_name(grpc_port)

        outbox = Outbox(settings, routes=[*_routes_to(grpc_port), *_routes_to(http_port)])
        stack.push_async_callback(asyncio.to_thread, outbox.close)
        registry.register(outbox)
        intake = Intake(outbox)
        receiver = Receiver(
            intake,
            registry,
            max_request_bytes=settings.max_request_bytes,
            max_concurrent=settings.max_concurrent_requests,
            max_per_second=settings.max_requests_per_second,
        )
        heartbeats = Heartbeats(
            settings.upstream_for("heartbeat"), name=name, keep=intake.keep_goodbye
        )
        stack.callback(heartbeats.close)
        fleet = FleetService(heartbeats, registry, max_request_bytes=settings.max_request_bytes)
        health = Health(intake, registry)
        await health.refresh()

        server = grpc_server(receiver, interceptors=GrpcGate.if_needed(gate))
        fleet.add_to(server)
        health.add_to(server)
        await stack.enter_async_context(listen.serving_grpc(server, grpc_port, tls=tls))
        routes = [*otlp_routes(receiver), *fleet.routes(), *health.routes()]
        await stack.enter_async_context(listen.serving_http(routes, http_port, gate=gate, tls=tls))
        stack.push_async_callback(health.announce_stop)

        chores = [asyncio.create_task(each) for each in (health.watch(), outbox.watch())]
        for chore in chores:
            stack.callback(chore.cancel)
        gc.freeze()  # spares every later collection a walk over the imported modules
        print(f"tensortap relay ready: gRPC on {grpc_address}, HTTP on {http_url}", flush=True)

        # Neither ends unless it has a bug, and a relay must not carry on without it.
        ended, _ = await asyncio.wait(chores, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()


def _default_name(port: socket.socket) -> str:
    """The same after a restart, so that its workers are known to be back."""
    place = port.getsockname()
    return f"{socket.gethostname()}:{place if port.family == socket.AF_UNIX else place[1]}"


def _routes_to(port: socket.socket) -> Iterator[str]:
    """What the spool directories of this host's workers are called if they send to `port`."""
    place = port.getsockname()
    if port.family == socket.AF_UNIX:
        yield _route("localhost", 0, place)
        return
    for host in ("localhost", "127.0.0.1", socket.gethostname().lower()):
        if listen.leads_to(f"//{host}:{place[1]}", port):
            yield _route(host, place[1], None)
    yield _route(place[0], place[1], None)


def _route(host: str, number: int, path: str | None) -> str:
    return route_of(
        Destination(signal, "grpc", host, number, f"/v1/{signal}", socket=path)
        for signal in ("traces", "logs")
    )
