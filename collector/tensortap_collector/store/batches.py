"""Finds stored batches through their indexes, and pages through the records in them.

All scores are 0, so members sort as bytes: an 8-byte facet, then a big-endian time, then the rest.
"""

import asyncio
import heapq
import itertools
import struct
from collections import defaultdict
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Sequence,
)
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, TypeVar

import xxhash
import zstandard

from tensortap_collector.analyze.facts import SLICE, Listing
from tensortap_collector.analyze.values import WARNING
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.redaction import redacted
from tensortap_collector.store import scripts
from tensortap_collector.store.shard import HASH_SIZE, Page, Shard

EVERYTHING = bytes(HASH_SIZE)
END_OF_TIME = 2**63
_REDACTED_IN_PLACE = 64 << 10  # more would hold up ingest and the probes

# After the facet: newest, newest - oldest, severity, and a short hash of each part of the source.
_ROW = struct.Struct(">QIB4H")
_PAGE = 256

scripts.define(EVERYTHING=EVERYTHING, ROW_SIZE=HASH_SIZE + _ROW.size)


def facet(dimension: str, value: str = "") -> bytes:
    return xxhash.xxh3_64_digest(f"{dimension}={value}".encode())


def rows_for(listing: Listing) -> Iterator[bytes]:
    """A listing's members, which the batch's id completes."""
    source = listing.source
    row = _ROW.pack(
        listing.newest, listing.newest - listing.oldest, listing.severity, *map(_short, source)
    )
    yield EVERYTHING + row
    yield facet("service", source.service) + row
    yield facet("worker", source.worker) + row
    if source.model:
        yield facet("model", source.model) + row
    if listing.severity >= WARNING:
        yield facet("severe") + row


class Row(NamedTuple):
    newest: int
    oldest: int
    severity: int
    source: Sequence[int]
    batch_id: bytes


def parse_row(member: bytes) -> Row:
    newest, length, severity, *source = _ROW.unpack_from(member)
    return Row(newest, newest - length, severity, source, member[_ROW.size :])


@dataclass(frozen=True, slots=True, kw_only=True)
class Selector:
    """Narrows a search to the batches that may hold a match. None matches anything."""

    service: str | None = None
    worker: str | None = None
    model: str | None = None
    version: str | None = None
    severity: int = 0
    since: int = 0
    trace_id: bytes | None = None

    def narrowest_facet(self) -> bytes:
        if self.worker:
            return facet("worker", self.worker)
        if self.model:
            return facet("model", self.model)
        if self.severity >= WARNING:
            return facet("severe")
        return facet("service", self.service) if self.service else EVERYTHING

    def may_match(self, row: Row) -> bool:
        wanted = (self.service, self.worker, self.model, self.version)
        return row.severity >= self.severity and all(
            value is None or _short(value) == found
            for value, found in zip(wanted, row.source, strict=True)
        )


async def descend(
    shards: Sequence[Shard], key: str, within: bytes, *, below: bytes, since: int = 0
) -> AsyncGenerator[tuple[bytes, Shard], None]:
    """A facet's members in all the shards, without the facet, from the highest under `below`."""
    lowest = b"[" + within + since.to_bytes(8)

    async def page(shard: Shard, under: bytes) -> list[bytes]:
        members: list[bytes] = await shard.command(
            *("ZREVRANGEBYLEX", shard.prefix + key, b"(" + under, lowest, "LIMIT", 0, _PAGE)
        )
        return members

    pages = await asyncio.gather(*(page(shard, within + below) for shard in shards))
    while any(pages):
        # Merge until a full page runs out: its shard may have more that sort next.
        tagged = ([(member, n) for member in members] for n, members in enumerate(pages))
        taken = [0] * len(pages)
        for member, n in heapq.merge(*tagged, reverse=True):
            yield member[len(within) :], shards[n]
            taken[n] += 1
            if taken[n] == len(pages[n]):
                break
        pages = [members[count:] for members, count in zip(pages, taken, strict=True)]
        pages[n] = await page(shards[n], member)


def rows_in(packed: bytes) -> Iterator[Row]:
    """Those of a catalog's entry."""
    size = HASH_SIZE + _ROW.size
    return (parse_row(packed[at + HASH_SIZE : at + size]) for at in range(0, len(packed), size))


