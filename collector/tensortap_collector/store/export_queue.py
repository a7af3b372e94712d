"""What one destination has yet to receive of one signal, in one shard."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import zstandard

from tensortap_collector.batch import Signal
from tensortap_collector.store.connection import SOCKET_TIMEOUT
from tensortap_collector.store.errors import StoreUnavailable
from tensortap_collector.store.shard import Shard

# Every collector reads under one name. Batches are reclaimed by idle time alone, so separate
# names would only pile up in Redis as collectors come and go.
_CONSUMER = "collector"

_decompress = zstandard.ZstdDecompressor().decompress


@dataclass(frozen=True, slots=True)
class QueuedBatch:
    id: bytes
    items: int  # spans, log records or data points
    size: int  # of data()
    compressed: bytes = field(repr=False)

    def data(self) -> bytes:
        """The OTLP request as it was received. Requests of one signal merge by concatenation."""
        return _decompress(self.compressed)


class ExportQueue:
    """At least once: a batch that was read stays stored until it is acknowledged.

    Every call may raise StoreUnavailable, and may then be repeated.
    """

    def __init__(
        self,
        shard: Shard,
        destination: str,
        signal: Signal,
        register: Callable[[], Awaitable[None]],
    ) -> None:
        self.destination = destination
        self.signal = signal
        self._shard = shard
        self._register = register
        self._stream = f"{shard.prefix}batches:{signal}"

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
        """Takes batches that were read but neither acknowledged nor held for `idle` seconds."""
        start = b"0-0"
        while True:
            start, entries, *_ = await self._group_command(
                *("XAUTOCLAIM", self._stream, self.destination, _CONSUMER),
                *(int(idle * 1000), start, "COUNT", count),
            )
            if entries or start == b"0-0":
                return _batches(entries)

    async def hold(self, batches: Sequence[QueuedBatch]) -> None:
        """Restarts the idle time of batches still being sent, so that nobody reclaims them."""
        if batches:
            await self._shard.run(
                "hold", self.signal, self.destination, _CONSUMER, *(batch.id for batch in batches)
            )

    async def acknowledge(self, batches: Sequence[QueuedBatch], *, lost: int = 0) -> None:
        """Releases batches for trimming, counting `lost` of their items as refused for good.

        Repeating the call counts nothing twice.
        """
        pairs = (value for batch in batches for value in (batch.id, batch.items))
        await self._shard.run("acknowledge", self.signal, self.destination, lost, *pairs)

    async def _group_command(self, *arguments: Any) -> Any:
        try:
            return await self._shard.command(*arguments)
        except StoreUnavailable as error:
            if "NOGROUP" not in str(error):
                raise
        await self._register()  # Redis came back empty
        return await self._shard.command(*arguments)


def _batches(entries: list[tuple[bytes, dict[bytes, bytes]]]) -> list[QueuedBatch]:
    return [
        QueuedBatch(
            entry_id,
            int(fields[b"items"]),
            zstandard.frame_content_size(fields[b"data"]),
            fields[b"data"],
        )
        for entry_id, fields in entries
        if fields
    ]
