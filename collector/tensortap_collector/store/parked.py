"""Batches that a destination refused for good, kept until someone retries or discards them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal

from tensortap_collector.batch import Signal
from tensortap_collector.store.page import Page
from tensortap_collector.store.shard import Argument, Shard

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
    """A `destination` or `signal` of None stands for any."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards

    async def page(
        self, *, destination: str | None, signal: Signal | None, limit: int, after: bytes | None
    ) -> Page[ParkedBatch]:
        """The latest first."""
        arguments = (signal or "", destination or "", after or b"\xff", limit + 1)
        replies = await asyncio.gather(*(s.run("parked_list", *arguments) for s in self._shards))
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
        arguments = (signal or "", destination or "", batch_id or "", action)
        batches = items = 0
        for shard in self._shards:
            # The first call fixes the time, so a batch that is refused again is not taken twice.
            latest: Argument = ""
            while True:
                released, held, latest = await shard.run("parked_release", *arguments, latest)
                if not released:
                    break
                batches, items = batches + released, items + held
        return batches, items


def _parse(
    member: bytes, signal: bytes, destination: bytes, items: bytes, size: bytes, reason: bytes
) -> ParkedBatch:
    return ParkedBatch(
        id=member[8:].decode(),
        destination=destination.decode(),
        signal=Signal(signal.decode()),
        items=int(items),
        bytes=int(size),
        reason=reason.decode(),
        parked_at=int.from_bytes(member[:8]),
    )
