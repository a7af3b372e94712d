"""The workers and models that heartbeats and batches have shown."""

import asyncio
import functools
import json
import math
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypedDict

from tensortap_collector.analyze.census import Census, LiveWorker, take_census
from tensortap_collector.analyze.facts import Facts, HeldModel, Inventory, Source
from tensortap_collector.analyze.shared_settings import ConfiguredWorker
from tensortap_collector.otlp.redaction import read_redacted
from tensortap_collector.store import scripts
from tensortap_collector.store.digests import UNUSED_SECONDS, Configurations, ParameterLists
from tensortap_collector.store.heartbeats import (
    REPORT_SECONDS,
    Coordination,
    HeartbeatHeader,
    HeartbeatStore,
    State,
    StoredHeartbeat,
    latest,
    members_of,
    name_of,
)
from tensortap_collector.store.live_settings import LiveSettings
from tensortap_collector.store.paces import Paces
from tensortap_collector.store.releases import KEPT_SECONDS, Releases
from tensortap_collector.store.shard import Page, Retention, Shard
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker

# A worker that has missed so many repeats of its inventory is taken for dead.
_SILENCE = 5 * names.INVENTORY_SECONDS * 10**6
_INVENTORY_TIMES = struct.Struct(">QQ")  # an inventory's own, and its arrival's
_COUNTS_SECONDS = 10
_CHUNK = 1000
_ENDED_IN_CENSUS = 500

# Shares of a shard's bytes.
_HEARTBEATS = 0.15
_PARAMETERS = 0.04
_CONFIGURATIONS = 0.02
_REPORTS = 0.01
_RELEASES = 0.02
_PACES = 0.01

_DEFAULT_RETENTION = Retention()

scripts.define(INVENTORY_TIMES=_INVENTORY_TIMES)


@dataclass(frozen=True, slots=True)
class SeenWorker:
    """A worker that has sent a batch or a heartbeat."""

    worker: Worker
    last_seen: int
    latest: StoredHeartbeat | None  # None for one that sends no heartbeats


@dataclass(frozen=True, slots=True)
class Location:
    """A model on one worker."""

    worker: Worker
    model: HeldModel
    last_seen: int
    latest: StoredHeartbeat | None


@dataclass(frozen=True, slots=True)
class SeenModel:
    """One version of a service's model, with the workers that hold it."""

    service: str
    name: str
    version: str
    locations: Sequence[Location]


class Updates(TypedDict):
    """What batches show of the fleet, for `record_fleet` in lua/fleet.lua."""

    workers: dict[bytes, bytes]
    models: list[str]
    inventories: list[dict[str, bytes]]


def updates_of(facts: Facts) -> Updates:
    return {
        "workers": {name_of(one.service, one.id): one.SerializeToString() for one in facts.workers},
        "models": list(map(_model_member, facts.models)),
        "inventories": [
            {"worker": name_of(one.service, one.worker), "record": _pack(one, facts.received)}
            for one in facts.inventories
        ],
    }


def joined_updates(updates: Sequence[Updates]) -> Updates:
    return {
        "workers": {name: record for one in updates for name, record in one["workers"].items()},
        "models": list({model for one in updates for model in one["models"]}),
        "inventories": [inventory for one in updates for inventory in one["inventories"]],
    }


@functools.lru_cache(maxsize=8192)
def _model_member(source: Source) -> str:
    return json.dumps([source.service, source.model, source.version, source.worker])


def _pack(inventory: Inventory, received: int) -> bytes:
    models = json.dumps([model._asdict() for model in inventory.models])
    return _INVENTORY_TIMES.pack(inventory.time, received) + models.encode()


