"""What collectors share to patrol the fleet: who is up, who patrols, and what has been reported."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import xxhash

from tensortap_collector.store.heartbeats import shard_of
from tensortap_collector.store.shard import Shard, StoreFull

REPORT_SECONDS = 3600  # for which a report is remembered after it was last made


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckIn:
    """Times are Redis's, in milliseconds."""

    now: int
    leads: bool
    up_since: Mapping[str, int]  # the collectors that are up, and from when without a lapse


class PatrolBook:
    def __init__(self, shards: Sequence[Shard], limit: int) -> None:
        self._shards = shards
        self._limit = limit

    async def check_in(self, collector: str, *, lapse: int, disturbed: bool) -> CheckIn:
        """A collector that does not call again within `lapse` ms has been away.

        `disturbed` says that it has had to turn heartbeats away since its last call.
        """
        now, leads, fields = await self._shards[0].call(
            "check_in", collector=collector, lapse_ms=lapse, disturbed=disturbed
        )
        up_since = {}
        for name, times in zip(fields[::2], fields[1::2], strict=True):
            since, last, allowed, *_ = map(int, times.split())
            if now - last <= allowed:
                up_since[name.decode()] = since
        return CheckIn(now=now, leads=bool(leads), up_since=up_since)

    async def report_once(
        self, key: str, payload: bytes, send: Callable[[bytes], Awaitable[object]]
    ) -> None:
        """Sends the first payload that any collector gave for `key`, unless that has been done.

        After a crash half-way the same bytes are sent again, and the store drops the repeat.
        """
        field = xxhash.xxh3_128_hexdigest(key.encode()).encode()
        shard = shard_of(self._shards, field)
        size = await shard.call(
            "keep_cache_entry", cache="reports", field=field, value=payload, max_bytes=self._limit
        )
        if size == b"full":
            raise StoreFull("there is no room for another report: raise retention_bytes")
        if size and (first := await shard.command("HGET", f"{shard.prefix}reports", field)):
            await send(first)
            await shard.call("empty_cache_entry", cache="reports", field=field)
