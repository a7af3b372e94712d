"""The one place that wires a collector together, and takes it apart in order."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Coroutine

import uvloop
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics

from tensortap_collector import query
from tensortap_collector.access import Gate
from tensortap_collector.export.exporter import exporting
from tensortap_collector.export.webhook import notify
from tensortap_collector.patrol.rounds import Patrol
from tensortap_collector.private_redis import private_redis
from tensortap_collector.receive.fleet_service import FleetService
from tensortap_collector.receive.health import Health
from tensortap_collector.receive.heartbeats import Heartbeats
from tensortap_collector.receive.ingest import Ingest
from tensortap_collector.receive.listen import (
    address_of,
    leads_to,
    reserve,
    serving_grpc,
    serving_http,
)
from tensortap_collector.receive.otlp_grpc import grpc_server
from tensortap_collector.receive.otlp_http import otlp_routes
from tensortap_collector.receive.receiver import Receiver
from tensortap_collector.settings import MIB, Settings, StartupError
from tensortap_collector.store import Destination, Retention, Store, StoreError

__all__ = ["StartupError", "run"]

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM, printing one line once both ports answer.

    Raise `StartupError` if the collector cannot start. Call it from the main thread.
    """
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    uvloop.run(_until_signalled(_serve(settings)))


async def _until_signalled(work: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        # Only once: a second signal must not cut short the shutdown, which is bounded anyway.
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: task.cancelling() or task.cancel()
        )
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def _serve(settings: Settings) -> None:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    # The stack unwinds in the order that loses nothing: receivers, export, store, Redis.
    async with contextlib.AsyncExitStack() as stack:
        grpc_port = stack.enter_context(reserve(settings.grpc, "grpc"))
        http_port = stack.enter_context(reserve(settings.http, "http"))
        addresses = f"gRPC on {address_of(grpc_port)}, HTTP on http://{address_of(http_port)}"
        for each in settings.export:
            # Export joins batches, so they would come back as new ones and count again.
            if leads_to(each.endpoint, grpc_port) or leads_to(each.endpoint, http_port):
                raise StartupError(f"Cannot export to {each.endpoint}: that is this collector.")

        store = await _open_store(settings, stack)
        export_tasks = await stack.enter_async_context(
            exporting(store, settings.export, registry, alone=settings.redis is None)
        )
        ingest = Ingest(store, registry, rules=settings.grouping)
        receiver = Receiver(
            ingest,
            registry,
            max_request_bytes=settings.max_request_bytes,
            max_concurrent=settings.max_concurrent_requests,
        )
        # The same after a restart, so that its workers are known to have somewhere to return to.
        name = f"{socket.gethostname()}:{grpc_port.getsockname()[1]}"
        interval = settings.heartbeat_seconds
        heartbeats = Heartbeats(store, collector=name, interval_seconds=interval)
        fleet = FleetService(heartbeats, registry, max_request_bytes=settings.max_request_bytes)
        patrol = Patrol(
            store,
            ingest,
            collector=name,
            interval_seconds=interval,
            misses=lambda: heartbeats.misses,
        )
        await patrol.announce()
        health = Health(ingest, registry)
        await health.refresh()

        server = grpc_server(receiver)
        fleet.add_to(server)
        health.add_to(server)
        await stack.enter_async_context(serving_grpc(server, grpc_port))
        routes = [*otlp_routes(receiver), *fleet.routes(), *health.routes(), *query.routes(store)]
        await stack.enter_async_context(
            serving_http(routes, http_port, gate=Gate(settings, registry))
        )
        stack.push_async_callback(health.announce_stop)

        work = [_keep_trimmed(store), health.watch()]
        work += [patrol.keep_checking_in(), patrol.keep_patrolling()]
        if webhooks := [url.get_secret_value() for url in settings.webhook]:
            work.append(notify(store, webhooks, public_url=settings.public_url))
        chores = [asyncio.create_task(each) for each in work]
        for chore in chores:
            stack.callback(chore.cancel)
        gc.freeze()  # spares every later collection a walk over the imported modules
        print(f"tensortap collector ready: {addresses}", flush=True)

        # None of these ends unless it has a bug, and a collector must not carry on without it.
        ended, _ = await asyncio.wait([*chores, *export_tasks], return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()


async def _open_store(settings: Settings, stack: contextlib.AsyncExitStack) -> Store:
    if settings.redis:
        url = settings.redis.get_secret_value()
    else:
        # The retention budget does the bounding; this is a backstop with room for buffers.
        max_memory = 2 * settings.retention_bytes + 128 * MIB
        url = await stack.enter_async_context(
            private_redis(settings.data_dir, max_memory=max_memory)
        )
    retention = Retention(max_bytes=settings.retention_bytes, max_age=settings.retention_seconds)
    destinations = [
        Destination(name=each.name, signals=each.signals, drop_when_full=each.drop_when_full)
        for each in settings.export
    ]
    try:
        store = await Store.open(url, retention=retention, destinations=destinations)
    except StoreError as error:
        raise StartupError(f"Cannot open the store: {error}") from None
    stack.push_async_callback(store.close)
    return store


async def _keep_trimmed(store: Store) -> None:
    failing = False
    while True:
        await asyncio.sleep(1)
        try:
            await store.trim()
            failing = False
        except StoreError as error:
            if not failing:
                log.warning("Cannot trim the store: %s", error)
            failing = True
