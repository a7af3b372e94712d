"""Rules most issues out of a search, from a copy of their titles, kinds and statuses.

Shards may disagree about an issue, so it passes if any shard's part of it could make it match.
What passes has still to be checked, so a copy of a part that has been trimmed does no harm.
"""

import asyncio
import sys
from collections.abc import Sequence, Set
from typing import NamedTuple

from tensortap_collector.store.issue_parts import IssueStatus, load_parts
from tensortap_collector.store.shard import Shard
from tensortap_proto.stored_pb2 import IssueHead

_STEP = 1000  # issues in one call, during which Redis does nothing else
_SHORTEST_ID = 6  # less of it would match by chance
_FIELDS = ("changed", "head", "status", "status_at", "regressed")


def begins_id(word: str, issue_id: bytes) -> bool:
    return len(word) >= _SHORTEST_ID and issue_id.startswith(word.encode())


class _Mark(NamedTuple):
    status: str
    at: bytes
    regressed: bool


class _Part(NamedTuple):
    stamp: bytes
    text: str  # the id and the title, casefolded
    kind: str
    mark: _Mark


_UNMARKED = _Mark(IssueStatus.OPEN, b"", regressed=False)


class Sieve:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._copies = [_Copy(shard) for shard in shards]

    async def sift(
        self, words: Sequence[str], kinds: Set[str], statuses: Set[str]
    ) -> set[bytes] | None:
        """The issues that may match, or None if nothing is asked of them."""
        if not (words or kinds or statuses):
            return None
        shards = await asyncio.gather(*(copy.read() for copy in self._copies))
        if not (words or kinds):
            return _by_status(shards, statuses)
        passed = set[bytes]().union(*(_by_head(parts, words, kinds) for parts in shards))
        return passed & _by_status(shards, statuses) if passed and statuses else passed


def _by_head(parts: dict[bytes, _Part], words: Sequence[str], kinds: Set[str]) -> Set[bytes]:
    for word in words:
        parts = {key: part for key, part in parts.items() if word in part.text}
    return {key for key, part in parts.items() if not kinds or part.kind in kinds}


def _by_status(shards: Sequence[dict[bytes, _Part]], statuses: Set[str]) -> set[bytes]:
    passed: set[bytes] = set()
    for parts in shards:
        passed.update([key for key, part in parts.items() if part.mark.status in statuses])
    if IssueStatus.REGRESSED in statuses:
        for key in _by_status(shards, {"resolved"}) - passed:
            mark, *others = {parts[key].mark for parts in shards if key in parts}
            if mark.regressed or others:  # a shard that missed the status notes no regression
                passed.add(key)
    return passed


class _Copy:
    """Of one shard's parts of the issues. lua/issue_changed.lua stamps what it must read again."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._stamp: bytes | None = None
        self._parts: dict[bytes, _Part] = {}
        self._reading = asyncio.Lock()

    async def read(self) -> dict[bytes, _Part]:
        async with self._reading:
            # First, so that the next call notices what changes during this one.
            shard = self._shard
            stamp = await shard.command("HGET", f"{shard.prefix}state", "issues_changed")
            if stamp is None or stamp != self._stamp:
                self._parts, self._stamp = await self._scan(), stamp
            return self._parts

    async def _scan(self) -> dict[bytes, _Part]:
        parts: dict[bytes, _Part] = {}
        cursor = None
        while cursor != b"0":
            cursor, ids, stamps = await self._shard.run("issue_stamps", cursor or 0, _STEP)
            changed = []
            for key, stamp in zip(ids.split(), stamps.split(), strict=True):
                if (known := self._parts.get(key)) and known.stamp == stamp:
                    parts[key] = known
                else:
                    changed.append(key)
            for key, fields in await load_parts(self._shard, changed, _FIELDS):
                head, mark = IssueHead.FromString(fields.get("head", b"")), _UNMARKED
                if status := fields.get("status"):
                    mark = _Mark(status.decode(), fields["status_at"], "regressed" in fields)
                # Interned, since most shards have a part of a frequent issue.
                text = sys.intern(f"{key.decode()} {head.title.casefold()}")
                parts[key] = _Part(fields.get("changed", b"0"), text, sys.intern(head.kind), mark)
        return parts