def _short(value: str) -> int:
    return xxhash.xxh3_64_intdigest(value.encode()) & 0xFFFF


T = TypeVar("T")

MAX_SEARCH_BATCHES = 500
_ROWS_PER_BATCH = 100  # passing over this many rows counts as searching a batch

# A record's place in a list: its time, its batch's shard and id, and its order in the batch.
_POSITION = struct.Struct(">QHQQQ")

# A batch's place in the order of arrival: its id, its shard and its signal.
_ARRIVAL = struct.Struct(">QQHB")
_SIGNALS = tuple(Signal)
_ARRIVALS_AT_ONCE = 64

_decompress = zstandard.ZstdDecompressor().decompress

lookup_hash = xxhash.xxh3_64_digest


@dataclass(frozen=True, slots=True)
class StoredBatch:
    data: bytes  # the OTLP request
    received: int


@dataclass(frozen=True, slots=True)
class Arrival:
    position: bytes  # these sort by arrival
    signal: Signal
    digest: bytes  # by which the store knows a repeat
    batch: StoredBatch


def shard_for(shards: Sequence[Shard], digest: bytes) -> Shard:
    """The shard of a batch, or of a dedup key, with this hash."""
    return shards[int.from_bytes(digest[:4]) % len(shards)]


def by_shard(shards: Sequence[Shard], keys: Iterable[bytes]) -> list[tuple[Shard, list[bytes]]]:
    """Each shard that some of the keys belong to, with those keys in their order."""
    if len(shards) == 1:
        return [(shards[0], own)] if (own := list(keys)) else []
    found = defaultdict(list)
    for key in keys:
        found[shard_for(shards, key).number].append(key)
    return [(shards[number], own) for number, own in found.items()]


