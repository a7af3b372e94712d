"""Lists of parameters' checksums, stored once for each digest however many replicas share it."""

import time
from collections.abc import Iterable, Sequence

import zstandard

from tensortap_collector.store.fleet_beats import shard_of
from tensortap_collector.store.shard import Shard
from tensortap_proto.fleet_pb2 import Parameter, Weights

UNUSED_SECONDS = 3600  # after which a list is trimmed

_MISSING = -1
_MAX_REMEMBERED = 100_000


class ParameterLists:
    def __init__(self, shards: Sequence[Shard], limit: int) -> None:
        self._shards = shards
        self._limit = limit
        self._renewed: dict[int, float] = {}

    async def offer(self, weights: Weights, *, trust_seconds: float) -> bool:
        """Keeps or renews the list, and returns whether the worker should send it.

        A digest that was there `trust_seconds` ago is taken to be there still.
        """
        now = time.monotonic()
        renewed = self._renewed.get(weights.digest)
        if renewed is not None and now - renewed < trust_seconds:
            return False
        field = _field(weights.digest)
        value = []
        if weights.parameters:
            value = [zstandard.compress(Weights(parameters=weights.parameters).SerializeToString())]
        shard = shard_of(self._shards, field)
        size: int = await shard.run("fleet_keep", "parameters", self._limit, field, *value)
        if size != _MISSING:  # also with no room, or it would be sent with every heartbeat
            if len(self._renewed) >= _MAX_REMEMBERED:
                self._renewed.clear()
            self._renewed[weights.digest] = now
        return size == _MISSING

    async def read(self, digests: Iterable[int]) -> dict[int, Sequence[Parameter]]:
        """Those of the lists that are stored."""
        found: dict[int, Sequence[Parameter]] = {}
        for digest in digests:
            shard = shard_of(self._shards, _field(digest))
            if data := await shard.command("HGET", f"{shard.prefix}parameters", _field(digest)):
                found[digest] = Weights.FromString(zstandard.decompress(data)).parameters
        return found


def _field(digest: int) -> bytes:
    return b"%016x" % digest
