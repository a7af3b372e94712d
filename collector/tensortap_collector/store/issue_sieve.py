"""Rules most issues out of a search, from a copy of their titles, kinds and statuses.

Shards may disagree about an issue, so it passes if any shard's part of it could make it match.
What passes has still to be checked, so a copy of a part that has been trimmed does no harm.
"""

import asyncio
from collections.abc import Sequence, Set

from tensortap_collector.store.issue_copy import IssueCopy, Parts
from tensortap_collector.store.issue_parts import IssueStatus
from tensortap_collector.store.shard import Shard

_SHORTEST_ID = 6  # less of it would match by chance


def begins_id(word: str, issue_id: bytes) -> bool:
    return len(word) >= _SHORTEST_ID and issue_id.startswith(word.encode())


class Sieve:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._copies = [IssueCopy(shard) for shard in shards]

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


def _by_head(parts: Parts, words: Sequence[str], kinds: Set[str]) -> Set[bytes]:
    for word in words:
        parts = {key: part for key, part in parts.items() if word in part.text}
    return {key for key, part in parts.items() if not kinds or part.kind in kinds}


def _by_status(shards: Sequence[Parts], statuses: Set[str]) -> set[bytes]:
    passed: set[bytes] = set()
    for parts in shards:
        passed.update([key for key, part in parts.items() if part.mark.status in statuses])
    if IssueStatus.REGRESSED in statuses:
        for key in _by_status(shards, {IssueStatus.RESOLVED}) - passed:
            mark, *others = {parts[key].mark for parts in shards if key in parts}
            if mark.regressed or others:  # a shard that missed the status notes no regression
                passed.add(key)
    return passed