def arrival_position(time: int) -> bytes:
    """Just before what arrived from this Unix microsecond on."""
    return _ARRIVAL.pack(max(time // 1000 - 1, 0), 0, 0, 0)


class BatchReader:
    """Reads stored batches: by trace, by arrival, or through the timeline."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards

    async def of_trace(
        self, trace_id: bytes, *, signal: Signal = Signal.TRACES, start: bytes = b""
    ) -> AsyncGenerator[tuple[bytes, StoredBatch], None]:
        """The batches that may hold records of the trace, oldest first, with their positions."""
        for position, shard, batch_id in await self._find(signal, trace_id):
            if position >= start and (batch := await load(shard, signal, batch_id)):
                yield position, batch

    async def holds(self, digest: bytes) -> bool:
        """Whether adding the batch with this digest would be a repeat."""
        shard = shard_for(self._shards, digest)
        return bool(await shard.command("HEXISTS", f"{shard.prefix}seen", digest))

    async def last_arrival(self) -> bytes:
        """The position of the newest batch."""
        newest = await self._catalog(frozenset(Signal), "XREVRANGE", "+", "-", "COUNT", 1)
        return max((position for position, _ in newest), default=arrival_position(0))

    async def arrivals(
        self, signals: Collection[Signal], *, after: bytes, up_to: bytes
    ) -> AsyncIterator[Arrival]:
        """Whole batches between two positions, oldest first."""
        while True:
            start = "{}-{}".format(*_ARRIVAL.unpack(after))
            # One more, because each stream may begin with an entry that is not after `after`.
            found = await self._catalog(
                signals, "XRANGE", start, "+", "COUNT", _ARRIVALS_AT_ONCE + 1
            )
            wanted = sorted(pair for pair in found if after < pair[0] <= up_to)
            for position, digest in wanted[:_ARRIVALS_AT_ONCE]:
                after = position
                time, sequence, shard, n = _ARRIVAL.unpack(after)
                batch_id = b"%d-%d" % (time, sequence)
                if batch := await load(self._shards[shard], _SIGNALS[n], batch_id):
                    yield Arrival(after, _SIGNALS[n], digest, batch)
            if len(wanted) < _ARRIVALS_AT_ONCE:
                return

    async def _catalog(
        self, signals: Collection[Signal], command: str, *bounds: str | int
    ) -> list[tuple[bytes, bytes]]:
        """The positions and digests in a range of each shard's catalogs."""
        streams = list(itertools.product(self._shards, signals))
        replies = await asyncio.gather(
            *(shard.command(command, f"{shard.prefix}catalog:{s}", *bounds) for shard, s in streams)
        )
        return [
            (_ARRIVAL.pack(*_id_order(id_), shard.number, _SIGNALS.index(s)), fields[b"digest"])
            for (shard, s), entries in zip(streams, replies, strict=True)
            for id_, fields in entries
        ]

    async def search(
        self,
        signal: Signal,
        selector: Selector,
        matches: Callable[[StoredBatch], Iterable[tuple[int, int, T]]],
        *,
        limit: int,
        after: bytes | None,
    ) -> Page[T]:
        """Log records or tensor summaries, newest first.

        `matches` gives a batch's matching records as (time, order, record). Of two at one time,
        the one with the higher order, a signed 64-bit number, comes first.
        """
        after = after or END_OF_TIME.to_bytes(8)
        start = min(int.from_bytes(after[:8].ljust(8, b"\0")), END_OF_TIME)
        found: list[tuple[bytes, T]] = []
        searched: set[tuple[int, bytes]] = set()
        effort, began = 0.0, 0
        async for shard, row in self._rows(signal, selector, start):
            if len(found) > limit and found[limit][0] >= (row.newest + 1).to_bytes(8):
                break
            # Only rows behind the cursor count, so that every page moves it.
            behind = row.newest < start and selector.trace_id is None
            if behind and effort >= MAX_SEARCH_BATCHES and row.newest < began:
                frontier = (row.newest + 1).to_bytes(8)
                page = Page.first([pair for pair in found if pair[0] >= frontier], limit)
                return Page(page.items, page.next or frontier)
            if behind:
                began = began or row.newest
                effort += 1 / _ROWS_PER_BATCH
            if row.oldest > start or (shard.number, row.batch_id) in searched:
                continue
            if selector.trace_id is None and not selector.may_match(row):
                continue
            searched.add((shard.number, row.batch_id))
            effort += behind
            if batch := await load(shard, signal, row.batch_id):
                place = (shard.number, *_id_order(row.batch_id))
                for time, order, record in matches(batch):
                    position = _POSITION.pack(time, *place, order + 2**63)
                    if time >= selector.since and position < after:
                        found.append((position, record))
                found.sort(key=itemgetter(0), reverse=True)
                del found[limit + 1 :]
        return Page.first(found, limit)

    async def _rows(
        self, signal: Signal, selector: Selector, start: int
    ) -> AsyncIterator[tuple[Shard, Row]]:
        if selector.trace_id is not None:
            for _, shard, batch_id in await self._find(signal, selector.trace_id):
                yield shard, Row(END_OF_TIME, 0, 0, (), batch_id)
            return
        async for member, shard in descend(
            self._shards,
            f"timeline:{signal}",
            selector.narrowest_facet(),
            below=((start // SLICE + 1) * SLICE).to_bytes(8),
            since=selector.since,
        ):
            yield shard, parse_row(member)

    async def _find(self, signal: Signal, trace_id: bytes) -> list[tuple[bytes, Shard, bytes]]:
        """Positions, shards and ids, oldest first. Some may have been trimmed."""
        replies = await asyncio.gather(
            *(
                shard.call("find_lookups", signal=signal, hash=lookup_hash(trace_id))
                for shard in self._shards
            )
        )
        found = [
            (_ARRIVAL.pack(*_id_order(batch_id), shard.number, 0), shard, batch_id)
            for shard, segments in zip(self._shards, replies, strict=True)
            for batch_id in b" ".join(segments).split()
        ]
        return sorted(found, key=itemgetter(0))


async def load(shard: Shard, signal: Signal, batch_id: bytes) -> StoredBatch | None:
    for _, fields in await shard.command(
        "XRANGE", f"{shard.prefix}batches:{signal}", batch_id, batch_id
    ):
        data = _decompress(fields[b"data"])  # An earlier version stored it as it came.
        if len(data) <= _REDACTED_IN_PLACE:
            data = redacted(data, signal.request_type)
        else:
            data = await asyncio.to_thread(redacted, data, signal.request_type)
        return StoredBatch(data, int(fields[b"received"]))
    return None


def _id_order(batch_id: bytes) -> tuple[int, ...]:
    return tuple(map(int, batch_id.split(b"-")))
