"""Reads the workers and models that batches have shown."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensortap_collector.store.page import Page
from tensortap_collector.store.shard import Shard
from tensortap_proto.stored_pb2 import Worker


@dataclass(frozen=True, slots=True)
class SeenWorker:
    worker: Worker
    last_seen: int


@dataclass(frozen=True, slots=True)
class SeenModel:
    service: str
    name: str
    version: str
    workers: int
    last_seen: int


class FleetReader:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards

    async def workers(
        self, *, service: str | None, limit: int, after: bytes | None
    ) -> Page[SeenWorker]:
        latest = await self._latest("workers", service)
        members = sorted(member for member in latest if member > (after or b""))[: limit + 1]
        by_shard = defaultdict(list)
        for member in members:
            by_shard[latest[member][1]].append(member)
        found = {}
        for number, wanted in by_shard.items():
            shard = self._shards[number]
            records = await shard.command("HMGET", f"{shard.prefix}workers:records", *wanted)
            for member, record in zip(wanted, records, strict=True):
                if record:  # unless it was trimmed in between
                    found[member] = SeenWorker(Worker.FromString(record), latest[member][0])
        return Page(
            [found[member] for member in members[:limit] if member in found],
            members[limit - 1] if len(members) > limit else None,
        )

    async def models(
        self, *, service: str | None, limit: int, after: bytes | None
    ) -> Page[SeenModel]:
        times: dict[tuple[str, str, str], list[int]] = defaultdict(list)
        for member, (time, _) in (await self._latest("models", service)).items():
            owner, name, version, _ = json.loads(member)
            times[owner, name, version].append(time)
        found = {
            json.dumps(model).encode(): SeenModel(*model, len(seen), max(seen))
            for model, seen in times.items()
        }
        return Page.first([(at, found[at]) for at in sorted(found) if at > (after or b"")], limit)

    async def _latest(self, key: str, service: str | None) -> dict[bytes, tuple[int, int]]:
        """Each member's latest time, and the shard that saw it then."""
        # Members are JSON arrays that begin with the service.
        start = json.dumps([service]).encode()[:-1] if service else b""
        replies = await asyncio.gather(*(shard.run("fleet", key) for shard in self._shards))
        latest: dict[bytes, tuple[int, int]] = {}
        for number, reply in enumerate(replies):
            for member, milliseconds in zip(reply[::2], reply[1::2], strict=True):
                if member.startswith(start):
                    seen = (int(milliseconds) * 1000, number)
                    latest[member] = max(seen, latest.get(member, seen))
        return latest
