"""A collector's copy of what filters ask of one shard's issues. lua/issue_changed.lua dates it."""

import asyncio
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensortap_collector.store.issue_parts import IssueStatus, load_parts
from tensortap_collector.store.shard import Shard
from tensortap_proto.stored_pb2 import IssueHead

_STEP = 1000  # issues in one call, during which Redis does nothing else
_RECENT = 250  # issues, among which most changes are
_MAX_UNSCANNED = 1000  # changes, since only a scan lets go of what has been trimmed
_MODULUS = 2**52  # of the shard's total
_FIELDS = ("changed", "head", "status", "status_at", "regressed")


class Mark(NamedTuple):
    status: str
    at: bytes
    regressed: bool


class Part(NamedTuple):
    stamp: int
    text: str  # the id and the title, casefolded
    kind: str
    mark: Mark


Parts = Mapping[bytes, Part]

_UNMARKED = Mark(IssueStatus.OPEN, b"", regressed=False)


class IssueCopy:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._parts: dict[bytes, Part] = {}
        self._total: bytes | None = None
        self._unscanned = 0
        self._expected: deque[bytes] = deque(maxlen=_RECENT)
        self._reading = asyncio.Lock()

    def expect_change(self, issue_id: bytes) -> None:
        """Spares a scan for an issue that has not occurred lately."""
        self._expected.append(issue_id)

    async def read(self) -> Parts:
        """As they are now, with some that have been trimmed."""
        async with self._reading:
            # First, so that the next call notices what changes during this one.
            total = await self._shard.command("HGET", f"{self._shard.prefix}state", "issue_changes")
            if total is None or total != self._total:
                if not await self._catch_up(total):
                    await self._scan()
                self._total = total
            return self._parts

    async def _catch_up(self, total: bytes | None) -> bool:
        """Whether the issues that are likeliest to have changed account for the new total."""
        if total is None or self._total is None or self._unscanned > _MAX_UNSCANNED:
            return False
        shard = self._shard
        recent = await shard.command("ZREVRANGE", f"{shard.prefix}issues:touched", 0, _RECENT - 1)
        stamps = await load_parts(shard, {*recent, *self._expected}, ["changed"])
        changed = await self._changed((key, part.get("changed", b"0")) for key, part in stamps)
        moved = sum(part.stamp for part in changed.values())
        moved -= sum(self._parts[key].stamp for key in changed if key in self._parts)
        if (int(self._total) + moved) % _MODULUS != int(total):
            return False
        self._parts |= changed
        self._unscanned += len(changed)
        return True

    async def _scan(self) -> None:
        parts: dict[bytes, Part] = {}
        cursor = None
        while cursor != b"0":
            cursor, joined, stamps = await self._shard.run("issue_stamps", cursor or 0, _STEP)
            ids = joined.split()
            parts |= {key: self._parts[key] for key in ids if key in self._parts}
            parts |= await self._changed(zip(ids, stamps.split(), strict=True))
        self._parts, self._unscanned = parts, 0

    async def _changed(self, stamps: Iterable[tuple[bytes, bytes]]) -> dict[bytes, Part]:
        known = self._parts
        ids = [key for key, stamp in stamps if key not in known or known[key].stamp != int(stamp)]
        return {key: _part(key, part) for key, part in await load_parts(self._shard, ids, _FIELDS)}


def _part(issue_id: bytes, fields: Mapping[str, bytes]) -> Part:
    head, mark = IssueHead.FromString(fields.get("head", b"")), _UNMARKED
    if status := fields.get("status"):
        mark = Mark(status.decode(), fields["status_at"], "regressed" in fields)
    # Interned, since most shards have a part of a frequent issue.
    text = sys.intern(f"{issue_id.decode()} {head.title.casefold()}")
    return Part(int(fields.get("changed", 0)), text, sys.intern(head.kind), mark)
