"""Keeps what a few replicas of each release last said, so that it outlives its workers."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import zstandard

from tensortap_collector.analyze.releases import (
    Member,
    Release,
    ReleaseKey,
    updated,
    worth_keeping,
)
from tensortap_collector.store.digests import ParameterLists
from tensortap_collector.store.heartbeats import (
    HeartbeatHeader,
    HeartbeatStore,
    State,
    StoredHeartbeat,
)
from tensortap_collector.store.shard import Shard, shard_of
from tensortap_proto.fleet_pb2 import Check, Heartbeat, Weights
from tensortap_proto.stored_pb2 import KeptRelease

KEPT_SECONDS = 7 * 86400  # after its last worker was heard

_MAX_RELEASES = 16  # of one model of a service
_JUST_ENDED_MS = 120_000  # By then the fleet checks have seen a process's last heartbeat.
_RENEW_SECONDS = 600  # the lists of checksums, which go after an hour without a worker


class Releases:
    """The kept releases, within `limit` bytes a shard. The collector that checks writes them."""

    def __init__(
        self, shards: Sequence[Shard], limit: int, heartbeats: HeartbeatStore, lists: ParameterLists
    ) -> None:
        self._shards, self._limit = shards, limit
        self._heartbeats, self._lists = heartbeats, lists
        self._decoded: dict[ReleaseKey, tuple[int, Release]] = {}  # with when each was written

    async def read(self, *, service: str | None = None, model: str | None = None) -> list[Release]:
        """As of now: what is kept, with the latest heartbeats. The oldest first."""
        headers = await self._heartbeats.headers(service)
        live = await self._heartbeats.live(service, layers=True)
        heard = await self._heard(live, headers, await self._shards[0].now_ms())
        kept = await self._kept(
            lambda key: service in (None, key.service) and model in (None, key.model)
        )
        own = [one for one in heard if model in (None, one.model.name)]
        return await asyncio.to_thread(updated, kept, own)

    async def keep_up(
        self, live: Iterable[StoredHeartbeat], headers: Iterable[HeartbeatHeader], now: int
    ) -> list[Release]:
        """Writes what is new, and returns all releases of the models that have been heard of."""
        heard = await self._heard(live, headers, now)
        models = {(one.worker.service, one.model.name) for one in heard}
        kept = await self._kept(lambda key: key[:2] in models)
        releases = await asyncio.to_thread(updated, kept, heard)
        written = {one.key: one.seen for one in kept}
        for release in releases:
            if release.seen > written.get(release.key, 0):
                await self._write(release)
            elif not release.live:
                for digest in {one.model.weights.digest for one in release.members} - {0}:
                    await self._lists.offer(Weights(digest=digest), trust_seconds=_RENEW_SECONDS)
        return releases

    async def all_keys(self) -> set[ReleaseKey]:
        """Those that are kept, and those of live workers."""
        live = await self._heartbeats.live()
        heard = {ReleaseKey.of(one.worker, model) for one in live for model in one.heartbeat.models}
        return heard | (await self._written()).keys()

    async def _written(self) -> dict[ReleaseKey, int]:
        """Those that are kept, and when each was written."""
        calls = (
            shard.command("ZRANGE", f"{shard.prefix}releases:used", 0, -1, "WITHSCORES")
            for shard in self._shards
        )
        return {
            ReleaseKey(*json.loads(field)): int(written)
            for reply in await asyncio.gather(*calls)
            for field, written in zip(reply[::2], reply[1::2], strict=True)
        }

    async def _heard(
        self, live: Iterable[StoredHeartbeat], headers: Iterable[HeartbeatHeader], now: int
    ) -> list[Member]:
        ended = await self._heartbeats.details(
            one
            for one in headers
            if one.state is not State.LIVE and now - one.seen < _JUST_ENDED_MS
        )
        everyone = [*ended, *live]
        return await asyncio.to_thread(lambda: [m for one in everyone for m in _members(one)])

    async def _kept(self, is_wanted: Callable[[ReleaseKey], bool]) -> list[Release]:
        keys = await self._written()
        self._decoded = {key: one for key, one in self._decoded.items() if one[0] == keys.get(key)}
        found, counts = [], Counter[tuple[str, str]]()
        for key in sorted(filter(is_wanted, keys), key=lambda key: -keys[key]):
            counts[key[:2]] += 1
            if counts[key[:2]] > _MAX_RELEASES:
                continue
            if not (known := self._decoded.get(key)):
                shard = shard_of(self._shards, _field(key))
                if not (
                    data := await shard.command("HGET", f"{shard.prefix}releases", _field(key))
                ):
                    continue
                known = self._decoded[key] = keys[key], await asyncio.to_thread(_unpack, key, data)
            found.append(known[1])
        return found

    async def _write(self, release: Release) -> None:
        """Without room, what was written before stays."""
        await shard_of(self._shards, _field(release.key)).call(
            "replace_cache_entry",
            cache="releases",
            field=_field(release.key),
            value=await asyncio.to_thread(_pack, release),
            max_bytes=self._limit,
        )


def _members(stored: StoredHeartbeat) -> Iterator[Member]:
    checks = [one for one in stored.heartbeat.checks if one.state != Check.ON]
    # Of a worker's two watches of one model, the later in this order speaks for it.
    for model in sorted(stored.heartbeat.models, key=lambda model: model.steps):
        yield Member(
            worker=stored.worker,
            started=stored.header.started,
            seen=stored.header.seen,
            is_live=stored.header.state is State.LIVE,
            model=model,
            settings=stored.settings(model),
            checks=[one for one in checks if one.model in ("", model.name)],
        )


def _field(key: ReleaseKey) -> bytes:
    return json.dumps(key).encode()


def _pack(release: Release) -> bytes:
    kept, places = KeptRelease(began_unix_milli=release.began), dict[int, int]()
    for one in worth_keeping(release):
        if id(one.settings) not in places:  # Equal ones are mostly one object.
            places[id(one.settings)] = len(kept.settings)
            kept.settings.add(values=one.settings)
        said = Heartbeat(started_unix_micro=one.started, models=[one.model], checks=one.checks)
        said.models[0].ClearField("layers")
        kept.members.add(
            worker=one.worker,
            seen_unix_milli=one.seen,
            heartbeat=said.SerializeToString(),
            settings=places[id(one.settings)],
        )
    return zstandard.compress(kept.SerializeToString())


def _unpack(key: ReleaseKey, data: bytes) -> Release:
    kept = KeptRelease.FromString(zstandard.decompress(data))
    settings = [dict(one.values) for one in kept.settings]
    members = []
    for one in kept.members:
        said = Heartbeat.FromString(one.heartbeat)
        member = Member(
            worker=one.worker,
            started=said.started_unix_micro,
            seen=one.seen_unix_milli,
            is_live=False,
            model=said.models[0],
            settings=settings[one.settings],
            checks=said.checks,
        )
        members.append(member)
    return Release(key, kept.began_unix_milli, members)
