"""Sorted sets that list things by time, for everything and for each service, worker or model.

All scores are 0, so members sort as bytes: an 8-byte facet, then a big-endian time, then the rest.
"""

import asyncio
import heapq
import struct
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from tensortap_collector.analyze.facts import Listing
from tensortap_collector.analyze.logs import WARNING
from tensortap_collector.store.shard import Shard

EVERYTHING = bytes(8)
END_OF_TIME = 2**63

# After the facet: newest, newest - oldest, severity, and a short hash of each part of the source.
_ROW = struct.Struct(">QIB4H")
_PAGE = 256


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
) -> AsyncIterator[tuple[bytes, Shard]]:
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


def _short(value: str) -> int:
    return xxhash.xxh3_64_intdigest(value.encode()) & 0xFFFF
