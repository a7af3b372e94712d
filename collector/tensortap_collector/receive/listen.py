"""Serves a collector's or a relay's two ports until it is stopped, with its health checks."""

import asyncio
import contextlib
import errno
import logging
import os
import resource
import signal
import socket
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import uvicorn
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Gauge,
    disable_created_metrics,
    generate_latest,
)
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensortap_collector.access import Certificates, Gate, HttpGate
from tensortap_collector.otlp.batch import SERVICES
from tensortap_collector.receive.admission import Keeper, Unavailable
from tensortap_collector.settings import StartupError

log = logging.getLogger(__name__)

_CHECK_SECONDS = 3
_GRACE_SECONDS = 5
_TLS_CLOSE_SECONDS = 0.5
_EVERY_ADDRESS = ("0.0.0.0", "::")
# The empty name stands for the whole server.
_SERVICE_NAMES = ["", *(service.name for service in SERVICES.values())]


def reserve(address: str, setting: str, *, shared: bool = False) -> socket.socket:
    """Listen on HOST:PORT or unix:PATH, or raise a `StartupError` that names the setting.

    The kernel spreads connections over the sockets that have a port `shared`.
    """
    host, _, port = address.rpartition(":")
    try:
        if address.startswith("unix:"):
            return _reserve_path(Path(address.removeprefix("unix:").removeprefix("//")))
        # Resolved first, since `create_server` hides why a name could not be.
        family, *_, resolved = socket.getaddrinfo(
            host.strip("[]"), port, socket.AF_INET6 if ":" in host else socket.AF_INET
        )[0]
        return socket.create_server(
            resolved, family=family, dualstack_ipv6=host == "[::]", reuse_port=shared
        )
    except (socket.gaierror, UnicodeError):
        reason = "Unknown host"
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
    raise StartupError(f"Cannot listen on {address}: {reason}. Choose another with --{setting}.")


def _reserve_path(path: Path) -> socket.socket:
    """The folder's permissions say who may connect, since a sidecar's user is seldom ours."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # its server has ended
    listener = socket.create_server(str(path.absolute()), family=socket.AF_UNIX)
    path.chmod(0o666)
    return listener


def url_of(listener: socket.socket, *, tls: Certificates | None) -> str:
    if listener.family == socket.AF_UNIX:
        return address_of(listener)
    return f"{'https' if tls else 'http'}://{address_of(listener)}"


def address_of(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def leads_to(endpoint: str, listener: socket.socket) -> bool:
    """Whether the URL plainly names this socket. Names are not resolved, which could hang."""
    if listener.family == socket.AF_UNIX:
        return False
    host, port, *_ = listener.getsockname()
    hosts = {host}
    if host in _EVERY_ADDRESS:
        hosts |= {"localhost", "127.0.0.1", socket.gethostname().lower()}
    elif host in ("127.0.0.1", "::1"):
        hosts.add("localhost")
    url = urlsplit(endpoint)
    return url.port == port and url.hostname in hosts


async def until_signalled(work: Coroutine[None, None, None]) -> None:
    """Run `work`, and cancel it at SIGINT or SIGTERM."""
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM):
        # Only once: a second signal must not cut short the shutdown, which is bounded anyway.
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: task.cancelling() or task.cancel()
        )
    with contextlib.suppress(asyncio.CancelledError):
        await task


@contextlib.asynccontextmanager
async def serving_grpc(
    server: grpc.aio.Server, reserved: socket.socket, *, tls: Certificates | None = None
) -> AsyncIterator[None]:
    address = address_of(reserved)
    reserved.close()  # gRPC cannot take over a socket
    try:
        if tls:
            server.add_secure_port(address, tls.for_grpc())
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"Cannot listen on {address}. Choose another with --grpc.") from None
    if address.startswith("unix:"):
        os.chmod(address.removeprefix("unix:"), 0o666)  # gRPC has made it anew
    await server.start()
    try:
        yield
    finally:
        await server.stop(_GRACE_SECONDS)


@contextlib.asynccontextmanager
async def serving_http(
    routes: Sequence[BaseRoute],
    listener: socket.socket,
    *,
    gate: Gate,
    tls: Certificates | None = None,
) -> AsyncIterator[None]:
    server = _HttpServer(
        uvicorn.Config(
            _Interruptible(HttpGate(Starlette(routes=routes), gate)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            # Longer than SDKs' export intervals, or their requests would race with the close.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
    )
    server.config.load()
    server.config.ssl = tls.for_http() if tls else None
    serving = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started:
            if (await asyncio.wait([serving], timeout=0.005))[0]:
                serving.result()
        yield
    finally:
        server.should_exit = True
        await serving


class _Interruptible:
    """Answers 503 to a request that a shutdown cuts off. Senders never retry the usual 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def answer(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        try:
            await self._app(scope, receive, answer)
        except asyncio.CancelledError:
            if has_answered:
                raise
            await Response(status_code=503, headers={"retry-after": "1"})(scope, receive, send)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the owner, which has more than this server to stop."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """An idle client never answers TLS's closing message, and would use up the whole grace."""
        stopping = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([stopping], timeout=_TLS_CLOSE_SECONDS))[0]:
            if self.config.ssl and not self.server_state.tasks:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        stopping.result()


def run_until_signalled(work: Coroutine[None, None, None]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_late_answer)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    _allow_most_open_files()
    _keep_freed_memory()
    uvloop.run(until_signalled(work))


def _is_not_a_late_answer(record: logging.LogRecord) -> bool:
    """gRPC 1.63 logs a traceback for answering a call that has ended, such as an oversized one."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _allow_most_open_files() -> None:
    """A worker holds up to 4 connections, so the usual soft limit of 1,024 is soon reached."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block ever freed, and otherwise faults in each batch's anew."""
    bytes(8 << 20)


class Health:
    """The health checks of both ports. Ready means that a batch sent now would be kept."""

    def __init__(self, keeper: Keeper, registry: CollectorRegistry) -> None:
        self._keeper = keeper
        self._registry = registry
        self._servicer = health.aio.HealthServicer()
        self._problem: str | None = None
        self._ready = Gauge("tensortap_ready", "1 while batches can be kept.", registry=registry)

    def add_to(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    def routes(self) -> list[Route]:
        return [
            Route("/healthz", self._healthz),
            Route("/readyz", self._readyz),
            Route("/metrics", self._metrics),
        ]

    async def refresh(self) -> str | None:
        """Check now, log and publish any change, and return what is wrong, if anything."""
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._keeper.check()
            problem = None
        except TimeoutError:
            problem = f"storage did not answer in {_CHECK_SECONDS} s"
        except Unavailable as error:
            problem = str(error)
        if problem and not self._problem:
            log.warning("Not ready, so senders are told to retry: %s", problem)
        elif self._problem and not problem:
            log.info("Ready again")
        self._problem = problem
        self._ready.set(problem is None)
        statuses = health_pb2.HealthCheckResponse
        for service in _SERVICE_NAMES:
            await self._servicer.set(service, statuses.NOT_SERVING if problem else statuses.SERVING)
        return problem

    async def watch(self) -> None:
        """Keep the gRPC status current until cancelled."""
        while True:
            await asyncio.sleep(1)
            await self.refresh()

    async def announce_stop(self) -> None:
        await self._servicer.enter_graceful_shutdown()

    async def _healthz(self, _request: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def _readyz(self, _request: Request) -> Response:
        problem = await self.refresh()
        return PlainTextResponse(f"{problem or 'ok'}\n", 503 if problem else 200)

    async def _metrics(self, _request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
