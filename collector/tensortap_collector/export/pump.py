"""Moves each of the store's export queues to its destination."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from prometheus_client import CollectorRegistry

from tensortap_collector.export.client import transport_to
from tensortap_collector.export.sender import Answered, Counters, Report, Sender
from tensortap_collector.settings import Destination
from tensortap_collector.store import ExportQueue, Parking, QueuedBatch, Store, StoreError
from tensortap_proto.otlp import Objection, Refused

T = TypeVar("T")

_READ_BYTES = 4 << 20
_MAX_READ_COUNT = 256
_WAIT_SECONDS = 0.5
_LINGER_SECONDS = 0.2
_RECLAIM_EVERY_SECONDS = 2
_HOLD_EVERY_SECONDS = 2
_STORE_RETRY_SECONDS = 0.5
_CREDENTIALS_RETRY_SECONDS = 5
# A destination that lacks a signal refuses it without end, and must leave room for the others.
_UNSUPPORTED_SHARE = 0.5


class Pump:
    """Reads one export queue, sends its batches, and acknowledges or parks them.

    It also takes over batches that some collector read and then left for `abandoned_seconds`.
    """

    def __init__(
        self, queue: ExportQueue, sender: Sender, report: Report, *, abandoned_seconds: float
    ) -> None:
        self._queue = queue
        self._sender = sender
        self._report = report
        self._abandoned_seconds = abandoned_seconds
        self._next_reclaim = 0.0
        self._count = 8
        self._held: dict[bytes, QueuedBatch] = {}  # read, and not yet settled
        self._finishing = False

    async def run(self) -> None:
        """Run until `finish` has been called and the queue is empty."""
        while True:
            last_round = self._finishing
            try:
                batches = await self._take()
            except StoreError:  # the readiness check logs the outage
                if last_round:
                    return
                await asyncio.sleep(_STORE_RETRY_SECONDS)
                continue
            if batches:
                await self._deliver(batches)
                await self._pace(batches)
            elif last_round:
                return

    def finish(self) -> bool:
        """Ask `run` to end, and return whether it is worth waiting for."""
        self._finishing = True
        return not self._sender.retrying

    async def _take(self) -> list[QueuedBatch]:
        if time.monotonic() >= self._next_reclaim:
            if batches := await self._queue.reclaim(
                idle=self._abandoned_seconds, count=self._count
            ):
                return batches
            self._next_reclaim = time.monotonic() + _RECLAIM_EVERY_SECONDS
        return await self._queue.read(
            count=self._count, wait=0 if self._finishing else _WAIT_SECONDS
        )

    async def _deliver(self, batches: Sequence[QueuedBatch]) -> None:
        self._held = {batch.id: batch for batch in batches}
        holding = asyncio.create_task(self._hold())
        try:
            while batches := await self._send(batches):
                await asyncio.sleep(_CREDENTIALS_RETRY_SECONDS)
        finally:
            holding.cancel()

    async def _send(self, batches: Sequence[QueuedBatch]) -> list[QueuedBatch]:
        """Return those that have to be sent again."""
        waiting = []
        async for answered in self._sender.send(batches, self._read_ahead):
            if answered.refusal:
                waiting += await self._park(answered, answered.refusal)
            else:
                settle = self._queue.acknowledge
                await _insist(functools.partial(settle, answered.batches, lost=answered.rejected))
            for batch in answered.batches:
                if batch not in waiting:
                    self._held.pop(batch.id, None)
        return waiting

    async def _read_ahead(self) -> list[QueuedBatch]:
        batches: list[QueuedBatch] = []
        with contextlib.suppress(StoreError):
            batches = await self._queue.read(count=self._count, wait=0)
        self._held |= {batch.id: batch for batch in batches}
        return batches

    async def _park(self, answered: Answered, refusal: Refused) -> list[QueuedBatch]:
        """Return those that stay in the queue."""
        park = functools.partial(
            self._queue.park,
            reason=self._report.quote(refusal.reason),
            part=answered.part,
            lost=answered.rejected,
            share=_UNSUPPORTED_SHARE if refusal.objection is Objection.SIGNAL else 1,
            # Nothing is wrong with the data, so an expired token is an outage rather than a loss.
            may_wait=refusal.objection is Objection.CREDENTIALS and not answered.part,
        )
        waiting = []
        for batch in answered.batches:
            outcome = await _insist(functools.partial(park, batch))
            if outcome is Parking.WAITING:
                waiting.append(batch)
            else:
                items = (answered.part or batch).items
                self._report.refused(items, refusal, parked=outcome is not Parking.LOST)
        if waiting:
            self._report.retrying(refusal.reason)
        return waiting

    async def _pace(self, batches: Sequence[QueuedBatch]) -> None:
        caught_up = len(batches) < self._count
        # Reads are limited by count, so their bytes are estimated from the last one.
        mean_size = sum(batch.size for batch in batches) // len(batches)
        self._count = max(1, min(_READ_BYTES // (mean_size + 1), _MAX_READ_COUNT))
        if caught_up and not self._finishing:
            await asyncio.sleep(_LINGER_SECONDS)  # lets small batches gather into one request

    async def _hold(self) -> None:
        while True:
            await asyncio.sleep(_HOLD_EVERY_SECONDS)
            with contextlib.suppress(StoreError):
                await self._queue.hold(list(self._held.values()))


async def _insist(settle: Callable[[], Awaitable[T]]) -> T:
    # Giving up here would send the batches a second time.
    while True:
        with contextlib.suppress(StoreError):
            return await settle()
        await asyncio.sleep(_STORE_RETRY_SECONDS)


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
            transport = transport_to(destination)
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
