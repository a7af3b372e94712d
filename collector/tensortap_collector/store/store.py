"""The store's front: opening, adding, trimming, and the way to its queues and readers."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Self

from tensortap_collector.analyze import Facts
from tensortap_collector.otlp.batch import Batch
from tensortap_collector.store import connection, duplicates, ingest
from tensortap_collector.store.batches import BatchReader
from tensortap_collector.store.export import ExportQueue, Parked
from tensortap_collector.store.fleet import FleetReader
from tensortap_collector.store.issues import Issues
from tensortap_collector.store.metrics import FleetSeries
from tensortap_collector.store.shard import (
    Argument,
    BatchTooLarge,
    Destination,
    Retention,
    Shard,
    StoreError,
    StoreFull,
)
from tensortap_collector.store.status import Status, read_status
from tensortap_collector.store.webhooks import Notices

# Shares of a shard's bytes.
_TRIM_TO = 0.8
_PUSH_BACK_AT = 0.9  # the rest is the reserve for batches with errors
_ERRORS_UP_TO = 0.97  # the rest keeps heartbeats coming and refused batches parked
_COUNTED = 0.99  # the rest is for the few keys that every shard has, which are not counted
_LARGEST_BATCH = 0.5
_ISSUES = 0.25
_FLEET = 0.1
_FAILURES = 0.04
_PARKED = 0.1
_SERIES = 0.03

_SMALL_ERROR_BYTES = 8_000
_FULL = "the store is full of data that has not been exported yet"

_DEFAULT_RETENTION = Retention()


class Store:
    """Use it from one event loop. Every call that reaches Redis may raise StoreUnavailable."""

    def __init__(
        self, shards: list[Shard], retention: Retention, destinations: Sequence[Destination] | None
    ) -> None:
        self._shards = shards
        self._retention = retention
        self._destinations = {destination.name: destination for destination in destinations or ()}
        self._knows_destinations = destinations is not None
        self._budget = retention.max_bytes // len(shards)
        self.batches = BatchReader(shards)
        self.fleet = FleetReader(shards, retention)
        self.issues = Issues(shards, self.fleet)
        self.notices = Notices(shards)
        self.parked = Parked(shards)
        self.series = FleetSeries(shards, retention.max_age)
        window = min(duplicates.WINDOW_SECONDS, retention.max_age)
        self._failure_limits = (int(window * 1000), int(self._budget * _FAILURES))

    @classmethod
    async def open(
        cls,
        url: str,
        *,
        retention: Retention = _DEFAULT_RETENTION,
        destinations: Sequence[Destination] | None = (),
    ) -> Self:
        """Connects to a server, through Sentinels, or to a Cluster by any of its nodes.

        With `destinations` of None, it waits for those that Redis knows and forgets none.
        Raises StoreIncompatible when trying again cannot help.
        """
        store = cls(await connection.connect(url), retention, destinations)
        try:
            for shard in store._shards:
                await store._register(shard)
        except BaseException:
            await store.close()
            raise
        return store

    async def add(self, batch: Batch, facts: Facts) -> bool:
        """Stores and indexes a batch. Returns False for a repeat, which is a success too.

        Raises StoreFull (retry later) or BatchTooLarge (do not retry).
        """
        if not facts.items:
            return True
        digest = ingest.digest_of(batch)
        shard = self._shards[int.from_bytes(digest[:4]) % len(self._shards)]
        size, arguments = ingest.encode(batch, facts, digest)
        if size > self._budget * _LARGEST_BATCH:
            raise BatchTooLarge(
                f"the batch needs {size} bytes in Redis, and the retention budget allows"
                f" {int(self._budget * _LARGEST_BATCH)} for one: send smaller batches"
            )
        limit = int(self._budget * (_ERRORS_UP_TO if facts.issues else _PUSH_BACK_AT))
        if facts.issues:
            # Only now: a batch that is refused for good must claim nothing.
            counted = await duplicates.count_once(self._shards, facts, digest, self._failure_limits)
            if counted is not facts:
                size, arguments = ingest.encode(batch, counted, digest)
        segment = (self._budget // 32, int(self._retention.max_age * 1000 / 16))
        limits = (limit, *segment, int(self._budget * _SERIES))
        append = functools.partial(shard.run, "add", *limits, *arguments)
        try:
            outcome = await append()
        except StoreFull:
            # Redis's own limit is below the budget: give up some of the window to keep going.
            used = await shard.command("HGET", f"{shard.prefix}state", "bytes")
            await self._trim(shard, int(int(used or 0) * _TRIM_TO))
            outcome = await append()
        if outcome == b"full":
            await self._trim(shard, min(int(self._budget * _TRIM_TO), limit - size))
            outcome = await append()
        if outcome == b"full":
            raise StoreFull(_FULL)
        return bool(outcome == b"added")

    async def trim(self) -> None:
        """Applies the retention, and tells Redis that this collector's destinations still exist.

        Every collector calls it about once a second; they need no coordination.
        """
        target = int(self._budget * _TRIM_TO)

        async def maintain(shard: Shard) -> None:
            await self._register(shard)
            await self._trim(shard, target)

        # One unreachable shard must not stop the trimming of the others.
        for outcome in await asyncio.gather(*map(maintain, self._shards), return_exceptions=True):
            if outcome is not None:
                raise outcome
        await self.series.trim()
        await connection.agree_on_format(self._shards[0].client, len(self._shards))

    async def follow_master(self) -> None:
        """Under Sentinel, leaves a master that has been replaced. Call it about once a second."""
        await connection.follow_master(self._shards[0].client)

    async def ready(self) -> bool:
        """Whether every shard takes writes, however much of the budget is spent."""
        try:
            await asyncio.gather(*(shard.run("writable") for shard in self._shards))
        except StoreError:
            return False
        return True

    async def check(self) -> None:
        """Raises StoreError, with the reason, unless batches can be kept.

        Pushing back is no reason while errors get through: a load balancer would stop those too.
        """
        used = await asyncio.gather(*(shard.run("writable") for shard in self._shards))
        if min(used) + _SMALL_ERROR_BYTES > self._budget * _ERRORS_UP_TO:
            raise StoreFull(_FULL)

    def export_queues(self, destination: str) -> list[ExportQueue]:
        """The named destination's queues, one per shard and signal. Give each its own task."""
        return [
            ExportQueue(
                shard,
                destination,
                signal,
                functools.partial(self._register, shard),
                parking_bytes=int(self._budget * _PARKED),
            )
            for shard in self._shards
            for signal in sorted(self._destinations[destination].signals)
        ]

    async def status(self) -> Status:
        return await read_status(self._shards, self._retention)

    async def close(self) -> None:
        await connection.close_client(self._shards[0].client)

    async def _register(self, shard: Shard) -> None:
        routes: list[Argument] = []
        for destination in self._destinations.values():
            for signal in destination.signals:
                routes += (signal, destination.name, int(destination.drop_when_full))
        grace = int(self._retention.destination_grace * 1000) if self._knows_destinations else ""
        await shard.run("register", int(self._budget * _COUNTED), grace, *routes)

    async def _trim(self, shard: Shard, target: int) -> None:
        retention = self._retention
        limits = (
            *(target, int(retention.max_age * 1000)),
            *(int(self._budget * _ISSUES), int(retention.max_issue_age * 1000)),
            *(retention.max_issues, int(self._budget * _FLEET)),
            *self._failure_limits,
        )
        # Each call does a bounded amount of work, so that ingest gets its turn in between.
        while await shard.run("trim", *limits):
            pass
