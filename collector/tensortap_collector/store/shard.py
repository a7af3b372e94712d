"""One shard: a family of keys in one Cluster slot, and the scripts that run on them."""

import asyncio
import functools
import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.sentinel import MasterNotFoundError

from tensortap_collector.store.errors import StoreFull, StoreUnavailable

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
        raise StoreUnavailable(f"Redis is unavailable: {error}") from error
    finally:
        # The client uses asyncio.wait_for, which before Python 3.12 drops a cancellation that
        # arrives just as the wait ends. The caller's loop would then outlive a shutdown.
        is_cancelled = task and task.cancelling() > cancellations
        if is_cancelled and not isinstance(sys.exception(), asyncio.CancelledError):
            raise asyncio.CancelledError


def _source(name: str) -> str:
    """Redis has no `require`, so a line `--include NAME` stands for that file."""
    text = (resources.files(__package__) / "lua" / f"{name}.lua").read_text("utf-8")
    return re.sub(r"(?m)^ *--include (\w+)$", lambda line: _source(line[1]), text)


@functools.cache
def _script(name: str) -> tuple[str, str]:
    shebang, body = _source(name).split("\n", 1)
    source = "\n".join([shebang, _source("prelude"), body])
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


@dataclass(frozen=True, slots=True)
class Shard:
    client: Client
    number: int
    prefix: str

    async def command(self, *arguments: Argument) -> Any:
        with store_errors():
            return await self._execute(*arguments)

    async def run(self, script: str, *arguments: Argument) -> Any:
        """Runs lua/<script>.lua. Its first declared key is the prefix, which routes the call."""
        source, digest = _script(script)
        # While a slot moves, each of its two nodes has only some of the shard's keys. Both refuse
        # a call that declares two keys which do not exist, so no script sees half a shard.
        keys = (2, self.prefix, f"{self.prefix}absent")
        with store_errors():
            try:
                return await self._execute("EVALSHA", digest, *keys, *arguments)
            except exceptions.NoScriptError:
                return await self._execute("EVAL", source, *keys, *arguments)

    async def _execute(self, *arguments: Argument) -> Any:
        client: Any = self.client  # redis-py leaves execute_command untyped
        return await client.execute_command(*arguments)
