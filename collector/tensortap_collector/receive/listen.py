"""Opening the two ports, and serving on them until told to stop."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from urllib.parse import urlsplit

import grpc
import uvicorn
from starlette.applications import Starlette
from starlette.routing import BaseRoute

from tensortap_collector.settings import StartupError

_GRACE_SECONDS = 5
_EVERY_ADDRESS = ("0.0.0.0", "::")


def reserve(address: str, setting: str) -> socket.socket:
    """Listen on HOST:PORT, or raise a `StartupError` that names the setting to change."""
    host, _, port = address.rpartition(":")
    try:
        # Resolved first, since `create_server` hides why a name could not be.
        family, *_, resolved = socket.getaddrinfo(
            host.strip("[]"), port, socket.AF_INET6 if ":" in host else socket.AF_INET
        )[0]
        return socket.create_server(resolved, family=family, dualstack_ipv6=host == "[::]")
    except (socket.gaierror, UnicodeError):
        reason = "Unknown host"
    except OSError as error:
        reason = os.strerror(error.errno or 0)
    raise StartupError(f"Cannot listen on {address}: {reason}. Choose another with --{setting}.")


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def leads_to(endpoint: str, listener: socket.socket) -> bool:
    """Whether the URL plainly names this socket. Names are not resolved, which could hang."""
    host, port, *_ = listener.getsockname()
    hosts = {host}
    if host in _EVERY_ADDRESS:
        hosts |= {"localhost", "127.0.0.1", socket.gethostname().lower()}
    elif host in ("127.0.0.1", "::1"):
        hosts.add("localhost")
    url = urlsplit(endpoint)
    return url.port == port and url.hostname in hosts


@contextlib.asynccontextmanager
async def serving_grpc(server: grpc.aio.Server, reserved: socket.socket) -> AsyncIterator[None]:
    address = address_of(reserved)
    reserved.close()  # gRPC cannot take over a socket
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"Cannot listen on {address}. Choose another with --grpc.") from None
    await server.start()
    try:
        yield
    finally:
        await server.stop(_GRACE_SECONDS)


@contextlib.asynccontextmanager
async def serving_http(routes: Sequence[BaseRoute], listener: socket.socket) -> AsyncIterator[None]:
    server = _HttpServer(
        uvicorn.Config(
            Starlette(routes=routes),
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
    serving = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started:
            if (await asyncio.wait([serving], timeout=0.005))[0]:
                serving.result()
        yield
    finally:
        server.should_exit = True
        await serving


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the owner, which has more than this server to stop."""
        yield
