"""Moves each destination's backlog to it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence

from prometheus_client import CollectorRegistry

from tensortap_collector.export.backlog import STORE_RETRY_SECONDS, Backlog, BacklogQueue
from tensortap_collector.export.client import transport_to
from tensortap_collector.export.disk import FAILURES, Space
from tensortap_collector.export.sender import Answered, Counters, Report, Sender
from tensortap_collector.settings import Destination, StartupError
from tensortap_collector.store import Parking, Store, StoreError
from tensortap_proto.otlp import Objection, Refused

_WAIT_SECONDS = 0.5
_LINGER_SECONDS = 0.2
_ABANDONED_SECONDS = 10
_FINISH_SECONDS = 3
_PAUSE_SECONDS = 1


class Pump:
    """Reads one queue, sends its batches, and acknowledges or parks them."""

    def __init__(self, queue: BacklogQueue, sender: Sender, report: Report) -> None:
        self._queue = queue
        self._sender = sender
        self._report = report
        self._finishing = False

    async def run(self) -> None:
        """Run until `finish` has been called and the queue is empty."""
        while True:
            last_round = self._finishing
            try:
                batches = await self._queue.take(wait=0 if last_round else _WAIT_SECONDS)
            except StoreError:  # the readiness check logs the outage
                if last_round:
                    return
                await asyncio.sleep(STORE_RETRY_SECONDS)
                continue
            if last_round and not batches:
                return
            answers = self._sender.send(batches, self._queue.take_more, self._queue.note_failure)
            async for answered in answers:
                if answered.refusal:
                    await self._park(answered, answered.refusal)
                else:
                    await self._queue.acknowledge(answered.batches, lost=answered.rejected)
            if batches and self._queue.is_caught_up and not self._finishing:
                await asyncio.sleep(_LINGER_SECONDS)  # lets small batches gather into one request

    def finish(self) -> bool:
        """Ask `run` to end, and return whether it is worth waiting for."""
        self._finishing = True
        return not self._sender.retrying

    async def _park(self, answered: Answered, refusal: Refused) -> None:
        reason = self._report.quote(refusal.reason)
        if not answered.part:  # or else it has taken the rest
            await self._queue.note_failure(reason, refusal.objection)
        outcomes = await self._queue.park(
            answered.batches,
            reason,
            part=answered.part,
            lost=answered.rejected,
            is_unsupported=refusal.objection is Objection.SIGNAL,
        )
        for batch, outcome in zip(answered.batches, outcomes, strict=True):
            if outcome is not Parking.WAITING:
                items = (answered.part or batch).items
                self._report.refused(items, refusal, parked=outcome is not Parking.LOST)
        if Parking.WAITING in outcomes:
            self._report.retrying(refusal.reason)


@contextlib.asynccontextmanager
async def exporting(
    store: Store,
    destinations: Sequence[Destination],
    registry: CollectorRegistry,
    *,
    space: Space,
    raise_issue: Callable[[str, str], Awaitable[bool]],
    alone: bool,
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Export until the block ends, then briefly finish what is queued. Yields the running tasks.

    `raise_issue` takes a title and evidence, and returns whether they were recorded.
    `alone` says that no other collector uses this store, so unfinished batches resume at once.
    """
    counters = Counters(registry)
    abandoned = 0 if alone else _ABANDONED_SECONDS
    space.remove_forgotten([destination.name for destination in destinations])
    async with contextlib.AsyncExitStack() as stack:
        pumps: dict[Pump, asyncio.Task[None]] = {}
        backlogs: list[Backlog] = []
        running: list[asyncio.Task[None]] = []

        def start(chore: Coroutine[None, None, None]) -> asyncio.Task[None]:
            running.append(asyncio.create_task(chore))
            return running[-1]

        try:
            for destination in destinations:
                backlog = _open_backlog(store, destination.name, space, abandoned)
                backlogs.append(backlog)
                stack.push_async_callback(backlog.close)
                counters.watch_disk(destination.name, backlog.disk)
                transport = transport_to(destination)
                stack.push_async_callback(transport.close)
                reports = {s: Report(destination, s, counters) for s in destination.signals}
                start(backlog.watch(raise_issue))
                for queue in backlog.queues:
                    report = reports[queue.signal]
                    pump = Pump(queue, Sender(transport, queue.signal, report), report)
                    pumps[pump] = start(pump.run())
                    start(queue.tend(overflows=not destination.drop_when_full))
            yield running
        finally:
            if finishing := [task for pump, task in pumps.items() if pump.finish()]:
                await asyncio.wait(finishing, timeout=_FINISH_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PAUSE_SECONDS):
                    for backlog in backlogs:
                        await backlog.pause()
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)


def _open_backlog(store: Store, name: str, space: Space, abandoned_seconds: float) -> Backlog:
    try:
        return Backlog(name, store.export_queues(name), space, abandoned_seconds=abandoned_seconds)
    except FAILURES as error:
        raise StartupError(
            f"Cannot keep export's backlog in {space.folder}: {error}. Set `backlog_dir` to a"
            " folder that this collector can write to."
        ) from None