class Fleet:
    """Joins heartbeats with what batches show, and holds the fleet's other stores."""

    def __init__(self, shards: Sequence[Shard], retention: Retention = _DEFAULT_RETENTION) -> None:
        self._shards = shards
        self._max_age = retention.max_age
        self._budget = retention.max_bytes // len(shards)
        self._counts: dict[str, tuple[float, Census]] = {}
        self._counting = asyncio.Lock()
        self.configurations = Configurations(shards, int(self._budget * _CONFIGURATIONS))
        self.heartbeats = HeartbeatStore(
            shards, int(self._budget * _HEARTBEATS), self.configurations
        )
        self.parameters = ParameterLists(shards, int(self._budget * _PARAMETERS))
        self.coordination = Coordination(shards, int(self._budget * _REPORTS))
        self.releases = Releases(
            shards, int(self._budget * _RELEASES), self.heartbeats, self.parameters
        )
        self.paces = Paces(shards[0], int(self._budget * _PACES))
        self.settings = LiveSettings(shards[0])

    async def workers(
        self,
        *,
        service: str | None,
        worker: str | None = None,
        states: Collection[State] = (),
        limit: int,
        after: bytes | None,
    ) -> Page[SeenWorker]:
        if service and worker:
            batches = await self._last_batch(name_of(service, worker))
        else:
            batches = await self._latest("workers", service)
        headers = latest(await self.heartbeats.headers(service, worker))
        members = batches.keys() | headers.keys()
        if states:
            members = {member for member, header in headers.items() if header.state in states}
        if worker:
            members = {member for member in members if json.loads(member)[1] == worker}
        page = Page.first([(at, at) for at in sorted(members) if at > (after or b"")], limit)
        found = await self._describe(page.items, batches, headers)
        return Page([found[member] for member in page.items if member in found], page.next)

    async def everyone(self) -> list[tuple[SeenWorker, Sequence[HeldModel]]]:
        """What `workers` and `models` say of the whole fleet, in their order, in one reading."""
        batches = await self._latest("workers", None)
        headers = latest(await self.heartbeats.headers())
        found = await self._describe(batches.keys() | headers.keys(), batches, headers)
        holdings = defaultdict(list)
        for member, held, _ in await self._holdings(None, headers, found):
            holdings[member].append(held)
        return [
            (found[member], sorted(holdings[member], key=lambda held: (held.name, held.version)))
            for member in sorted(found)
        ]

    async def census(self, service: str) -> Census:
        """The service's live workers, as they were at most ten seconds ago.

        One that sends no heartbeats is live for five minutes after a batch.
        """
        async with self._counting:
            now = time.monotonic()
            self._counts = {name: kept for name, kept in self._counts.items() if kept[0] > now}
            if service not in self._counts:
                counts = await self._count(service)
                # Only what was dear to count is kept for long, so a small fleet's is never stale.
                done = time.monotonic()
                self._counts[service] = (done + min(20 * (done - now), _COUNTS_SECONDS), counts)
            return self._counts[service][1]

    async def trim(self) -> None:
        """Applies the retention to what heartbeats left. `Store.trim` does the rest."""

        def limits(seconds: float, share: float, *, spare_seconds: int = 0) -> dict[str, int]:
            return {
                "max_age_ms": int(seconds * 1000),
                "max_bytes": int(self._budget * share),
                "spare_ms": spare_seconds * 1000,
            }

        # Twice: processes that have only just ended are what people look for, so they go last.
        processes = [
            limits(self._max_age, _HEARTBEATS * 0.7, spare_seconds=600),
            limits(self._max_age, _HEARTBEATS * 0.9),
        ]
        caches = {
            "parameters": limits(UNUSED_SECONDS, _PARAMETERS * 0.8),
            # One that is in use is renewed only every few heartbeats.
            "configurations": limits(max(self._max_age, UNUSED_SECONDS), _CONFIGURATIONS * 0.8),
            "releases": limits(KEPT_SECONDS, _RELEASES * 0.8),
            "paces": limits(UNUSED_SECONDS, _PACES),
            "reports": limits(REPORT_SECONDS, _REPORTS * 0.6),
        }
        for shard in self._shards:
            while await shard.call(
                "trim_heartbeats", process_limits=processes, cache_limits=caches
            ):
                pass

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
        headers = latest(await self.heartbeats.headers(service))
        for member, held, seen in await self._holdings(service, headers, {}):
            owner, holder = json.loads(member)
            if model in (None, held.name) and worker in (None, holder):
                at = json.dumps([owner, held.name, held.version]).encode()
                places[at].append((member, held, seen))
        page = Page.first([(at, at) for at in sorted(places) if at > (after or b"")], limit)
        members = {member for at in page.items for member, _, _ in places[at]}
        described = await self._describe(members, await self._latest("workers", service), headers)

        def locate(member: bytes, held: HeldModel, seen: int) -> Location:
            if known := described.get(member):
                return Location(known.worker, held, seen, known.latest)
            return Location(Worker(id=json.loads(member)[1]), held, seen, None)

        found = []
        for at in page.items:
            locations = [locate(*place) for place in sorted(places[at], key=lambda one: one[0])]
            owner, name, version = json.loads(at)
            found.append(SeenModel(owner, name, version, locations))
        return Page(found, page.next)

    async def _count(self, service: str) -> Census:
        batches = await self._latest("workers", service)
        processes = await self.heartbeats.headers(service)
        headers = latest(processes)
        recent = time.time_ns() // 1000 - _SILENCE
        members = {member for member, header in headers.items() if header.state is State.LIVE}
        members |= {one for one, (seen, _) in batches.items() if seen > recent} - headers.keys()
        found = await self._describe(members, batches, headers)
        versions = defaultdict(set)
        for member, held, _ in await self._holdings(service, headers, found):
            versions[member].add(held.version)
        census = take_census(
            LiveWorker(seen.worker, versions[one], steps_a_second(seen.latest))
            for one, seen in found.items()
        )
        # An issue may have ended its workers, and those that ended without it speak against it.
        ended = sorted(
            (one for one in processes if one.state is not State.LIVE), key=attrgetter("seen")
        )
        heard = [seen.latest for seen in found.values() if seen.latest]
        heard += await self.heartbeats.details(ended[-_ENDED_IN_CENSUS:])
        return census._replace(configured=list(map(_configured, heard)))

    async def _holdings(
        self,
        service: str | None,
        headers: Mapping[bytes, HeartbeatHeader],
        described: Mapping[bytes, SeenWorker],  # whose heartbeats need not be read again
    ) -> list[tuple[bytes, HeldModel, int]]:
        """Each worker with each of its models, and when that was last heard."""
        start = members_of(service)
        inventories: dict[bytes, bytes] = {}
        calls = (one.command("HGETALL", f"{one.prefix}workers:inventories") for one in self._shards)
        for reply in await asyncio.gather(*calls):
            for member, record in reply.items():
                if member.startswith(start):
                    inventories[member] = max(record, inventories.get(member, record))
        found, now = [], time.time_ns() // 1000
        for member, record in inventories.items():
            _, received = _INVENTORY_TIMES.unpack_from(record)
            if now - received < _SILENCE:
                models = json.loads(record[_INVENTORY_TIMES.size :].decode())
                found += [(member, _held(fields), received) for fields in models]
        # Without an inventory a heartbeat has to do, and for other SDKs a model's mention.
        unlisted = [
            member
            for member, header in headers.items()
            if header.state is State.LIVE and member not in inventories
        ]
        listed = set(inventories)
        unread = [member for member in unlisted if member not in described]
        known = {**described, **await self._describe(unread, {}, headers)}
        for member in unlisted:
            if member not in known or not (stored := known[member].latest):
                continue
            for name, version in {(one.name, one.version) for one in stored.heartbeat.models}:
                found.append((member, HeldModel(name, version), stored.header.seen * 1000))
                listed.add(member)
        for mention, (seen, _) in (await self._latest("models", service)).items():
            owner, name, version, worker = json.loads(mention.decode())
            if (member := name_of(owner, worker)) not in listed:
                found.append((member, HeldModel(name, version), seen))
        gone = {one for one, header in headers.items() if header.state is State.VANISHED}
        return [holding for holding in found if holding[0] not in gone]

    async def _describe(
        self,
        members: Collection[bytes],
        batches: Mapping[bytes, tuple[int, int]],
        headers: Mapping[bytes, HeartbeatHeader],
    ) -> dict[bytes, SeenWorker]:
        """Leaves out a worker that has been trimmed in between."""
        found = {}
        heard = {headers[member]: member for member in members if member in headers}
        for stored in await self.heartbeats.details(heard):
            member = heard[stored.header]
            # Not its last batch's time: the record of a worker's vanishing is in its name.
            found[member] = SeenWorker(stored.worker, stored.header.seen * 1000, stored)
        by_shard = defaultdict(list)
        for member in members:
            if member in batches and member not in found:
                by_shard[batches[member][1]].append(member)
        for number, wanted in by_shard.items():
            shard = self._shards[number]
            for start in range(0, len(wanted), _CHUNK):
                chunk = wanted[start : start + _CHUNK]
                records = await shard.command("HMGET", f"{shard.prefix}workers:records", *chunk)
                for member, record in zip(chunk, records, strict=True):
                    if record:
                        worker = read_redacted(record, Worker)
                        found[member] = SeenWorker(worker, batches[member][0], None)
        return found

    async def _last_batch(self, member: bytes) -> dict[bytes, tuple[int, int]]:
        """`_latest` for one worker."""
        calls = (one.command("ZSCORE", f"{one.prefix}workers", member) for one in self._shards)
        scores = enumerate(await asyncio.gather(*calls))
        seen = [(int(score) * 1000, number) for number, score in scores if score is not None]
        return {member: max(seen)} if seen else {}

    async def _latest(self, key: str, service: str | None) -> dict[bytes, tuple[int, int]]:
        """Each member's latest time, and the shard that saw it then."""
        start = members_of(service)
        replies = await asyncio.gather(
            *(one.command("ZRANGE", one.prefix + key, 0, -1, "WITHSCORES") for one in self._shards)
        )
        found: dict[bytes, tuple[int, int]] = {}
        for number, reply in enumerate(replies):
            for member, milliseconds in zip(reply[::2], reply[1::2], strict=True):
                if member.startswith(start):
                    seen = (int(milliseconds) * 1000, number)
                    found[member] = max(seen, found.get(member, seen))
        return found


def _held(fields: Mapping[str, Any]) -> HeldModel:
    """A newer collector may have stored more fields."""
    return HeldModel(**{name: fields[name] for name in HeldModel._fields if name in fields})


def _configured(stored: StoredHeartbeat) -> ConfiguredWorker:
    header = stored.header
    return ConfiguredWorker(
        worker=stored.worker,
        models=[model.name for model in stored.heartbeat.models],
        settings=stored.settings(),
        pace=steps_a_second(stored),
        started=header.started,
        ended=math.inf if header.state is State.LIVE else header.seen * 1000,
    )


def steps_a_second(stored: StoredHeartbeat | None) -> float:
    """NaN without heartbeats. A first minute says too little to count for more."""
    if stored is None:
        return math.nan
    return stored.heartbeat.steps / max(stored.header.seen / 1e3 - stored.header.started / 1e6, 60)
