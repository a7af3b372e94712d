"""Connects to a server or a Cluster, and agrees on the format and the shards with what is there."""

import binascii
import itertools
import json
import logging
from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tensortap_collector.store.errors import StoreIncompatible
from tensortap_collector.store.shard import Client, Shard, store_errors

FORMAT_VERSION = 1
SOCKET_TIMEOUT = 10.0

_FORMAT_KEY = "tensortap:format"
_CLUSTER_SHARDS = 16
_SLOTS = 16384

_log = logging.getLogger(__name__)


async def connect(url: str) -> list[Shard]:
    client = await _open_client(url)
    try:
        count = await agree_on_format(
            client, _CLUSTER_SHARDS if isinstance(client, RedisCluster) else 1
        )
    except BaseException:
        await client.aclose()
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


async def _open_client(url: str) -> Client:
    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": SOCKET_TIMEOUT,
        "socket_connect_timeout": 2,
        # Each export queue blocks on a connection of its own.
        "max_connections": 4096,
        # One immediate retry replaces a stale connection. The sender waits out an outage.
        "retry": Retry(NoBackoff(), 1),
    }
    try:
        server: Redis = Redis.from_url(url, **options)
    except ValueError as error:
        raise StoreIncompatible(
            "the Redis URL must be redis://HOST:PORT, rediss://HOST:PORT or unix://PATH"
        ) from error
    try:
        # Only here does redis-py read the URL's options.
        server.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except TypeError:
        raise StoreIncompatible("the Redis URL has an unknown option after its `?`") from None
    try:
        with store_errors():
            info = await server.info()
        _check_server(info)
    except BaseException:
        await server.aclose()
        raise
    if not info.get("cluster_enabled"):
        return server
    await server.aclose()
    with store_errors():
        return RedisCluster.from_url(url, **options)


def _check_server(info: dict[str, Any]) -> None:
    version = str(info["redis_version"])
    if int(version.split(".")[0]) < 7:
        raise StoreIncompatible(f"tensortap needs Redis 7 or later, or Valkey; this is {version}")
    if info.get("maxmemory") and info.get("maxmemory_policy", "").startswith("allkeys"):
        _log.warning("Redis may evict acknowledged data: set its maxmemory-policy to noeviction")
