"""A collector's in-memory index of the issues' titles, kinds and statuses, for selective filters.

It follows each shard's log of changes before it answers, so a search sees any collector's earlier
writes. Shards may disagree about an issue, which is a candidate if any shard's part of it could
make it match. Candidates have still to be checked, so an entry that is out of date does no harm.
"""

import asyncio
import sys
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple

from tensortap_collector.otlp.redaction import read_redacted
from tensortap_collector.store.issue_parts import IssueStatus, load_parts
from tensortap_collector.store.shard import Shard
from tensortap_proto.stored_pb2 import IssueHead

_STEP = 1000  # issues or changes in one call, during which Redis does nothing else
_SHORTEST_ID = 6  # less of it would match by chance
_FIELDS = ("head", "status", "status_at", "regressed")


class _Mark(NamedTuple):
    """The status that one shard knows."""

    status: str
    at: bytes
    regressed: bool


class _Entry(NamedTuple):
    text: str  # the id and the title, casefolded
    kind: str
    mark: _Mark


_Entries = Mapping[bytes, _Entry]

_UNMARKED = _Mark(IssueStatus.OPEN, b"", regressed=False)


class _ShardIndex:
    """What filters ask of one shard's issues, kept up to date from its log of changes."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._log = f"{shard.prefix}issues:changes"
        self._entries: dict[bytes, _Entry] = {}
        # The latest change that the copy has, in a list that is empty if the log was.
        self._latest: list[Any] | None = None
        self._reading = asyncio.Lock()

    async def read(self) -> _Entries:
        """As they are now, perhaps with some that have been trimmed."""
        async with self._reading:
            if self._latest is None or not await self._catch_up(self._latest):
                await self._scan()
            return self._entries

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
                self._entries.pop(key, None)
            self._entries |= found
            self._latest = latest = changes[-1:]
            if len(changes) < _STEP:
                return True

    async def _scan(self) -> None:
        shard, cursor = self._shard, None
        # First, so that the next call reads again what changes during this one.
        latest = await shard.command("XREVRANGE", self._log, "+", "-", "COUNT", 1)
        entries: dict[bytes, _Entry] = {}
        while cursor != 0:
            cursor, scored = await shard.command(
                "ZSCAN", f"{shard.prefix}issues:touched", cursor or 0, "COUNT", _STEP
            )
            entries |= await self._load([key for key, _ in scored])
        self._entries, self._latest = entries, latest

    async def _load(self, ids: Collection[bytes]) -> dict[bytes, _Entry]:
        return {key: _entry(key, part) for key, part in await load_parts(self._shard, ids, _FIELDS)}


def _entry(issue_id: bytes, fields: Mapping[str, bytes]) -> _Entry:
    head, mark = read_redacted(fields.get("head", b""), IssueHead), _UNMARKED
    if status := fields.get("status"):
        mark = _Mark(status.decode(), fields["status_at"], "regressed" in fields)
    # Interned, since most shards have a part of a frequent issue.
    text = sys.intern(f"{issue_id.decode()} {head.title.casefold()}")
    return _Entry(text, sys.intern(head.kind), mark)


def begins_id(word: str, issue_id: bytes) -> bool:
    return len(word) >= _SHORTEST_ID and issue_id.startswith(word.encode())


class SearchIndex:
    """Finds the issues that may match a filter. It reads nothing until it is first asked."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = [_ShardIndex(shard) for shard in shards]

    async def candidates(
        self, words: Sequence[str], kinds: Set[str], statuses: Set[str]
    ) -> set[bytes] | None:
        """The issues that may match, or None if nothing is asked of them."""
        if not (words or kinds or statuses):
            return None
        shards = await asyncio.gather(*(shard.read() for shard in self._shards))
        if not (words or kinds):
            return _by_status(shards, statuses)
        passed = set[bytes]().union(*(_by_head(entries, words, kinds) for entries in shards))
        return passed & _by_status(shards, statuses) if passed and statuses else passed


def _by_head(entries: _Entries, words: Sequence[str], kinds: Set[str]) -> Set[bytes]:
    for word in words:
        entries = {key: entry for key, entry in entries.items() if word in entry.text}
    return {key for key, entry in entries.items() if not kinds or entry.kind in kinds}


def _by_status(shards: Sequence[_Entries], statuses: Set[str]) -> set[bytes]:
    passed: set[bytes] = set()
    for entries in shards:
        passed.update([key for key, entry in entries.items() if entry.mark.status in statuses])
    if IssueStatus.REGRESSED in statuses:
        for key in _by_status(shards, {IssueStatus.RESOLVED}) - passed:
            mark, *others = {entries[key].mark for entries in shards if key in entries}
            if mark.regressed or others:  # a shard that missed the status notes no regression
                passed.add(key)
    return passed
