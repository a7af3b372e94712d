"""What each destination has yet to receive, and the batches that it refused for good.

A new or renamed destination gets everything that is still held. One that no running collector names
soon stops holding back trimming, and is later forgotten, with its items counted as abandoned.
"""

import asyncio
import enum
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import xxhash
import zstandard

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store.connection import SOCKET_TIMEOUT
from tensortap_collector.store.shard import UINT64, Page, Shard, StoreUnavailable
from tensortap_proto.otlp import Objection

# Every collector reads under one name. Batches are reclaimed by idle time alone, so separate
# names would only pile up in Redis as collectors come and go.
_CONSUMER = "collector"

_BACKLOG_SHARE = 0.2  # of a shard's bytes, for each signal; destinations share a batch's one copy
# A destination that lacks a signal refuses it without end, and must leave room for the others.
_UNSUPPORTED_SHARE = 0.5

_decompress = zstandard.ZstdDecompressor().decompress


@dataclass(frozen=True, slots=True)
class QueuedBatch:
    id: bytes
    items: int  # spans, log records or data points
    size: int  # of data()
    compressed: bytes = field(repr=False)

    @classmethod
    def of(cls, batch_id: bytes, items: int, compressed: bytes) -> "QueuedBatch":
        return cls(batch_id, items, zstandard.frame_content_size(compressed), compressed)

    @property
    def is_retry(self) -> bool:
        """Whether it is the copy of a parked batch. A stream's ids have a dash."""
        return b"-" not in self.id

    def data(self) -> bytes:
        """The OTLP request as it was received. Requests of one signal merge by concatenation."""
        return _decompress(self.compressed)


@dataclass(frozen=True, slots=True)
class Part:
    """Some of a batch's items, as an OTLP request."""

    data: bytes = field(repr=False)
    items: int


class Parking(enum.Enum):
    PARKED = b"parked"
    LOST = b"lost"  # for want of room
    WAITING = b"waiting"  # for want of room, it is still in the queue
    SETTLED = b"settled"  # by an earlier call, or by trimming


class Pressure(enum.IntEnum):
    """How badly Redis needs some of a queue's batches to go."""

    NONE = 0
    OVER_SHARE = 1
    FULL = 2  # they hold back trimming


class OnDisk(NamedTuple):
    """A collector's file, and how many of a queue's items it holds after the call that gives it."""

    name: str
    items: int


class ExportQueue:
    """One shard's batches of one signal that a destination has yet to receive.

    Delivery is at least once: a batch that was read stays stored until it is acknowledged.
    Every call may raise StoreUnavailable, and may then be repeated.
    """

    def __init__(
        self,
        shard: Shard,
        destination: str,
        signal: Signal,
        register: Callable[[], Awaitable[None]],
        *,
        parking_bytes: int,
    ) -> None:
        self.destination = destination
        self.signal = signal
        self.key = f"{shard.number}:{signal}"  # among the destination's queues
        self._shard = shard
        self._register = register
        self._parking_bytes = parking_bytes
        self._stream = f"{shard.prefix}batches:{signal}"
        self._queue = {"signal": signal, "destination": destination}

    async def read(self, *, count: int = 16, wait: float = 1.0) -> list[QueuedBatch]:
        """Takes batches that no collector has read, waiting `wait` seconds (5 at most) for one."""
        block = int(min(wait, SOCKET_TIMEOUT / 2) * 1000)
        reply = await self._group_command(
            *("XREADGROUP", "GROUP", self.destination, _CONSUMER, "COUNT", count),
            *(("BLOCK", block) if block > 0 else ()),
            *("STREAMS", self._stream, ">"),
        )
        return _batches(reply[0][1]) if reply else []

    async def reclaim(self, *, idle: float, count: int = 16) -> list[QueuedBatch]:
        """Takes batches that were read but neither acknowledged nor held for `idle` seconds.

        After those come the parked batches that someone has asked to retry.
        """
        if batches := await self.abandoned(idle=idle, count=count):
            return batches
        retries = await self._shard.call(
            "take_retries", **self._queue, idle_ms=int(idle * 1000), count=count
        )
        return _batches([(key, {b"items": items, b"data": data}) for key, items, data in retries])

    async def abandoned(self, *, idle: float, count: int) -> list[QueuedBatch]:
        """Like `reclaim`, without the parked batches."""
        start = b"0-0"
        while True:
            start, entries, *_ = await self._group_command(
                *("XAUTOCLAIM", self._stream, self.destination, _CONSUMER),
                *(int(idle * 1000), start, "COUNT", count),
            )
            if entries or start == b"0-0":
                return _batches(entries)

    async def check(self, disk: OnDisk) -> tuple[Pressure, Pressure, int]:
        """Says that a file still exists, and counts as dropped what it no longer holds.

        Returns the pressure on the batches being sent, that on the unread ones, and how many items
        any file has dropped since the last call.
        """
        being_sent, unread, dropped = await self._shard.call(
            "check_backlog", **self._queue, disk=disk._asdict(), share=_BACKLOG_SHARE
        )
        return Pressure(being_sent), Pressure(unread), dropped

    async def move(self, batches: Sequence[QueuedBatch], disk: str) -> None:
        """Releases batches for trimming. They stay in the backlog, as items of that file."""
        await self._shard.call("move_batches", **self._queue, batches=_listed(batches), name=disk)

    async def hold(self, batches: Sequence[QueuedBatch]) -> None:
        """Restarts the idle time of batches still being sent, so that nobody reclaims them."""
        if batches:
            ids = [batch.id for batch in batches]
            await self._shard.call("hold_batches", **self._queue, consumer=_CONSUMER, ids=ids)

    async def acknowledge(
        self, batches: Sequence[QueuedBatch], *, lost: int = 0, disk: OnDisk | None = None
    ) -> None:
        """Releases batches for trimming, counting `lost` of their items as refused for good.

        Repeating the call counts nothing twice.
        """
        await self._shard.call(
            "acknowledge_batches",
            **self._queue,
            batches=_listed(batches),
            lost=lost,
            disk=disk and disk._asdict(),
        )

    async def note_failure(self, reason: str, objection: Objection | None) -> None:
        """A request was not taken. It will be sent again unless there is an `objection`."""
        await self._shard.call(
            "note_export_failure",
            **self._queue,
            reason=reason.encode(errors="replace"),
            objection=objection.name if objection else "",
        )

    async def park(
        self,
        batch: QueuedBatch,
        reason: str,
        *,
        part: Part | None = None,
        lost: int = 0,
        is_unsupported: bool = False,
        disk: OnDisk | None = None,
    ) -> Parking:
        """Releases a refused batch for trimming, and keeps a copy of it or of its refused `part`.

        `lost` of the other items were rejected for good. With no room for the copy nothing changes,
        but a part is lost, and so is a signal that `is_unsupported` where only others pass.
        Repeating the call counts nothing twice.
        """
        copy = batch.id
        if not batch.is_retry:  # which keeps its id
            place = f"{self._stream}:{self.destination}:".encode()
            copy = xxhash.xxh3_64_hexdigest(place + batch.id).encode()
        outcome = await self._shard.call(
            "park_batch",
            **self._queue,
            id=batch.id,
            items=batch.items,
            lost=lost,
            refused=(part or batch).items,
            copy_id=copy,
            reason=reason.encode(errors="replace"),
            data=zstandard.compress(part.data, 1) if part else batch.compressed,
            max_bytes=int(self._parking_bytes * (_UNSUPPORTED_SHARE if is_unsupported else 1)),
            is_unsupported=is_unsupported,
            disk=disk and disk._asdict(),
        )
        return Parking(outcome)

    async def _group_command(self, *arguments: Any) -> Any:
        try:
            return await self._shard.command(*arguments)
        except StoreUnavailable as error:
            if "NOGROUP" not in str(error):
                raise
        await self._register()  # Redis came back empty
        return await self._shard.command(*arguments)


