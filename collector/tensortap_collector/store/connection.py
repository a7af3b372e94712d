"""Connects, and agrees on the format and the shards with what Redis holds."""

import binascii
import itertools
import json

from redis.asyncio import RedisCluster

from tensortap_collector.store.client import close_client, open_client
from tensortap_collector.store.errors import StoreIncompatible
from tensortap_collector.store.shard import Client, Shard, store_errors

FORMAT_VERSION = 1

_FORMAT_KEY = "tensortap:format"
_CLUSTER_SHARDS = 16
_SLOTS = 16384


async def connect(url: str) -> list[Shard]:
    client = await open_client(url)
    try:
        count = await agree_on_format(
            client, _CLUSTER_SHARDS if isinstance(client, RedisCluster) else 1
        )
    except BaseException:
        await close_client(client)
        raise
    return [Shard(client, n, f"tensortap:{{{shard_tag(n, count)}}}:") for n in range(count)]


async def agree_on_format(client: Client, shards: int) -> int:
    """Records the format if Redis has none, and returns the recorded number of shards."""
    with store_errors():
        # Read first: a Redis at its maxmemory refuses even a SET NX that would change nothing.
        while (stored := await client.get(_FORMAT_KEY)) is None:
            record = json.dumps({"version": FORMAT_VERSION, "shards": shards})
            await client.set(_FORMAT_KEY, record, nx=True)
    try:
        found = json.loads(stored)
        if found["version"] > FORMAT_VERSION:
            raise StoreIncompatible(
                f"this Redis holds tensortap data in format {found['version']}, and this collector"
                f" reads up to format {FORMAT_VERSION}: upgrade tensortap, or use another Redis"
            )
        return int(found["shards"])
    except (ValueError, KeyError, TypeError) as error:
        raise StoreIncompatible(f"the Redis key {_FORMAT_KEY} is not tensortap's") from error


def shard_tag(number: int, count: int) -> int:
    """A hash tag near the middle of the shard's share of the slots, so masters get equal loads."""
    middle = (2 * number + 1) * _SLOTS // (2 * count)
    return next(
        tag
        for tag in itertools.count()
        if abs(binascii.crc_hqx(b"%d" % tag, 0) % _SLOTS - middle) <= 16
    )
