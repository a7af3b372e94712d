"""The console's open sessions, which all collectors on one Redis share."""

import hashlib
import time

from tensortap_collector.store.shard import Shard, StoreError

_MAX_SESSIONS = 1000


class Sessions:
    """The list of open sessions. Were it of those that have ended, a loss would sign people in."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._key = f"{shard.prefix}sessions"

    async def open(self, session: str) -> None:
        await self._shard.command("ZADD", self._key, time.time(), _digest(session))
        await self._shard.command("ZREMRANGEBYRANK", self._key, 0, -_MAX_SESSIONS - 1)

    async def is_open(self, session: str) -> bool | None:
        """None while Redis does not answer."""
        try:
            return await self._shard.command("ZSCORE", self._key, _digest(session)) is not None
        except StoreError:
            return None

    async def end(self, session: str) -> None:
        await self._shard.command("ZREM", self._key, _digest(session))


def _digest(session: str) -> bytes:
    """Whoever reads Redis must not get a cookie from it."""
    return hashlib.sha256(session.encode()).digest()[:16]
