"""One shard: a family of keys in one Cluster slot, and the scripts that run on it."""

import asyncio
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import xxhash
from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.sentinel import MasterNotFoundError

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store import scripts

HASH_SIZE = 8  # bytes of a hashed id or facet
UINT64 = struct.Struct(">Q")  # a time or a hash, packed so that it sorts as bytes

scripts.define(SIGNALS=tuple(Signal), HASH_SIZE=HASH_SIZE, UINT64=UINT64)


class StoreError(Exception):
    """The base of all that the store raises."""


class StoreUnavailable(StoreError):
    """Redis did not answer, or cannot serve now. Trying again is safe."""


class StoreFull(StoreError):
    """There is no room until a destination catches up. The sender should retry later."""


class BatchTooLarge(StoreError):
    """The batch would not fit even an empty shard. Retrying cannot help."""


class StoreIncompatible(StoreError):
    """This Redis cannot be used: a bad URL, an old server, or data in another format."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Retention:
    """Ages are in seconds, from arrival. Collectors that share a Redis should agree on these."""

    max_bytes: int = 512 * 2**20  # every key of every shard
    max_age: float = 24 * 3600  # batches, workers and models
    max_issues: int = 20_000
    max_issue_age: float = 30 * 24 * 3600
    # How long a destination that no running collector names may hold back trimming.
    destination_grace: float = 600

    def __post_init__(self) -> None:
        for name in ("max_bytes", "max_age", "max_issues", "max_issue_age", "destination_grace"):
            if not 0 < getattr(self, name) < 2**50:
                raise ValueError(f"{name} must be a positive number, not {getattr(self, name)}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Destination:
    name: str  # its identity in Redis and in the API: stable across restarts, and free of secrets
    signals: frozenset[Signal] = frozenset(Signal)
    drop_when_full: bool = False  # lose its backlog rather than push back on the senders


T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: Sequence[T]
    next: bytes | None  # pass it as `after` for the following page; any bytes are safe there

    @classmethod
    def first(cls, found: Sequence[tuple[bytes, T]], limit: int) -> "Page[T]":
        """The first `limit` of (position, item) pairs."""
        last = found[limit - 1][0] if len(found) > limit else None
        return cls([item for _, item in found[:limit]], last)


Client = Redis | RedisCluster
Argument = bytes | str | int | float


@contextmanager
def store_errors() -> Iterator[None]:
    """Turns the client's exceptions into the store's, and keeps it from losing a cancellation."""
    task = asyncio.current_task()
    cancellations = task.cancelling() if task else 0
    try:
        yield
    except exceptions.OutOfMemoryError as error:
        raise StoreFull("Redis has reached its maxmemory") from error
    except MasterNotFoundError:  # its message describes the clients, with their options
        raise StoreUnavailable(
            "no Sentinel names a live master: unless a failover is under way, check the Sentinels'"
            " addresses, their sentinel_password and the master's name"
        ) from None
    except (exceptions.TryAgainError, exceptions.AskError) as error:
        raise StoreUnavailable("the Redis Cluster is moving a slot") from error
    except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
        if "NOREPLICAS" in str(error):  # also how embedded.py keeps writes off a full disk
            raise StoreUnavailable(
                "Redis takes no writes: the collector's disk is full or, if you run Redis yourself,"
                " it has too few replicas"
            ) from error
        raise StoreUnavailable(f"Redis is unavailable: {error}") from error
    finally:
        # The client uses asyncio.wait_for, which before Python 3.12 drops a cancellation that
        # arrives just as the wait ends. The caller's loop would then outlive a shutdown.
        is_cancelled = task and task.cancelling() > cancellations
        if is_cancelled and not isinstance(sys.exception(), asyncio.CancelledError):
            raise asyncio.CancelledError


@dataclass(frozen=True, slots=True)
class Shard:
    """The keys that share one prefix, and so one Cluster slot."""

    client: Client
    number: int
    prefix: str

    async def command(self, *arguments: Argument) -> Any:
        with store_errors():
            return await self._execute(*arguments)

    async def call(self, function: str, /, **arguments: object) -> Any:
        """Runs a function in lua/ as a script, with arguments named as its parameters are."""
        absent = tuple(name for name, value in arguments.items() if value is None)
        script = scripts.load(function, absent)
        # The first key routes the call. While a slot moves, each of its two nodes has only some of
        # the shard's keys. Both refuse a call that declares two keys which do not exist, so no
        # script sees half a shard.
        rest = (2, self.prefix, f"{self.prefix}absent", *script.encode(arguments))
        with store_errors():
            try:
                return await self._execute("EVALSHA", script.sha1, *rest)
            except exceptions.NoScriptError:
                return await self._execute("EVAL", script.source, *rest)

    async def now_ms(self) -> int:
        """The time by the clock that stamps the shard's records."""
        return int(await self.call("now_ms"))

    async def hold_lease(self, name: str, holder: str, seconds: float) -> bool:
        """Takes or renews a lease unless another holder has it. With 0 seconds, gives it up."""
        duration = int(seconds * 1000)
        return bool(await self.call("hold_lease", name=name, holder=holder, duration_ms=duration))

    async def _execute(self, *arguments: Argument) -> Any:
        client: Any = self.client  # redis-py leaves execute_command untyped
        return await client.execute_command(*arguments)


def shard_of(shards: Sequence[Shard], name: bytes) -> Shard:
    return shards[xxhash.xxh3_64_intdigest(name) % len(shards)]
