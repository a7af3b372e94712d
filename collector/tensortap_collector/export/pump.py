"""Moves one of the store's export queues to its destination."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from tensortap_collector.export.sender import Sender
from tensortap_collector.store import ExportQueue, QueuedBatch, StoreError

_READ_BYTES = 4 << 20
_MAX_READ_COUNT = 256
_WAIT_SECONDS = 0.5
_LINGER_SECONDS = 0.2
_RECLAIM_EVERY_SECONDS = 2
_HOLD_EVERY_SECONDS = 2
_STORE_RETRY_SECONDS = 0.5


class Pump:
    """Also takes over batches that some collector read and then left for `abandoned_seconds`."""

    def __init__(self, queue: ExportQueue, sender: Sender, *, abandoned_seconds: float) -> None:
        self._queue = queue
        self._sender = sender
        self._abandoned_seconds = abandoned_seconds
        self._next_reclaim = 0.0
        self._count = 8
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
        holding = asyncio.create_task(self._hold(batches))
        try:
            async for settled, lost in self._sender.send(batches):
                await self._acknowledge(settled, lost)
        finally:
            holding.cancel()

    async def _pace(self, batches: Sequence[QueuedBatch]) -> None:
        caught_up = len(batches) < self._count
        # Reads are limited by count, so their bytes are estimated from the last one.
        mean_size = sum(batch.size for batch in batches) // len(batches)
        self._count = max(1, min(_READ_BYTES // (mean_size + 1), _MAX_READ_COUNT))
        if caught_up and not self._finishing:
            await asyncio.sleep(_LINGER_SECONDS)  # lets small batches gather into one request

    async def _hold(self, batches: Sequence[QueuedBatch]) -> None:
        while True:
            await asyncio.sleep(_HOLD_EVERY_SECONDS)
            with contextlib.suppress(StoreError):
                await self._queue.hold(batches)

    async def _acknowledge(self, batches: Sequence[QueuedBatch], lost: int) -> None:
        # Giving up here would send the batches a second time.
        while True:
            with contextlib.suppress(StoreError):
                return await self._queue.acknowledge(batches, lost=lost)
            await asyncio.sleep(_STORE_RETRY_SECONDS)
