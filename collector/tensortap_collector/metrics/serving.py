"""Serves /metrics for all processes, with the fleet's series in the collector that holds the lease.

Each sample of a process's own keeps its number as a label. A sum made here would fall when one
process restarts, which Prometheus would read as a restart of all, and count the others' totals
again. The fleet's samples come from the first process alone, as they are.
"""

import asyncio
import contextlib
import heapq
import itertools
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector.metrics import fleet
from tensortap_collector.metrics.replicas import of_replicas
from tensortap_collector.query import replicas
from tensortap_collector.query.fleet import WorkerList
from tensortap_collector.store import Store, StoreError

log = logging.getLogger(__name__)

_LEASE_SECONDS = 10
_UNSCRAPED_SECONDS = 300
# Together within the 10 s that Prometheus gives a scrape.
_LEASE_TIMEOUT, _READ_TIMEOUT = 2, 5
_CHEAP_SECONDS = 0.25
_REST = 20  # times what a dear part took, so that scrapes leave the collector time to receive
_OLDEST_SECONDS = 60

# Between the processes of one collector.
_ANSWER_SECONDS = 3
_FLEET_SECONDS = 8
_END = b"# EOF\n"
_MAX_ENDED = 1000  # the latest workers to have ended, whose Xids still show


class Reporter:
    """Renders the fleet's metrics while this collector holds their lease.

    The lease follows scrapes, so a collector that Prometheus does not know cannot keep it.
    """

    def __init__(self, store: Store, *, public_url: str | None = None) -> None:
        self._store, self._public_url = store, public_url
        self._name = secrets.token_hex(8)
        self._scraped = -math.inf  # when it last reported
        parts = self._series, self._status, self._issues, self._workers, self._replicas
        self._parts = list(map(_CachedFamilies, parts))

    async def text(self) -> bytes:
        """In Prometheus's format."""
        reports = await self._hold(_LEASE_SECONDS)
        self._scraped = time.monotonic() if reports else -math.inf
        texts = await asyncio.gather(*(part.text() for part in self._parts if reports))
        flag = GaugeMetricFamily(
            "tensortap_fleet_reporter",
            "1 on the collector that reports the fleet's metrics.",
            reports,
        )
        return b"".join([_render([flag]), *texts])

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        renewing = asyncio.create_task(self._keep_lease())
        try:
            yield
        finally:
            tasks = [renewing, *(part.reading for part in self._parts if part.reading)]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            if self._scraped > -math.inf:
                await self._hold(0)

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 5)
            if time.monotonic() - self._scraped < _UNSCRAPED_SECONDS:
                await self._hold(_LEASE_SECONDS)

    async def _hold(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(_LEASE_TIMEOUT):
                return await self._store.series.hold_lease(self._name, seconds)
        except (StoreError, TimeoutError):
            return False

    async def _series(self) -> Iterable[Metric]:
        return fleet.of_series(await self._store.series.read())

    async def _status(self) -> Iterable[Metric]:
        return fleet.of_status(await self._store.status())

    async def _issues(self) -> Iterable[Metric]:
        return fleet.of_issues(await self._store.issues.states(), self._public_url)

    async def _workers(self) -> Iterable[Metric]:
        heartbeats = self._store.fleet.heartbeats
        headers = await heartbeats.headers()
        live = await heartbeats.live(layers=True, step_times=False)
        # An Xid often ends its worker before the next scrape.
        still_live = {stored.header.member for stored in live}
        ended = (header for header in headers if header.member not in still_live)
        last = await heartbeats.details(heapq.nlargest(_MAX_ENDED, ended, lambda one: one.seen))
        return itertools.chain(fleet.of_workers(headers, live), fleet.of_xids([*live, *last]))

    async def _replicas(self) -> Iterable[Metric]:
        everyone = await WorkerList(self._store).members()
        return of_replicas(await replicas.read(self._store, everyone, None))


class _CachedFamilies:
    """Families that are read together. A slow reading outlives its scrape and serves the next."""

    def __init__(self, read: Callable[[], Awaitable[Iterable[Metric]]]) -> None:
        self._read = read
        self._text = b""
        self._read_at = self._due = -math.inf
        self.reading: asyncio.Task[None] | None = None

    async def text(self) -> bytes:
        if time.monotonic() >= self._due:
            if self.reading is None or self.reading.done():
                self.reading = asyncio.create_task(self._refresh())
            await asyncio.wait([self.reading], timeout=_READ_TIMEOUT)
        return self._text if time.monotonic() - self._read_at < 2 * _OLDEST_SECONDS else b""

    async def _refresh(self) -> None:
        began = time.monotonic()
        try:
            # The families are generators, so they are built in the thread too.
            self._text = await asyncio.to_thread(_render, await self._read())
        except StoreError as error:
            log.debug("Cannot read the fleet's metrics: %s", error)
            self._text = b""
            return
        self._read_at = time.monotonic()
        if (took := self._read_at - began) > _CHEAP_SECONDS:
            self._due = self._read_at + min(_REST * (took - _CHEAP_SECONDS), _OLDEST_SECONDS)


def _render(metrics: Iterable[Metric]) -> bytes:
    class Given(Collector):
        def collect(self) -> Iterable[Metric]:
            return metrics

    return generate_latest(Given())


@contextlib.asynccontextmanager
async def serving_metrics(
    reporter: Reporter, sockets: Sequence[Path], registry: CollectorRegistry, *, first: bool
) -> AsyncIterator[Route]:
    """`sockets` are those of `offering_metrics`, or none for a collector of one process."""
    fleet_socket = sockets[0].with_name("fleet.sock") if sockets else None

    async def answer(_: Request) -> Response:
        if fleet_socket is None:
            body = generate_latest(registry) + await reporter.text()
        else:
            own = (_read(socket, _ANSWER_SECONDS) for socket in sockets)
            fleet, *texts = await asyncio.gather(_read(fleet_socket, _FLEET_SECONDS), *own)
            body = await asyncio.to_thread(generate_latest, _Joined(texts)) + (fleet or b"")
        return Response(body, media_type=CONTENT_TYPE_LATEST)

    async with contextlib.AsyncExitStack() as stack:
        if first:
            await stack.enter_async_context(reporter.running())
            if fleet_socket:
                await stack.enter_async_context(_offering(reporter.text, fleet_socket))
        yield Route("/metrics", answer)


def offering_metrics(
    registry: CollectorRegistry, socket: Path
) -> contextlib.AbstractAsyncContextManager[None]:
    """Let the collector's other processes read this one's own metrics."""

    async def text() -> bytes:
        return generate_latest(registry)

    return _offering(text, socket)


@contextlib.asynccontextmanager
async def _offering(text: Callable[[], Awaitable[bytes]], socket: Path) -> AsyncIterator[None]:
    async def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            body = await text()
            if not writer.is_closing():
                writer.write(body + _END)

    with contextlib.closing(await asyncio.start_unix_server(answer, str(socket))):
        yield


async def _read(socket: Path, seconds: float) -> bytes | None:
    try:
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_unix_connection(str(socket))
            with contextlib.closing(writer):
                text = await reader.read()
    except OSError:  # timeouts too
        return None
    return text.removesuffix(_END) if text.endswith(_END) else None


class _Joined(Collector):
    """The processes' own metrics as one set, each sample labelled with its process."""

    def __init__(self, texts: Sequence[bytes | None]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        up = GaugeMetricFamily(
            "tensortap_process_up", "1 if the process's metrics are here.", labels=["process"]
        )
        families: dict[str, Metric] = {}
        for number, text in enumerate(self._texts):
            label = {"process": str(number)}
            up.add_metric([str(number)], text is not None)
            for family in text_string_to_metric_families((text or b"").decode()):
                samples = [each._replace(labels=each.labels | label) for each in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        return [up, *families.values()]
