"""The one place that wires a collector together, and takes it apart in order."""

import asyncio
import contextlib
import functools
import gc
import logging
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine

import grpc
from prometheus_client import CollectorRegistry, ProcessCollector
from pydantic import SecretStr
from starlette.routing import Route

from tensortap_collector import console, processes, query
from tensortap_collector.access import Certificates, Gate, GrpcGate
from tensortap_collector.export.disk import Space
from tensortap_collector.export.pump import exporting
from tensortap_collector.export.webhook import notify
from tensortap_collector.fleet.checks import FleetChecks
from tensortap_collector.fleet.findings import FleetFinding, resource_of
from tensortap_collector.metrics import Reporter, offering_metrics, serving_metrics
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.processes import Assignment
from tensortap_collector.receive.admission import Receiver, Refusal, Unavailable
from tensortap_collector.receive.fleet_service import FleetService
from tensortap_collector.receive.heartbeats import Heartbeats
from tensortap_collector.receive.ingest import Ingest
from tensortap_collector.receive.listen import (
    Health,
    address_of,
    leads_to,
    reserve,
    run_until_signalled,
    serving_grpc,
    serving_http,
    url_of,
)
from tensortap_collector.receive.otlp import grpc_server, otlp_routes
from tensortap_collector.settings import MIB, Role, Settings, StartupError
from tensortap_collector.store import Destination, Retention, Store, StoreError
from tensortap_collector.store.embedded import private_redis
from tensortap_proto.issue_kinds import IssueKind