def _listed(batches: Sequence[QueuedBatch]) -> list[dict[str, object]]:
    return [{"id": batch.id, "items": batch.items} for batch in batches]


def _batches(entries: list[tuple[bytes, dict[bytes, bytes]]]) -> list[QueuedBatch]:
    return [
        QueuedBatch.of(entry_id, int(fields[b"items"]), fields[b"data"])
        for entry_id, fields in entries
        if fields
    ]


Release = Literal["retry", "discard"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ParkedBatch:
    id: str
    destination: str
    signal: Signal
    items: int
    bytes: int  # in Redis
    reason: str
    parked_at: int  # in milliseconds


class Parked:
    """The batches that destinations refused. A `destination` or `signal` of None means any."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards

    async def page(
        self, *, destination: str | None, signal: Signal | None, limit: int, after: bytes | None
    ) -> Page[ParkedBatch]:
        """The latest first."""
        wanted = {"signal": signal, "destination": destination or None, "below": after or b"\xff"}
        replies = await asyncio.gather(
            *(shard.call("list_parked", **wanted, count=limit + 1) for shard in self._shards)
        )
        found = [(row[0], _parse(*row)) for rows in replies for row in rows]
        return Page.first(sorted(found, key=itemgetter(0), reverse=True), limit)

    async def release(
        self,
        action: Release,
        *,
        batch_id: str | None = None,
        destination: str | None = None,
        signal: Signal | None = None,
    ) -> tuple[int, int]:
        """Returns how many batches and items went back to the backlog, or were given up."""
        wanted = {"signal": signal, "destination": destination or None, "id": batch_id or None}
        batches = items = 0
        for shard in self._shards:
            # The first call fixes the time, so a batch that is refused again is not taken twice.
            latest = None
            while True:
                released, held, latest = await shard.call(
                    "release_parked", **wanted, retry=action == "retry", until_ms=latest
                )
                if not released:
                    break
                batches, items = batches + released, items + held
        return batches, items


def _parse(
    member: bytes, signal: bytes, destination: bytes, items: bytes, size: bytes, reason: bytes
) -> ParkedBatch:
    return ParkedBatch(
        id=member[UINT64.size :].decode(),
        destination=destination.decode(),
        signal=Signal(signal.decode()),
        items=int(items),
        bytes=int(size),
        reason=reason.decode(),
        parked_at=UINT64.unpack_from(member)[0],
    )
