"""One /metrics for all processes of `--workers N`, whichever of them gets the scrape.

Each sample keeps its process's number as a label. A sum made here would fall when one process
restarts, which Prometheus would read as a restart of all, and count the others' totals again.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_ANSWER_SECONDS = 3
_END = b"# EOF\n"


@contextlib.asynccontextmanager
async def offering_metrics(registry: CollectorRegistry, socket: Path) -> AsyncIterator[None]:
    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(generate_latest(registry) + _END)
        writer.close()

    with contextlib.closing(await asyncio.start_unix_server(answer, str(socket))):
        yield


def metrics_route(sockets: Sequence[Path]) -> Route:
    async def answer(_: Request) -> Response:
        texts = await asyncio.gather(*map(_read, sockets))
        body = await asyncio.to_thread(generate_latest, _Joined(texts))
        return Response(body, media_type=CONTENT_TYPE_LATEST)

    return Route("/metrics", answer)


async def _read(socket: Path) -> str | None:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            reader, writer = await asyncio.open_unix_connection(str(socket))
            with contextlib.closing(writer):
                text = await reader.read()
    except OSError:  # timeouts too
        return None
    return text.decode() if text.endswith(_END) else None


class _Joined(Collector):
    def __init__(self, texts: Sequence[str | None]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        up = GaugeMetricFamily(
            "tensortap_process_up", "1 if the process's metrics are here.", labels=["process"]
        )
        families: dict[str, Metric] = {}
        for number, text in enumerate(self._texts):
            label = {"process": str(number)}
            up.add_metric([str(number)], text is not None)
            for family in text_string_to_metric_families(text or ""):
                samples = [each._replace(labels=each.labels | label) for each in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        return [up, *families.values()]
