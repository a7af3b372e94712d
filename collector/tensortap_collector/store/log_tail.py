"""Reads log batches in the order of their arrival, so that no record is too late to be followed."""

import asyncio
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store.batches import Selector, StoredBatch, load, rows_in
from tensortap_collector.store.shard import Shard

# One for each shard: the id of the last batch that was passed, and the records up to its end.
_MARK = struct.Struct(">QIQ")
_BATCHES = 500  # looked at in one call
_BYTES = 1 << 20  # read in one call, but for a last batch of each shard


@dataclass(frozen=True, slots=True)
class Arrived:
    batches: Sequence[StoredBatch]  # oldest first
    position: bytes
    has_more: bool = False
    missed: int = 0  # records, matching or not, that were trimmed before they were read


class LogTail:
    """Reads on from a position, which has a mark for each shard, since their clocks may differ."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards

    def is_position(self, position: bytes) -> bool:
        return len(position) == _MARK.size * len(self._shards)

    async def end(self) -> bytes:
        calls = (shard.call("read_log_catalog", after=None, count=1) for shard in self._shards)
        return b"".join(
            _mark(entries[0][0] if entries else b"0-0", stored)
            for stored, _, entries in await asyncio.gather(*calls)
        )

    async def after(self, position: bytes, selector: Selector) -> Arrived:
        """The next batches that may hold a match."""
        marks = zip(self._shards, _MARK.iter_unpack(position), strict=True)
        parts = await asyncio.gather(*(self._read(s, selector, *mark) for s, mark in marks))
        return Arrived(
            sorted((batch for part in parts for batch in part.batches), key=lambda b: b.received),
            b"".join(part.position for part in parts),
            any(part.has_more for part in parts),
            sum(part.missed for part in parts),
        )

    async def _read(
        self, shard: Shard, selector: Selector, time: int, sequence: int, passed: int
    ) -> Arrived:
        last, count = b"%d-%d" % (time, sequence), _BATCHES // len(self._shards) + 1
        stored, trimmed, entries = await shard.call("read_log_catalog", after=last, count=count)
        missed, passed = max(trimmed - passed, 0), min(max(passed, trimmed), stored)
        found, room = [], _BYTES // len(self._shards)
        for last, items, rows in entries:
            passed += items
            if any(map(selector.may_match, rows_in(rows))):
                if (batch := await load(shard, Signal.LOGS, last)) is None:
                    missed += items
                    continue
                found.append(batch)
                if (room := room - len(batch.data)) < 0:
                    break
        return Arrived(found, _mark(last, passed), room < 0 or len(entries) == count, missed)


def _mark(batch_id: bytes, passed: int) -> bytes:
    return _MARK.pack(*map(int, batch_id.split(b"-")), passed)
