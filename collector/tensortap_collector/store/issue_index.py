"""A collector's in-memory index of the issues, which filters and counts them without reading them.

It follows each shard's log of changes before it answers, so it sees any collector's earlier writes.
"""

import asyncio
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensortap_collector.store.issue_parts import IssueStatus, load_states
from tensortap_collector.store.shard import Shard
from tensortap_proto.issue_kinds import IssueKind

_STEP = 1000  # issues or changes in one call, during which Redis does nothing else
_SHORTEST_ID = 6  # less of it would match by chance
_XID = "fingerprint: xid, "  # how the faults that agents read from GPUs are grouped


@dataclass(frozen=True, slots=True, kw_only=True)
class IssueFilter:
    """Which issues to list. A field that is empty matches anything."""

    service: str | None = None
    statuses: Set[str] = frozenset()
    kinds: Set[str] = frozenset()
    words: Sequence[str] = ()  # casefolded; each is in the title, or begins the id
    since: int = 0
    request_id: str | None = None


class Group(NamedTuple):
    service: str
    kind: str
    status: IssueStatus


class Entry(NamedTuple):
    group: Group
    title: str  # casefolded
    first_seen: int
    is_grave: bool  # Even one occurrence says that a replica, a result or a GPU is bad.


class _ChangeLog:
    """Follows one shard's log of the issues whose head or status has changed."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._key = f"{shard.prefix}issues:changes"
        self._had_issues = False  # at the last scan

    async def since(self, latest: list[Any]) -> tuple[set[bytes], list[Any]] | None:
        """The ids after a change, and the last change. Those are in lists, empty if the log was.

        None if the log no longer has that change: it has moved on, or Redis lost writes.
        """
        if not latest and self._had_issues:
            # A store of an earlier version has no log, and neither has one that is empty again.
            touched = f"{self._shard.prefix}issues:touched"
            if not await self._shard.command("EXISTS", touched):
                return None
        ids: set[bytes] = set()
        while True:
            start = latest[0][0] if latest else "-"
            changes = await self._shard.command("XRANGE", self._key, start, "+", "COUNT", _STEP)
            if changes[:1] != latest:
                return None
            ids.update(fields[b"id"] for _, fields in changes[1:])
            latest = changes[-1:]
            if len(changes) < _STEP:
                return ids, latest

    async def scan(self) -> tuple[set[bytes], list[Any]]:
        """All the shard's issues, and its last change."""
        shard, cursor, ids = self._shard, None, set[bytes]()
        # First, so that the next call reads again what changes during this one.
        latest = await shard.command("XREVRANGE", self._key, "+", "-", "COUNT", 1)
        while cursor != 0:
            cursor, scored = await shard.command(
                "ZSCAN", f"{shard.prefix}issues:touched", cursor or 0, "COUNT", _STEP
            )
            ids.update(key for key, _ in scored)
        self._had_issues = bool(ids)
        return ids, latest


class IssueIndex:
    """Each issue's service, kind, status and title, as of the last `refresh`."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._logs = [_ChangeLog(shard) for shard in shards]
        self._latest: list[list[Any] | None] = [None] * len(shards)
        self._refreshing = asyncio.Lock()
        self._groups: dict[Group, set[bytes]] = defaultdict(set)
        self._disputed: set[bytes] = set()  # These can regress without a change being logged.
        self.entries: dict[bytes, Entry] = {}

    async def refresh(self) -> None:
        async def changes(log: _ChangeLog, latest: list[Any] | None) -> tuple[set[bytes], Any]:
            if latest is not None and (found := await log.since(latest)):
                return found
            ids, latest = await log.scan()
            return ids | self.entries.keys(), latest  # Any of those may have gone.

        async with self._refreshing:
            found = await asyncio.gather(*map(changes, self._logs, self._latest))
            changed = list(self._disputed.union(*(ids for ids, _ in found)))
            for start in range(0, len(changed), _STEP):
                await self._read(changed[start : start + _STEP])
            self._latest = [latest for _, latest in found]

    def matching(
        self, wanted: IssueFilter, among: Set[bytes] | None = None
    ) -> tuple[set[bytes], Counter[IssueStatus]]:
        """The ids that match, apart from `since` and `request_id`, which `among` is for.

        Also how many of each status would, if any status did.
        """
        found, totals = set[bytes](), Counter[IssueStatus]()
        for group, ids in self._groups.items():
            if wanted.service in (None, group.service) and (
                not wanted.kinds or group.kind in wanted.kinds
            ):
                passed = ids if among is None else ids & among
                for word in wanted.words:
                    passed = self._with_word(passed, word)
                totals[group.status] += len(passed)
                if not wanted.statuses or group.status in wanted.statuses:
                    found |= passed
        return found, totals

    def _with_word(self, ids: Set[bytes], word: str) -> set[bytes]:
        entries = self.entries
        found = {key for key in ids if word in entries[key].title}
        if len(start := word.encode()) >= _SHORTEST_ID:
            found.update(key for key in ids if key.startswith(start))
        return found

    async def _read(self, ids: Collection[bytes]) -> None:
        states = await load_states(self._shards, ids)
        self._disputed.difference_update(ids)
        for key in ids:
            if old := self.entries.pop(key, None):
                self._groups[old.group].remove(key)
                if not self._groups[old.group]:
                    del self._groups[old.group]
        for key, state in states.items():
            head = state.head
            group = Group(sys.intern(head.service), sys.intern(head.kind), state.status)
            is_grave = head.kind != IssueKind.ERROR or head.grouped_by.startswith(_XID)
            self.entries[key] = Entry(group, head.title.casefold(), state.first_seen, is_grave)
            self._groups[group].add(key)
            if state.is_disputed:
                self._disputed.add(key)
