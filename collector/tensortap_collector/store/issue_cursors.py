"""Cursors for lists of issues.

An issue moves whenever it recurs, so no position in a list says what has been read of it. A cursor
therefore names the issues of the earlier pages. When those become too many for an address they go
to Redis, and the cursor keeps their hash.
"""

import contextlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace

import xxhash

from tensortap_collector.store.shard import Shard, StoreError

_HEAD = struct.Struct(">Q8s")  # `newest` and `stored`
_ID_SIZE = 8
_MAX_NAMED = 100  # so that no first page of the default size writes to Redis
_NOTHING = bytes(8)
_MAX_BYTES = 2 * 2**20


class UnknownCursor(LookupError):
    """It is not of a list of issues, or what it stands for is no longer kept."""


@dataclass(frozen=True, slots=True)
class IssueCursor:
    # Issues that begin later are left out, or a flood of new ones would make the list endless.
    newest: int
    stored: bytes = _NOTHING  # the hash of an earlier cursor, which Redis has
    named: bytes = b""  # the ids that have been listed since

    @classmethod
    def parse(cls, packed: bytes) -> "IssueCursor":
        if len(packed) < _HEAD.size or len(packed) % _ID_SIZE:
            raise UnknownCursor
        newest, stored = _HEAD.unpack_from(packed)
        return cls(newest, stored, packed[_HEAD.size :])

    def pack(self) -> bytes:
        return _HEAD.pack(self.newest, self.stored) + self.named


class IssueCursors:
    """Keeps the latest long cursors on one shard, so that any collector can go on with a list."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    async def listed(self, cursor: IssueCursor) -> set[bytes]:
        """The issues of the pages before it."""
        named = cursor.named
        if cursor.stored != _NOTHING:
            earlier = await self._shard.call("read_issue_cursors", hash=cursor.stored)
            if earlier is None:
                raise UnknownCursor
            named += b"".join(earlier)
        digits, size = named.hex().encode(), 2 * _ID_SIZE
        return {digits[at : at + size] for at in range(0, len(digits), size)}

    async def after(self, cursor: IssueCursor, ids: Iterable[bytes]) -> bytes:
        """The packed cursor that follows a page."""
        # Sorted, so that a program which asks for one page over and over stores it once.
        more = bytes.fromhex(b"".join(sorted(ids)).decode())
        cursor = replace(cursor, named=cursor.named + more)
        if len(cursor.named) > _MAX_NAMED * _ID_SIZE:
            data = cursor.stored + cursor.named
            digest = xxhash.xxh3_64_digest(data)
            with contextlib.suppress(StoreError):  # A Redis that takes no writes can still be read.
                if await self._shard.call(
                    "keep_issue_cursor", hash=digest, data=data, max_bytes=_MAX_BYTES
                ):
                    cursor = IssueCursor(cursor.newest, digest)
        return cursor.pack()
