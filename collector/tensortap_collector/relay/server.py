"""The one place that wires a relay together, and takes it apart in order."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector

from tensortap.delivery.destination import Destination
from tensortap.delivery.spool.directory import route_of
from tensortap_collector.access import Certificates, Gate, GrpcGate
from tensortap_collector.main_loop import run_until_signalled
from tensortap_collector.receive import listen
from tensortap_collector.receive.fleet_service import FleetService
from tensortap_collector.receive.health import Health
from tensortap_collector.receive.otlp_grpc import grpc_server
from tensortap_collector.receive.otlp_http import otlp_routes
from tensortap_collector.receive.receiver import Receiver
from tensortap_collector.relay.heartbeats import Heartbeats
from tensortap_collector.relay.intake import Intake
from tensortap_collector.relay.outbox import Outbox
from tensortap_collector.relay.settings import RelaySettings, socket_path
from tensortap_collector.settings import StartupError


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
