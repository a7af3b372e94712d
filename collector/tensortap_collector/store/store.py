"""The `Store`, which opens Redis, adds and trims batches, and holds the other stores."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from tensortap_collector.analyze import Facts
from tensortap_collector.analyze.clocks import Clocks
from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_collector.store import connection, directory, ingest
from tensortap_collector.store.appender import Appender
from tensortap_collector.store.batches import BatchReader, shard_for
from tensortap_collector.store.destinations import DestinationStatus, merge_destinations
from tensortap_collector.store.export import ExportQueue, Parked
from tensortap_collector.store.fleet import Fleet
from tensortap_collector.store.issues import Issues
from tensortap_collector.store.log_tail import LogTail
from tensortap_collector.store.metrics import FleetSeries
from tensortap_collector.store.requests import RequestRecords
from tensortap_collector.store.resent import ResentRecords
from tensortap_collector.store.sessions import Sessions
from tensortap_collector.store.shard import (
    BatchTooLarge,
    Destination,
    Retention,
    Shard,
    StoreError,
    StoreFull,
    StoreUnavailable,
)
from tensortap_collector.store.shared_failures import count_once
from tensortap_collector.store.webhooks import WebhookQueue

# Shares of a shard's bytes.
_TRIM_TO = 0.8
_PUSH_BACK_AT = 0.9  # the rest is the reserve for batches with errors
_ERRORS_UP_TO = 0.97  # the rest keeps heartbeats coming and refused batches parked
_COUNTED = 0.99  # the rest is for the few keys that every shard has, which are not counted
_LARGEST_BATCH = 0.5
_ISSUES = 0.25
_FLEET = 0.1
_DEDUP_KEYS = 0.04
_PARKED = 0.1
_SERIES = 0.03

_SMALL_ERROR_BYTES = 8_000
_INDEX_WARNING_SECONDS = 60
_FULL = "the store is full of data that has not been exported yet"

_DEFAULT_RETENTION = Retention()

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Window:
    """How far back every batch is still held."""

    seconds: float
    max_seconds: float
    is_cut_short: bool  # by the byte budget


@dataclass(frozen=True, slots=True)
class Status:
    """The store's counters, summed over its shards."""

    stored: Mapping[Signal, int]
    held: Mapping[Signal, int]
    repeated_batches: int
    issues_evicted: int
    webhook_jobs_sent: int
    webhook_jobs_dropped: int
    abandoned: int
    index_errors: int
    format: int
    shards: int
    bytes: int
    max_bytes: int
    window: Window
    destinations: Sequence[DestinationStatus]