__all__ = ["StartupError", "run"]

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM, printing one line once both ports answer.

    Raise `StartupError` if the collector cannot start. Call it from the main thread.
    """
    run_until_signalled(_serve_as_first(settings))


def run_extra() -> None:
    """The program of each process of `--workers N` but the first."""
    try:
        run_until_signalled(_serve_as_extra(processes.read_assignment()))
    except StartupError as error:
        sys.exit(f"tensortap: {error}")


async def _serve_as_first(settings: Settings) -> None:
    """Besides serving, the first process does all that a collector needs to do only once."""
    # The stack unwinds in the order that loses nothing: receivers, export, store, Redis.
    async with contextlib.AsyncExitStack() as stack:
        process = _Process(settings, stack)
        # Not shared at first, so that another collector on these ports is noticed.
        grpc_port = stack.enter_context(reserve(settings.grpc, "grpc"))
        http_port = stack.enter_context(reserve(settings.http, "http"))
        process.gate.check_exposure(grpc_port, http_port, ingests=Role.INGEST in settings.roles)
        for each in settings.export:
            # Export joins batches, so they would come back as new ones and count again.
            if leads_to(each.endpoint, grpc_port) or leads_to(each.endpoint, http_port):
                raise StartupError(f"Cannot export to {each.endpoint}: that is this collector.")
        http_url = url_of(http_port, tls=process.tls)

        redis = settings.redis or await _start_redis(settings, stack)
        actual = {"grpc": address_of(grpc_port), "http": address_of(http_port), "redis": redis}
        folder = stack.enter_context(processes.shared_folder()) if settings.workers > 1 else None
        assignment = Assignment(settings.model_copy(update=actual), folder)
        store = await _open_store(assignment.settings, stack)

        if Role.EXPORT in settings.roles:
            process.tasks += await stack.enter_async_context(
                exporting(
                    store,
                    settings.export,
                    process.registry,
                    space=_backlog_space(settings),
                    raise_issue=functools.partial(_raise_issue, store),
                    alone=settings.redis is None,
                )
            )
            if webhooks := [url.get_secret_value() for url in settings.webhook]:
                process.keep(notify(store, webhooks, public_url=settings.public_url))
        if folder:
            http_port.close()
            http_port = stack.enter_context(reserve(assignment.settings.http, "http", shared=True))
        await process.serve(assignment, store, grpc_port, http_port)
        process.tasks += await stack.enter_async_context(processes.extra_processes(assignment))
        print(
            f"tensortap collector ready: gRPC on {actual['grpc']}, HTTP on {http_url}", flush=True
        )
        await process.wait()


async def _serve_as_extra(assignment: Assignment) -> None:
    settings = assignment.settings
    processes.stop_with_first_process(assignment)
    async with contextlib.AsyncExitStack() as stack:
        process = _Process(settings, stack)
        store = await _open_store(settings, stack)
        # Only now, since the kernel gives a socket its share of the connections at once.
        grpc_port = stack.enter_context(reserve(settings.grpc, "grpc", shared=True))
        http_port = stack.enter_context(reserve(settings.http, "http", shared=True))
        await process.serve(assignment, store, grpc_port, http_port)
        await process.wait()


class _Process:
    """What every process of a collector does: serve both ports, as far as its roles go."""

    def __init__(self, settings: Settings, stack: contextlib.AsyncExitStack) -> None:
        self._stack = stack
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.gate = Gate(settings, self.registry)
        self.tls = Certificates.of(settings)
        self.tasks: list[asyncio.Task[None]] = []

    def keep(self, chore: Coroutine[None, None, None]) -> None:
        self.tasks.append(asyncio.create_task(chore))
        self._stack.callback(self.tasks[-1].cancel)

    async def serve(
        self,
        assignment: Assignment,
        store: Store,
        grpc_port: socket.socket,
        http_port: socket.socket,
    ) -> None:
        settings, sockets = assignment.settings, assignment.sockets
        enter = self._stack.enter_async_context
        ingest: Ingest
        if Role.INGEST in settings.roles:
            ingest = Ingest(store, self.registry, rules=settings.grouping)
            server, routes = await self._receiving(assignment, store, ingest)
        else:
            ingest = _NoIngest(store, self.registry)
            server, routes = grpc.aio.server(options=[("grpc.so_reuseport", bool(sockets))]), []
        reporter = Reporter(store, public_url=settings.public_url)
        metrics = serving_metrics(reporter, sockets, self.registry, first=assignment.number == 0)
        routes.append(await enter(metrics))  # before the route that Health has for a relay
        health = Health(ingest, self.registry)
        await health.refresh()
        health.add_to(server)
        routes += health.routes()
        if Role.QUERY in settings.roles:
            self.gate.sessions = store.sessions
            routes += query.routes(store)
            routes += console.routes(console.Site(store, settings, self.gate))
        else:
            routes += query.absent()

        await enter(serving_grpc(server, grpc_port, tls=self.tls))
        await enter(serving_http(routes, http_port, gate=self.gate, tls=self.tls))
        if sockets:
            await enter(offering_metrics(self.registry, sockets[assignment.number]))
        self._stack.push_async_callback(health.announce_stop)
        self.keep(health.watch())
        # Apart from trimming, which a master that has stopped answering holds up.
        self.keep(_every_second(store.follow_master, "ask Sentinel for the master"))
        if assignment.number == 0 and set(settings.roles) != {Role.QUERY}:
            self.keep(_every_second(store.trim, "trim the store"))

    async def wait(self) -> None:
        gc.freeze()  # spares every later collection a walk over the imported modules
        # None of these ends unless it has a bug, and a collector must not carry on without it.
        ended, _ = await asyncio.wait(self.tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()

    async def _receiving(
        self, assignment: Assignment, store: Store, ingest: Ingest
    ) -> tuple[grpc.aio.Server, list[Route]]:
        settings, registry = assignment.settings, self.registry
        receiver = Receiver(
            ingest,
            registry,
            max_request_bytes=settings.max_request_bytes,
            max_concurrent=settings.max_concurrent_requests,
            max_per_second=settings.max_requests_per_second,
            in_convoys=True,
        )
        # The same after a restart, so that its workers are known to have somewhere to return to.
        name = f"{socket.gethostname()}:{settings.grpc.rpartition(':')[2]}"
        interval = settings.heartbeat_seconds
        heartbeats = Heartbeats(store, collector=name, interval_seconds=interval)
        fleet = FleetService(heartbeats, registry, max_request_bytes=settings.max_request_bytes)
        checks = FleetChecks(
            store,
            ingest,
            collector=name,
            interval_seconds=interval,
            misses=lambda: heartbeats.misses,
            disabled=settings.disabled_detectors,
        )
        await checks.announce()
        # Each process checks in, since only it knows of the heartbeats that it turned away.
        self.keep(checks.keep_checking_in())
        if assignment.number == 0:
            self.keep(checks.keep_checking())

        gates = GrpcGate.if_needed(self.gate)
        server = grpc_server(receiver, interceptors=gates, reuse_port=settings.workers > 1)
        fleet.add_to(server)
        return server, [*otlp_routes(receiver), *fleet.routes()]


class _NoIngest(Ingest):
    """Stands in for `Ingest` in the readiness check of a collector without that role."""

    async def check(self) -> None:
        """Ready while Redis answers: a full store is when people most need to look at it."""
        try:
            await self._store.status()
        except StoreError as error:
            raise Unavailable(str(error)) from None


def _backlog_space(settings: Settings) -> Space:
    # A private Redis writes to the same disk, and needs room to rewrite its files.
    for_redis = 0 if settings.redis else 3 * settings.retention_bytes
    return Space(
        settings.backlog_folder,
        settings.backlog_bytes,
        keep_free=64 * MIB + for_redis,
        # With the user's own Redis, nothing else needs a disk, and the root may be read-only.
        is_optional=bool(settings.redis) and settings.backlog_dir is None,
    )


async def _raise_issue(store: Store, title: str, evidence: str) -> bool:
    """Record a fault of the collector itself, and return whether the store took it."""
    finding = FleetFinding(
        key=title,
        kind=IssueKind.ERROR,
        fingerprint=[title],
        title=title,
        evidence=evidence,
        resource=resource_of("tensortap-collector", socket.gethostname()),
    )
    request = finding.as_log_request(time.time_ns() // 10**6)
    try:
        await Ingest(store, CollectorRegistry()).keep(Signal.LOGS, request)
    except Refusal:
        return False
    return True


async def _start_redis(settings: Settings, stack: contextlib.AsyncExitStack) -> SecretStr:
    redis = private_redis(settings.data_dir, retention_bytes=settings.retention_bytes)
    return SecretStr(await stack.enter_async_context(redis))


async def _open_store(settings: Settings, stack: contextlib.AsyncExitStack) -> Store:
    assert settings.redis
    url = settings.redis.get_secret_value()
    retention = Retention(max_bytes=settings.retention_bytes, max_age=settings.retention_seconds)
    destinations = [
        Destination(name=each.name, signals=each.signals, drop_when_full=each.drop_when_full)
        for each in settings.export
    ]
    # Without the export role, having none is no reason to forget other collectors' destinations.
    known = destinations if destinations or Role.EXPORT in settings.roles else None
    try:
        store = await Store.open(url, retention=retention, destinations=known)
    except StoreError as error:
        raise StartupError(f"Cannot open the store: {error}") from None
    stack.push_async_callback(store.close)
    return store


async def _every_second(chore: Callable[[], Awaitable[None]], what: str) -> None:
    failing = False
    while True:
        await asyncio.sleep(1)
        try:
            await chore()
            failing = False
        except StoreError as error:
            if not failing:
                log.warning("Cannot %s: %s", what, error)
            failing = True
