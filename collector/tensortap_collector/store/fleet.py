"""Reads the workers and models that batches have shown."""

import asyncio
import json
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensortap_collector.analyze.facts import HeldModel, Inventory
from tensortap_collector.store.page import Page
from tensortap_collector.store.shard import Shard
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

# A worker that has missed so many repeats of its inventory is taken for dead.
_SILENCE = 5 * names.INVENTORY_SECONDS * 10**6
_TIMES = struct.Struct(">QQ")  # an inventory's own, and its arrival's


@dataclass(frozen=True, slots=True)
class SeenWorker:
    worker: Worker
    last_seen: int


@dataclass(frozen=True, slots=True)
class Location:
    worker: Worker
    model: HeldModel
    last_seen: int


@dataclass(frozen=True, slots=True)
class SeenModel:
    service: str
    name: str
    version: str
    locations: Sequence[Location]


def pack_inventory(inventory: Inventory, received: int) -> bytes:
    models = json.dumps([model._asdict() for model in inventory.models])
    return _TIMES.pack(inventory.time, received) + models.encode()


class FleetReader:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards

    async def workers(
        self, *, service: str | None, limit: int, after: bytes | None
    ) -> Page[SeenWorker]:
        latest = await self._latest("workers", service)
        members = sorted(member for member in latest if member > (after or b""))[: limit + 1]
        found = await self._records(members[:limit], latest)
        return Page(
            [SeenWorker(found[one], latest[one][0]) for one in members[:limit] if one in found],
            members[limit - 1] if len(members) > limit else None,
        )

    async def models(
        self,
        *,
        service: str | None,
        model: str | None,
        worker: str | None,
        limit: int,
        after: bytes | None,
    ) -> Page[SeenModel]:
        places: defaultdict[bytes, list[tuple[bytes, HeldModel, int]]] = defaultdict(list)
        for member, held, seen in await self._holdings(service):
            owner, holder = json.loads(member)
            if model in (None, held.name) and worker in (None, holder):
                at = json.dumps([owner, held.name, held.version]).encode()
                places[at].append((member, held, seen))
        page = Page.first([(at, at) for at in sorted(places) if at > (after or b"")], limit)
        members = {member for at in page.items for member, _, _ in places[at]}
        latest = await self._latest("workers", service)
        workers = await self._records(members & latest.keys(), latest)
        found = []
        for at in page.items:
            locations = [
                Location(workers.get(member) or Worker(id=json.loads(member)[1]), held, seen)
                for member, held, seen in sorted(places[at], key=lambda place: place[0])
            ]
            owner, name, version = json.loads(at)
            found.append(SeenModel(owner, name, version, locations))
        return Page(found, page.next)

    async def _holdings(self, service: str | None) -> list[tuple[bytes, HeldModel, int]]:
        """Each worker with each of its models, and when that was last heard."""
        inventories: dict[bytes, bytes] = {}
        for reply in await asyncio.gather(*(shard.run("inventories") for shard in self._shards)):
            for member, record in zip(reply[::2], reply[1::2], strict=True):
                if member.startswith(_start(service)):
                    inventories[member] = max(record, inventories.get(member, record))
        found, now = [], time.time_ns() // 1000
        for member, record in inventories.items():
            _, received = _TIMES.unpack_from(record)
            if now - received < _SILENCE:
                models = json.loads(record[_TIMES.size :])
                found += [(member, _held(fields), received) for fields in models]
        # Other SDKs send no inventory, so for their workers a model's mention has to do.
        for mention, (seen, _) in (await self._latest("models", service)).items():
            owner, name, version, worker = json.loads(mention)
            if (member := json.dumps([owner, worker]).encode()) not in inventories:
                found.append((member, HeldModel(name, version), seen))
        return found

    async def _records(
        self, members: Iterable[bytes], latest: Mapping[bytes, tuple[int, int]]
    ) -> dict[bytes, Worker]:
        by_shard = defaultdict(list)
        for member in members:
            by_shard[latest[member][1]].append(member)
        found = {}
        for number, wanted in by_shard.items():
            shard = self._shards[number]
            records = await shard.command("HMGET", f"{shard.prefix}workers:records", *wanted)
            for member, record in zip(wanted, records, strict=True):
                if record:  # unless it was trimmed in between
                    found[member] = Worker.FromString(record)
        return found

    async def _latest(self, key: str, service: str | None) -> dict[bytes, tuple[int, int]]:
        """Each member's latest time, and the shard that saw it then."""
        start = _start(service)
        replies = await asyncio.gather(*(shard.run("fleet", key) for shard in self._shards))
        latest: dict[bytes, tuple[int, int]] = {}
        for number, reply in enumerate(replies):
            for member, milliseconds in zip(reply[::2], reply[1::2], strict=True):
                if member.startswith(start):
                    seen = (int(milliseconds) * 1000, number)
                    latest[member] = max(seen, latest.get(member, seen))
        return latest


def _start(service: str | None) -> bytes:
    """Members are JSON arrays that begin with the service."""
    return json.dumps([service]).encode()[:-1] if service else b""


def _held(fields: Mapping[str, Any]) -> HeldModel:
    """A newer collector may have stored more fields."""
    return HeldModel(**{name: fields[name] for name in HeldModel._fields if name in fields})
