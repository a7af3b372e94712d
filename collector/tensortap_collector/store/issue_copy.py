"""A collector's copy of what filters ask of one shard's issues, kept up by its log of changes."""

import asyncio
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tensortap_collector.store.issue_parts import IssueStatus, load_parts
from tensortap_collector.store.shard import Shard
from tensortap_proto.stored_pb2 import IssueHead

_STEP = 1000  # issues or changes in one call, during which Redis does nothing else
_FIELDS = ("head", "status", "status_at", "regressed")


class Mark(NamedTuple):
    status: str
    at: bytes
    regressed: bool


class Part(NamedTuple):
    text: str  # the id and the title, casefolded
    kind: str
    mark: Mark


Parts = Mapping[bytes, Part]

_UNMARKED = Mark(IssueStatus.OPEN, b"", regressed=False)


class IssueCopy:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._log = f"{shard.prefix}issues:changes"
        self._parts: dict[bytes, Part] = {}
        # The latest change that the copy has, in a list that is empty if the log was.
        self._latest: list[Any] | None = None
        self._reading = asyncio.Lock()

    async def read(self) -> Parts:
        """As they are now, perhaps with some that have been trimmed."""
        async with self._reading:
            if self._latest is None or not await self._catch_up(self._latest):
                await self._scan()
            return self._parts

    async def _catch_up(self, latest: list[Any]) -> bool:
        """False if the log no longer has that change: it has moved on, or Redis lost writes."""
        while True:
            start = latest[0][0] if latest else "-"
            changes = await self._shard.command("XRANGE", self._log, start, "+", "COUNT", _STEP)
            if changes[:1] != latest:
                return False
            ids = {fields[b"id"] for _, fields in changes[1:]}
            found = await self._load(ids)
            for key in ids:
                self._parts.pop(key, None)
            self._parts |= found
            self._latest = latest = changes[-1:]
            if len(changes) < _STEP:
                return True

    async def _scan(self) -> None:
        shard, cursor = self._shard, None
        # First, so that the next call reads again what changes during this one.
        latest = await shard.command("XREVRANGE", self._log, "+", "-", "COUNT", 1)
        parts: dict[bytes, Part] = {}
        while cursor != 0:
            cursor, scored = await shard.command(
                "ZSCAN", f"{shard.prefix}issues:touched", cursor or 0, "COUNT", _STEP
            )
            parts |= await self._load([key for key, _ in scored])
        self._parts, self._latest = parts, latest

    async def _load(self, ids: Collection[bytes]) -> dict[bytes, Part]:
        return {key: _part(key, part) for key, part in await load_parts(self._shard, ids, _FIELDS)}


def _part(issue_id: bytes, fields: Mapping[str, bytes]) -> Part:
    head, mark = IssueHead.FromString(fields.get("head", b"")), _UNMARKED
    if status := fields.get("status"):
        mark = Mark(status.decode(), fields["status_at"], "regressed" in fields)
    # Interned, since most shards have a part of a frequent issue.
    text = sys.intern(f"{issue_id.decode()} {head.title.casefold()}")
    return Part(text, sys.intern(head.kind), mark)