class Store:
    """All that a collector keeps in Redis.

    Use it from one event loop. Every call that reaches Redis may raise StoreUnavailable.
    """

    def __init__(
        self, shards: list[Shard], retention: Retention, destinations: Sequence[Destination] | None
    ) -> None:
        self._shards = shards
        self._retention = retention
        self._destinations = {destination.name: destination for destination in destinations or ()}
        self._knows_destinations = destinations is not None
        self._budget = retention.max_bytes // len(shards)
        self.batches = BatchReader(shards)
        self.log_tail = LogTail(shards)
        self.fleet = Fleet(shards, retention)
        self.issues = Issues(shards, self.fleet)
        self.webhooks = WebhookQueue(shards)
        self.sessions = Sessions(shards[0])
        self.parked = Parked(shards)
        self.requests = RequestRecords(shards, retention)
        self.series = FleetSeries(shards, retention.max_age)
        self._dedup_limits = {
            "window_ms": int(min(ingest.DEDUP_WINDOW_SECONDS, retention.max_age) * 1000),
            "max_bytes": int(self._budget * _DEDUP_KEYS),
        }
        self._resent = ResentRecords(shards, self._dedup_limits)
        self._clocks = Clocks()
        self._shrinking = [asyncio.Lock() for _ in shards]
        self._next_index_warning = 0.0
        self._limits = {
            "max_bytes": int(self._budget * _PUSH_BACK_AT),
            "max_bytes_for_errors": int(self._budget * _ERRORS_UP_TO),
            "segment_bytes": self._budget // 32,
            "segment_ms": int(retention.max_age * 1000 / 16),
            "series_bytes": int(self._budget * _SERIES),
        }
        limits = {**self._limits, "requests": self.requests.limits}
        self._appenders = {
            (shard.number, signal): Appender(shard, signal, limits, self._warn_of_index)
            for shard in shards
            for signal in Signal
        }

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
        facts = self._clocks.corrected(facts)
        if not facts.record_keys:
            return await self._add(batch, facts)
        async with self._resent.left_out(facts) as new:
            return await self._add(batch, new)

    async def _add(self, batch: Batch, facts: Facts) -> bool:
        digest = ingest.digest_of(batch)
        shard = shard_for(self._shards, digest)
        requests = self.requests.encode(facts)
        encoded = ingest.encode(batch, facts, digest, requests)
        if encoded.need > self._budget * _LARGEST_BATCH:
            raise BatchTooLarge(
                f"the batch needs {encoded.need} bytes in Redis, and the retention budget allows"
                f" {int(self._budget * _LARGEST_BATCH)} for one: send smaller batches"
            )
        if facts.issues:
            # Only now: a batch that is refused for good must register no dedup key.
            counted = await ingest.deduplicate(self._shards, facts, digest, self._dedup_limits)
            counted = await count_once(self._shards, counted, digest, self._dedup_limits)
            if counted is not facts:
                encoded = ingest.encode(batch, counted, digest, requests)
                encoded.has_errors = True  # even if other batches count them all
        append = functools.partial(self._appenders[shard.number, batch.signal].add, encoded)
        try:
            outcome = await append()
        except StoreFull:
            await self._shrink(shard)
            outcome = await append()
        if outcome == b"full":
            with contextlib.suppress(StoreUnavailable):  # Another shard may be away.
                await self._trim_issues(shard)
            limit = self._limits["max_bytes_for_errors" if encoded.has_errors else "max_bytes"]
            await self._trim(shard, min(int(self._budget * _TRIM_TO), limit - encoded.need))
            outcome = await append()
        if outcome == b"full":
            raise StoreFull(_FULL)
        return outcome == b"added"

    async def _shrink(self, shard: Shard) -> None:
        """Gives up some of the window, since Redis's own limit is below the budget.

        A group's batches are refused together. Were each to give up a part, little would be left.
        """
        shrinking = self._shrinking[shard.number]
        is_first = not shrinking.locked()
        async with shrinking:
            if is_first:
                used = await shard.command("HGET", f"{shard.prefix}state", "bytes")
                await self._trim(shard, int(int(used or 0) * _TRIM_TO))

    async def trim(self) -> None:
        """Applies the retention, and tells Redis that this collector's destinations still exist.

        Every collector calls it about once a second; they need no coordination.
        """
        target = int(self._budget * _TRIM_TO)

        async def maintain(shard: Shard) -> None:
            await self._register(shard)
            try:
                await self._trim_issues(shard)
            finally:  # That needs every shard, and the rest only this one.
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
            await asyncio.gather(*(shard.call("bytes_if_writable") for shard in self._shards))
        except StoreError:
            return False
        return True

    async def check(self) -> None:
        """Raises StoreError, with the reason, unless batches can be kept.

        Pushing back is no reason while errors get through: a load balancer would stop those too.
        """
        used = await asyncio.gather(*(shard.call("bytes_if_writable") for shard in self._shards))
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

    async def services(self) -> list[str]:
        """All that have a worker or an issue, in order."""
        return await directory.services(self._shards)

    async def workers_named(
        self, names: Collection[str], uuids: Collection[str]
    ) -> list[directory.Candidate]:
        """At least those with a whole field that is one of `names`, in any case of ASCII's letters.

        And those with a GPU whose UUID holds one of `uuids`, which are in lower case.
        """
        return await directory.workers_named(self._shards, names, uuids)

    async def status(self) -> Status:
        return await _read_status(self._shards, self._retention, self.issues)

    async def close(self) -> None:
        await connection.close_client(self._shards[0].client)

    def _warn_of_index(self, error: bytes) -> None:
        if time.monotonic() >= self._next_index_warning:
            self._next_index_warning = time.monotonic() + _INDEX_WARNING_SECONDS
            log.warning("A batch was stored, but queries will miss a part of it: %r", error)

    async def _register(self, shard: Shard) -> None:
        queues = [
            {"signal": signal, "name": destination.name, "drops": destination.drop_when_full}
            for destination in self._destinations.values()
            for signal in destination.signals
        ]
        await shard.call(
            "register_collector",
            budget=str(int(self._budget * _COUNTED)),
            queues=queues if self._knows_destinations else None,
            grace_ms=int(self._retention.destination_grace * 1000),
        )

    async def _trim_issues(self, shard: Shard) -> None:
        limits = {
            "max_age_ms": int(self._retention.max_issue_age * 1000),
            "max_count": self._retention.max_issues,
            "max_bytes": int(self._budget * _ISSUES),
        }
        await self.issues.trim(shard, limits)

    async def _trim(self, shard: Shard, target: int) -> None:
        retention = self._retention
        # Each call does a bounded amount of work, so that ingest gets its turn in between.
        while await shard.call(
            "trim_shard",
            target_bytes=target,
            max_age_ms=int(retention.max_age * 1000),
            dedup_limits=self._dedup_limits,
            fleet_bytes=int(self._budget * _FLEET),
            request_limits=self.requests.limits,
        ):
            pass


async def _read_status(shards: Sequence[Shard], retention: Retention, issues: Issues) -> Status:
    totals: Counter[str] = Counter()
    queues = []
    for state, exports in await asyncio.gather(*(shard.call("read_status") for shard in shards)):
        for field, value in zip(state[::2], state[1::2], strict=True):
            totals[field.decode()] += int(value)
        queues += exports
    return Status(
        stored={signal: totals[f"stored:{signal}"] for signal in Signal},
        held={s: totals[f"stored:{s}"] - totals[f"trimmed:{s}"] for s in Signal},
        repeated_batches=totals["repeats"],
        issues_evicted=(await issues.overflow())[0],
        webhook_jobs_sent=totals["notices_sent"],
        webhook_jobs_dropped=totals["notices_dropped"],
        abandoned=totals["abandoned"],
        index_errors=totals["index_errors"],
        format=connection.FORMAT_VERSION,
        shards=len(shards),
        bytes=totals["bytes"],
        max_bytes=retention.max_bytes,
        window=await _read_window(shards, retention.max_age),
        destinations=merge_destinations(queues),
    )


async def _read_window(shards: Sequence[Shard], max_age: float) -> Window:
    replies = await asyncio.gather(*(shard.call("read_window") for shard in shards))
    held = max((now - oldest for now, oldest, _ in replies if oldest), default=0) / 1000
    # What one shard has trimmed is missing, however far back the others go.
    whole = min(now - trimmed for now, _, trimmed in replies) / 1000
    is_cut_short = whole < max_age
    return Window(whole if is_cut_short else min(held, whole), max_age, is_cut_short)
