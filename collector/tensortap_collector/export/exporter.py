"""Wires a transport, a sender and a pump for every destination and queue."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from prometheus_client import CollectorRegistry

from tensortap_collector.export.otlp_grpc import GrpcTransport
from tensortap_collector.export.otlp_http import HttpTransport
from tensortap_collector.export.outcome import Transport
from tensortap_collector.export.pump import Pump
from tensortap_collector.export.report import Counters, Report
from tensortap_collector.export.sender import Sender
from tensortap_collector.settings import Destination
from tensortap_collector.store import Store

_ABANDONED_SECONDS = 10
_FINISH_SECONDS = 3


@contextlib.asynccontextmanager
async def exporting(
    store: Store, destinations: Sequence[Destination], registry: CollectorRegistry, *, alone: bool
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Export until the block ends, then briefly finish what is queued. Yields the running tasks.

    `alone` says that no other collector uses this store, so unfinished batches resume at once.
    """
    counters = Counters(registry)
    abandoned = 0 if alone else _ABANDONED_SECONDS
    async with contextlib.AsyncExitStack() as stack:
        pumps = []
        for destination in destinations:
            transport: Transport = (
                GrpcTransport(destination) if destination.uses_grpc else HttpTransport(destination)
            )
            stack.push_async_callback(transport.close)
            reports = {s: Report(destination, s, counters) for s in destination.signals}
            for queue in store.export_queues(destination.name):
                report = reports[queue.signal]
                sender = Sender(transport, queue.signal, report)
                pumps.append(Pump(queue, sender, report, abandoned_seconds=abandoned))
        tasks = {pump: asyncio.create_task(pump.run()) for pump in pumps}
        running = list(tasks.values())
        try:
            yield running
        finally:
            if finishing := [task for pump, task in tasks.items() if pump.finish()]:
                await asyncio.wait(finishing, timeout=_FINISH_SECONDS)
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
