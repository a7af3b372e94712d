"""Checksums and settings, which heartbeats name by a digest and send only when it is new."""

import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence, Set

import zstandard

from tensortap_collector.analyze.configuration import Settings
from tensortap_collector.store.shard import Shard, shard_of
from tensortap_proto.fleet_pb2 import Configuration, Parameter, Weights

UNUSED_SECONDS = 3600  # for which an entry is kept at least, if there is room

_ENTRIES = 32  # of a cache in one call
_MAX_REMEMBERED = 100_000  # digests
_MAX_DECODED = 4096  # configurations


class _DigestCache:
    """Messages that are kept once for each digest, however many workers have them."""

    def __init__(self, shards: Sequence[Shard], name: str, limit: int) -> None:
        self._shards, self._name, self._limit = shards, name, limit
        self._renewed: dict[int, float] = {}

    async def offer(self, digest: int, value: Callable[[], bytes], trust_seconds: float) -> bool:
        """Keeps or renews the value, and returns whether the worker should send it.

        A digest that was there `trust_seconds` ago is taken to be there still.
        """
        now = time.monotonic()
        renewed = self._renewed.get(digest)
        if renewed is not None and now - renewed < trust_seconds:
            return False
        outcome = await shard_of(self._shards, _field(digest)).call(
            "keep_cache_entry",
            cache=self._name,
            field=_field(digest),
            value=zstandard.compress(data) if (data := value()) else None,
            max_bytes=self._limit,
        )
        is_missing: bool = outcome == b"missing"
        if not is_missing:  # also with no room, or it would be sent with every heartbeat
            if len(self._renewed) >= _MAX_REMEMBERED:
                self._renewed.clear()
            self._renewed[digest] = now
        return is_missing

    async def read(self, digests: Iterable[int]) -> AsyncIterator[tuple[int, bytes]]:
        """Those that are stored."""
        by_shard = defaultdict(list)
        for digest in digests:
            by_shard[shard_of(self._shards, _field(digest)).number].append(digest)
        for number, wanted in by_shard.items():
            shard = self._shards[number]
            for start in range(0, len(wanted), _ENTRIES):
                chunk = wanted[start : start + _ENTRIES]
                values = await shard.command(
                    "HMGET", shard.prefix + self._name, *map(_field, chunk)
                )
                for digest, data in zip(chunk, values, strict=True):
                    if data:
                        yield digest, zstandard.decompress(data)


class ParameterLists:
    """Lists of parameters' checksums, by digest."""

    def __init__(self, shards: Sequence[Shard], limit: int) -> None:
        self._cache = _DigestCache(shards, "parameters", limit)

    async def offer(self, weights: Weights, *, trust_seconds: float) -> bool:
        def packed() -> bytes:
            return Weights(parameters=weights.parameters).SerializeToString()

        return await self._cache.offer(weights.digest, packed, trust_seconds)

    async def read(self, digests: Iterable[int]) -> dict[int, Sequence[Parameter]]:
        found = self._cache.read(digests)
        return {digest: Weights.FromString(data).parameters async for digest, data in found}


class Configurations:
    """Workers' settings, by digest. What a digest stands for never changes, so it is read once."""

    def __init__(self, shards: Sequence[Shard], limit: int) -> None:
        self._cache = _DigestCache(shards, "configurations", limit)
        self._decoded: dict[int, Settings] = {}

    async def offer(self, configuration: Configuration, *, trust_seconds: float) -> bool:
        def packed() -> bytes:
            return Configuration(settings=configuration.settings).SerializeToString()

        return await self._cache.offer(configuration.digest, packed, trust_seconds)

    async def read(self, digests: Set[int]) -> dict[int, Settings]:
        found = {digest: self._decoded[digest] for digest in digests & self._decoded.keys()}
        async for digest, data in self._cache.read(digests - found.keys()):
            pairs = sorted(Configuration.FromString(data).settings.items())
            found[digest] = {sys.intern(name): sys.intern(value) for name, value in pairs}
        if len(self._decoded) > _MAX_DECODED:
            self._decoded.clear()
        self._decoded |= found
        return found


def _field(digest: int) -> bytes:
    return b"%016x" % digest
