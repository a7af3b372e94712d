"""Rules most issues out of a search, for far less than reading their states would cost.

Shards may disagree about an issue, so it passes if any shard's part of it could make it match.
What passes has still to be checked.
"""

import asyncio
from collections.abc import Sequence, Set
from typing import Any

from tensortap_collector.store.issue_parts import IssueStatus
from tensortap_collector.store.shard import Shard

_STEP = 1000  # issues in one call, during which Redis does nothing else
_SHORTEST_ID = 6  # less of it would match by chance


def begins_id(word: str, issue_id: bytes) -> bool:
    return len(word) >= _SHORTEST_ID and issue_id.startswith(word.encode())


async def by_head(shards: Sequence[Shard], words: Sequence[str], kinds: Set[str]) -> set[bytes]:
    passed: set[bytes] = set()
    for joined, heads in await _scan(shards, "issue_heads"):
        # A serialised head holds its title and its kind as UTF-8, so it need not be parsed.
        texts = [head.decode(errors="replace").casefold() for head in heads]
        left = list(zip(joined.split(), texts, strict=True))
        for word in words:
            in_ids = word.encode() in joined
            left = [
                (key, text)
                for key, text in left
                if word in text or (in_ids and begins_id(word, key))
            ]
        passed.update(key for key, text in left if not kinds or any(k in text for k in kinds))
    return passed


async def by_status(shards: Sequence[Shard], statuses: Set[str]) -> set[bytes]:
    steps = await _scan(shards, "issue_statuses")
    opened, resolved, muted, occurred = (
        set(b" ".join(lists).split()) for lists in zip(*steps, strict=True)
    )
    possible = {
        IssueStatus.OPEN: opened,
        IssueStatus.REGRESSED: resolved & occurred,
        IssueStatus.RESOLVED: resolved,
        IssueStatus.MUTED: muted,
    }
    return set().union(*(ids for status, ids in possible.items() if status in statuses))


async def _scan(shards: Sequence[Shard], script: str) -> list[Any]:
    """What each step in each shard returned, without its cursor."""
    steps = []

    async def scan(shard: Shard) -> None:
        cursor = None
        while cursor != b"0":
            cursor, *found = await shard.run(script, cursor or 0, _STEP)
            steps.append(found)

    await asyncio.gather(*map(scan, shards))
    return steps
