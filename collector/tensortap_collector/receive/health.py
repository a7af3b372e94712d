"""Liveness and readiness, over HTTP and as gRPC's health service, and /metrics."""

import asyncio
import logging

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tensortap_collector.otlp.batch import SERVICES
from tensortap_collector.receive.admission import Keeper, Unavailable

log = logging.getLogger(__name__)

_CHECK_SECONDS = 3

# The empty name stands for the whole server.
_SERVICE_NAMES = ["", *(service.name for service in SERVICES.values())]


class Health:
    """Ready means that a batch sent now would be kept."""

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
