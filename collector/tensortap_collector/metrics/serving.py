"""One /metrics for all processes of `--workers N`, whichever of them gets the scrape.

Each sample of a process's own keeps its number as a label. A sum made here would fall when one
process restarts, which Prometheus would read as a restart of all, and count the others' totals
again. The fleet's samples come from the first process alone, as they are.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tensortap_collector.metrics.reporter import Reporter

_ANSWER_SECONDS = 3
_FLEET_SECONDS = 8
_END = b"# EOF\n"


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
