"""What a destination has yet to receive: the newest in Redis, and the rest on the disk.

A batch is synced to the disk before Redis lets it go, and settled in Redis before the disk does.
So a crash can repeat a batch but not lose one. Redis keeps only how many items each file holds, and
counts as dropped whatever a file turns out to lack.
"""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tensortap_collector.export.disk import FAILURES, Disk, NoDisk, Space
from tensortap_collector.store import (
    ExportQueue,
    OnDisk,
    Parking,
    Part,
    Pressure,
    QueuedBatch,
    StoreError,
)
from tensortap_proto.otlp import Objection

log = logging.getLogger(__name__)

T = TypeVar("T")

STORE_RETRY_SECONDS = 0.5

_READ_BYTES = 4 << 20
_MAX_READ_COUNT = 256
_REFUSED_READ_COUNT = 16
_RECLAIM_EVERY_SECONDS = 2
_HOLD_EVERY_SECONDS = 2
_REFUSED_RETRY_SECONDS = 5
_DISK_RETRY_SECONDS = 5
_BUSY_CHECK_SECONDS, _IDLE_CHECK_SECONDS = 0.1, 1
_REPORT_EVERY_SECONDS = 60


class Backlog:
    """One destination's queues, and the file that they share."""

    def __init__(
        self, name: str, queues: Sequence[ExportQueue], space: Space, *, abandoned_seconds: float
    ) -> None:
        """Raises one of `disk.FAILURES` if a folder that is not optional cannot be written."""
        self.name = name
        self.space = space
        try:
            self.disk = Disk(space, name)
        except FAILURES as error:
            if not space.is_optional:
                raise
            self.disk = NoDisk()
            log.warning(
                "Cannot keep %s's backlog in %s: %s. It stays in Redis, so a long outage of that"
                " destination will hold up ingest. Set `backlog_dir` to a writable folder.",
                *(name, space.folder, error),
            )
        self.queues = [BacklogQueue(self, queue, abandoned_seconds) for queue in queues]
        self.dropped = 0  # items that no issue has told of yet
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="backlog")
        self._failure, self._failed_at = "", -math.inf

    @property
    def is_failing(self) -> bool:
        return time.monotonic() - self._failed_at < _DISK_RETRY_SECONDS

    async def on_disk(self, work: Callable[[], T], otherwise: T) -> T:
        """Run a call of `disk` in its thread."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except FAILURES as error:
            if time.monotonic() - self._failed_at > _REPORT_EVERY_SECONDS:
                log.warning(
                    "Cannot keep %s's backlog in %s: %s", self.name, self.space.folder, error
                )
            self._failure, self._failed_at = str(error), time.monotonic()
            return otherwise

    async def watch(self, raise_issue: Callable[[str, str], Awaitable[bool]]) -> None:
        """Report drops to `raise_issue`, with a title and evidence, and adopt files left behind."""
        next_report = 0.0
        while True:
            await asyncio.sleep(_IDLE_CHECK_SECONDS)
            if (dropped := self.dropped) and time.monotonic() >= next_report:
                title = f"Export to {self.name} is dropping its oldest data"
                if await raise_issue(title, evidence := self._evidence(dropped)):
                    log.warning("%s. %s", title, evidence)
                    self.dropped -= dropped
                    next_report = time.monotonic() + _REPORT_EVERY_SECONDS
            if not self.disk.items.total() and await self.on_disk(self.disk.has_company, False):
                async with contextlib.AsyncExitStack() as stack:
                    if not any(queue.lock.locked() for queue in self.queues):
                        for queue in self.queues:
                            await stack.enter_async_context(queue.lock)
                        await self.on_disk(self.disk.adopt, None)

    async def pause(self) -> None:
        """Wait until no batch is between Redis and the disk, where a stop would repeat it."""
        for queue in self.queues:
            await queue.lock.acquire()

    async def close(self) -> None:
        await self.on_disk(self.disk.close, None)
        self._thread.shutdown()

    def _evidence(self, dropped: int) -> str:
        if time.monotonic() - self._failed_at < _REPORT_EVERY_SECONDS:
            cause = f"The backlog cannot be kept in {self.space.folder}: {self._failure}."
        else:
            cause = (
                f"This collector keeps {self.disk.bytes:,} bytes of its backlog in"
                f" {self.space.folder}, and `backlog_bytes` allows {self.space.max_bytes:,}."
                " Items are dropped at that bound, when the disk is nearly full, or when the file"
                " that held them is damaged or has gone with its collector."
            )
        return f"{dropped:,} spans, log records or data points were dropped. {cause}"


class BacklogQueue:
    """An export queue with its part of the disk. One task takes from it, and another runs `tend`.

    It also takes over batches that some collector read and then left for `abandoned_seconds`.
    """

    def __init__(self, backlog: Backlog, queue: ExportQueue, abandoned_seconds: float) -> None:
        self.signal = queue.signal
        self.lock = asyncio.Lock()  # held while a batch is between Redis and the disk
        self._backlog, self._disk = backlog, backlog.disk
        self._has_disk = not isinstance(backlog.disk, NoDisk)
        self._queue, self._key = queue, queue.key
        self._abandoned_seconds = abandoned_seconds
        self._held: dict[bytes, QueuedBatch] = {}  # taken from Redis, and not yet settled or moved
        self._next_reclaim = self._next_retry = 0.0
        self._sending: dict[bytes, int] = {}  # the sizes of those taken, and not yet settled
        self._count = 8
        self._checked = ""  # the file that Redis was last told of
        self._is_retrying = False  # whether the last batches taken had been refused before
        self.is_caught_up = False

    async def take(self, *, wait: float) -> list[QueuedBatch]:
        """The oldest batches, which the caller must settle. Raises StoreError."""
        self._sending.clear()
        return self._send(await self._oldest(wait))

    async def take_more(self) -> list[QueuedBatch]:
        """Batches beyond those that are being sent."""
        if len(self._sending) > 1 and sum(self._sending.values()) >= self._share:
            return []
        return self._send(await self._next())

    @property
    def _share(self) -> int:
        """What is being sent cannot be dropped, so it must stay a small part of the file."""
        return self._backlog.space.max_bytes // (4 * len(self._backlog.queues))

    def _send(self, batches: list[QueuedBatch]) -> list[QueuedBatch]:
        self._sending |= {batch.id: batch.size for batch in batches}
        return batches

    async def _oldest(self, wait: float) -> list[QueuedBatch]:
        self.is_caught_up = self._is_retrying = False
        async with self.lock:
            if self._checked != self._disk.name:  # Redis may have given the file up
                await self._report_disk()
            if time.monotonic() >= self._next_reclaim:
                idle = self._abandoned_seconds
                if batches := await self._queue.reclaim(idle=idle, count=self._count):
                    return self._hold(batches)
                self._next_reclaim = time.monotonic() + _RECLAIM_EVERY_SECONDS
            if batches := await self._from_disk(refused=False):
                return batches
            is_due = time.monotonic() >= self._next_retry
            if is_due and (batches := await self._from_disk(refused=True)):
                self._is_retrying = True
                return batches
        batches = await self._queue.read(count=self._count, wait=wait)
        self.is_caught_up = len(batches) < self._count
        return self._hold(batches)

    async def _next(self) -> list[QueuedBatch]:
        async with self.lock:
            if batches := await self._from_disk(refused=False):
                return batches
        with contextlib.suppress(StoreError):
            return self._hold(await self._queue.read(count=self._count, wait=0))
        return []

    async def acknowledge(self, batches: Sequence[QueuedBatch], *, lost: int) -> None:
        async with self.lock:
            left = await self._left_without(batches)
            await _insist(lambda: self._queue.acknowledge(batches, lost=lost, disk=left))
            await self._forget(batches)

    async def note_failure(self, reason: str, objection: Objection | None = None) -> None:
        with contextlib.suppress(StoreError):  # The next failure says it again.
            await self._queue.note_failure(reason, objection)

    async def park(
        self,
        batches: Sequence[QueuedBatch],
        reason: str,
        *,
        part: Part | None,
        lost: int,
        is_unsupported: bool,
    ) -> list[Parking]:
        """Those that find no room in Redis wait on the disk, where later batches pass them."""
        outcomes = []
        async with self.lock:
            for batch in batches:
                park = functools.partial(
                    self._queue.park,
                    batch,
                    reason,
                    part=part,
                    lost=lost,
                    is_unsupported=is_unsupported,
                    disk=await self._left_without([batch]),
                )
                outcomes.append(await _insist(park))
                if outcomes[-1] is not Parking.WAITING:
                    await self._forget([batch])
            waiting = [b for b, o in zip(batches, outcomes, strict=True) if o is Parking.WAITING]
            if not self._has_disk:
                for batch in waiting:  # Let go, it is reclaimed and tried again.
                    self._held.pop(batch.id, None)
            elif waiting:
                await self._move(waiting, refused=True, or_drop=True)
                self._disk.in_flight -= {(self._key, batch.id) for batch in waiting}
            if waiting and self._is_retrying:
                self._next_retry = time.monotonic() + _REFUSED_RETRY_SECONDS
        return outcomes

    async def tend(self, *, overflows: bool) -> None:
        """Keep the queue within its share of Redis, and its batches from other collectors."""
        next_check = next_hold = 0.0
        # A Cluster's many queues fill more slowly each, and would keep Redis busy with checks.
        pause = _BUSY_CHECK_SECONDS * max(1, len(self._backlog.queues) / 10)
        while True:
            now = time.monotonic()
            with contextlib.suppress(StoreError):
                if now >= next_hold:
                    next_hold = now + _HOLD_EVERY_SECONDS
                    await self._queue.hold(list(self._held.values()))
                is_busy = self._held or self._disk.items[self._key]
                if now >= next_check or is_busy:
                    next_check = now + _IDLE_CHECK_SECONDS
                    while await self._check(overflows):
                        pass
            await asyncio.sleep(pause)

    async def _check(self, overflows: bool) -> bool:
        """Return whether any batches were moved."""
        async with self.lock:
            being_sent, unread = await self._report_disk()
            if not (overflows and self._has_disk):
                return False
            # A disk that fails costs data, so it is tried only when Redis has no choice.
            enough = Pressure.FULL if self._backlog.is_failing else Pressure.OVER_SHARE
            batches: list[QueuedBatch] = []
            if being_sent >= enough:
                batches = [batch for batch in self._held.values() if not batch.is_retry]
                self._disk.in_flight |= {(self._key, batch.id) for batch in batches}
                idle = max(self._abandoned_seconds, 2 * _HOLD_EVERY_SECONDS)
                batches = batches or await self._queue.abandoned(idle=idle, count=self._count)
            if unread >= enough and not batches:
                batches = self._sized(await self._queue.read(count=self._count, wait=0))
            is_full = Pressure.FULL in (being_sent, unread)
            return bool(batches) and await self._move(batches, or_drop=is_full)

    async def _report_disk(self) -> tuple[Pressure, Pressure]:
        on_disk = OnDisk(self._disk.name, self._disk.items[self._key])
        being_sent, unread, dropped = await self._queue.check(on_disk)
        self._backlog.dropped += dropped
        self._checked = on_disk.name
        return being_sent, unread

    async def _move(
        self, batches: Sequence[QueuedBatch], *, or_drop: bool, refused: bool = False
    ) -> bool:
        def add() -> bool:
            self._disk.add(self._key, batches, refused=refused)
            return True

        if not (await self._backlog.on_disk(add, False) or or_drop):
            return False
        await _insist(lambda: self._queue.move(batches, self._disk.name))
        for batch in batches:
            self._held.pop(batch.id, None)
        return True

    async def _from_disk(self, *, refused: bool) -> list[QueuedBatch]:
        if not self._disk.items[self._key]:
            return []
        take = functools.partial(
            self._disk.take,
            self._key,
            count=_REFUSED_READ_COUNT if refused else _MAX_READ_COUNT,
            max_bytes=min(_READ_BYTES, self._share),
            refused=refused,
        )
        return await self._backlog.on_disk(take, [])

    async def _left_without(self, batches: Sequence[QueuedBatch]) -> OnDisk:
        left = self._disk.items[self._key]
        if left:
            ids = [batch.id for batch in batches]
            left = await self._backlog.on_disk(
                lambda: self._disk.items_without(self._key, ids), left
            )
        return OnDisk(self._disk.name, left)

    async def _forget(self, batches: Sequence[QueuedBatch]) -> None:
        ids = [batch.id for batch in batches]
        for each in ids:
            self._held.pop(each, None)
            self._sending.pop(each, None)

        def remove() -> bool:
            self._disk.remove(self._key, ids)
            return True

        # One that cannot be removed stays in flight, or it would be sent over and over.
        if not self._disk.items[self._key] or await self._backlog.on_disk(remove, False):
            self._disk.in_flight -= {(self._key, each) for each in ids}

    def _hold(self, batches: list[QueuedBatch]) -> list[QueuedBatch]:
        self._held |= {batch.id: batch for batch in batches}
        return self._sized(batches)

    def _sized(self, batches: list[QueuedBatch]) -> list[QueuedBatch]:
        # Reads are limited by count, so their bytes are estimated from the last one.
        if batches:
            mean_size = sum(batch.size for batch in batches) // len(batches)
            fitting = min(_READ_BYTES, self._share) // (mean_size + 1)
            self._count = max(1, min(fitting, _MAX_READ_COUNT))
        return batches


async def _insist(settle: Callable[[], Awaitable[T]]) -> T:
    # Giving up here would send the batches a second time.
    while True:
        with contextlib.suppress(StoreError):
            return await settle()
        await asyncio.sleep(STORE_RETRY_SECONDS)
