"""Connects to a server, a Cluster or a Sentinel's master, and agrees on format and shards."""

import binascii
import itertools
import json
import logging
import os
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from tensortap_collector.store.shard import (
    Client,
    Shard,
    StoreIncompatible,
    StoreUnavailable,
    store_errors,
)

SOCKET_TIMEOUT = 10.0
FORMAT_VERSION = 1

_FORMAT_KEY = "tensortap:format"
_CLUSTER_SHARDS = 16
_SLOTS = 16384
_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT = 1.0
_BAD_URL = (
    "the Redis URL must be redis://HOST:PORT, rediss://HOST:PORT, unix://PATH"
    " or redis+sentinel://HOST:PORT/MASTER"
)

_log = logging.getLogger(__name__)


async def connect(url: str) -> list[Shard]:
    """Opens a client, and returns the shards of the store that it finds or begins there."""
    client = await open_client(url)
    try:
        count = await agree_on_format(
            client, _CLUSTER_SHARDS if isinstance(client, RedisCluster) else 1
        )
    except BaseException:
        await close_client(client)
        raise
    return [Shard(client, n, f"tensortap:{{{shard_tag(n, count)}}}:") for n in range(count)]


async def open_client(url: str) -> Client:
    try:
        parts = urlsplit(url)
        _check_files(parts)
        if parts.scheme in ("redis+sentinel", "rediss+sentinel"):
            master = _sentinel_master(parts)
            await _examine(master)
            return master
        login, at, hosts = parts.netloc.rpartition("@")
        *others, last = (
            url.replace(parts.netloc, login + at + host, 1) for host in hosts.split(",")
        )
        for node in others:
            try:
                return await _open_node(node, one_of_several=True)
            except StoreUnavailable as error:
                _log.warning("Trying the next node: %s", error)
        return await _open_node(last, one_of_several=bool(others))
    except ValueError:  # its message may quote the password
        raise StoreIncompatible(_BAD_URL) from None


async def follow_master(client: Client) -> None:
    """After a planned failover, the old master goes on taking writes that it will then discard."""
    if pool := _sentinel_pool(client):
        with store_errors():
            await pool.get_master_address()  # type: ignore[no-untyped-call]


async def close_client(client: Client) -> None:
    await client.aclose()
    if pool := _sentinel_pool(client):
        await pool.sentinel_manager.aclose()


def _options(url: str) -> dict[str, Any]:
    return {
        "protocol": 2,
        "socket_timeout": SOCKET_TIMEOUT,
        "socket_connect_timeout": 2,
        # Each export queue blocks on a connection of its own.
        "max_connections": 4096,
        # One immediate retry replaces a stale connection. The sender waits out an outage.
        "retry": Retry(NoBackoff(), 1),
        **({"ssl_check_hostname": True} if url.startswith("rediss") else {}),
    }


async def _open_node(url: str, *, one_of_several: bool) -> Client:
    server: Redis = Redis.from_url(url, **_options(url))
    is_cluster = (await _examine(server)).get("cluster_enabled")
    if not is_cluster and not one_of_several:
        return server
    await server.aclose()
    if not is_cluster:
        raise StoreIncompatible("the Redis URL names several hosts, which only a Cluster can have")
    try:
        with store_errors():
            return RedisCluster.from_url(url, **_options(url))
    except TypeError:
        raise StoreIncompatible("the Redis URL has an option that a Cluster lacks") from None


def _sentinel_master(parts: SplitResult) -> Redis:
    login, at, hosts = parts.netloc.rpartition("@")
    name, _, database = parts.path.strip("/").partition("/")
    nodes = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not name or not all(node.hostname for node in nodes):
        raise ValueError
    # The rest is an ordinary URL of the master, but for its address.
    options: dict[str, Any] = _options(parts.scheme) | dict(
        parse_url(f"redis://{login}{at}/{int(database or 0)}?{parts.query}")
    )
    options["ssl"] = parts.scheme.startswith("rediss")
    own = {
        **{key: value for key, value in options.items() if key.startswith("ssl")},
        **{key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")},
        **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_TIMEOUT),
        "protocol": 2,
        "max_connections": options["max_connections"],
        "retry": options["retry"],
    }
    addresses = [(str(node.hostname), node.port or _SENTINEL_PORT) for node in nodes]
    try:
        master: Redis = Sentinel(addresses, sentinel_kwargs=own).master_for(
            unquote(name), **options
        )
    except TypeError:
        raise StoreIncompatible("the Redis URL has an unknown option after its `?`") from None
    return master


def _sentinel_pool(client: Client) -> SentinelConnectionPool | None:
    pool = getattr(client, "connection_pool", None)
    return pool if isinstance(pool, SentinelConnectionPool) else None


def _check_files(parts: SplitResult) -> None:
    """The TLS library's own error does not say which file it means."""
    for option, path in parse_qsl(parts.query):
        if option in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
            if not parts.scheme.startswith("rediss"):
                raise StoreIncompatible(f"{option} needs a Redis URL that starts with rediss")
            if not os.access(path, os.R_OK):
                raise StoreIncompatible(f"cannot read the file that the Redis URL's {option} names")


async def _examine(server: Redis) -> dict[str, Any]:
    """Returns the server's INFO, or closes the client and raises if the server will not do."""
    try:
        try:
            # Only here does redis-py read the URL's options.
            server.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except TypeError:
            raise StoreIncompatible("the Redis URL has an unknown option after its `?`") from None
        with store_errors():
            info: dict[str, Any] = await server.info()
        _check_server(info)
    except BaseException:
        await close_client(server)
        raise
    return info


def _check_server(info: dict[str, Any]) -> None:
    if "sentinel_masters" in info:
        raise StoreIncompatible("that is a Sentinel: write redis+sentinel://HOST:PORT/MASTER")
    version = str(info["redis_version"])
    if int(version.split(".")[0]) < 7:
        raise StoreIncompatible(f"tensortap needs Redis 7 or later, or Valkey; this is {version}")
    if info.get("maxmemory") and info.get("maxmemory_policy", "").startswith("allkeys"):
        _log.warning("Redis may evict acknowledged data: set its maxmemory-policy to noeviction")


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
