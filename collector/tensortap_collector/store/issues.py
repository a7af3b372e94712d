"""Reads issues. Each shard counts the occurrences in its own batches, and these are merged here."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import zstandard

from tensortap_collector.analyze.findings import RECENT_SAMPLES
from tensortap_collector.store import timeline, worker_sketch
from tensortap_collector.store.page import Page
from tensortap_collector.store.shard import Shard
from tensortap_proto.stored_pb2 import IssueHead, Occurrence

_MAX_VALUES = 100

_decompress = zstandard.ZstdDecompressor().decompress


@dataclass(frozen=True, slots=True)
class Issue:
    id: str
    head: IssueHead
    count: int
    workers: int
    first_seen: int
    last_seen: int
    status: str = "open"


@dataclass(frozen=True, slots=True)
class Breakdown:
    values: Sequence[tuple[str, int]]  # the most frequent first
    other: int


@dataclass(frozen=True, slots=True)
class IssueDetails:
    issue: Issue
    samples: Sequence[Occurrence]  # the most specific, then the recent ones
    breakdowns: Mapping[str, Breakdown]


class IssueReader:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards

    async def page(self, *, service: str | None, limit: int, after: bytes | None) -> Page[Issue]:
        """The most recently seen first."""
        after = after or b"\xff"
        within = timeline.facet("service", service) if service else timeline.EVERYTHING
        found: list[tuple[bytes, Issue]] = []
        met: set[bytes] = set()
        waiting: dict[bytes, bytes] = {}  # id -> position

        async def load_waiting() -> None:
            issues = await self._load(waiting)
            for issue_id, position in waiting.items():
                issue = issues.get(issue_id)
                # Another shard may have seen it later, which put it on an earlier page.
                if issue and issue.last_seen.to_bytes(8) + issue_id < after:
                    found.append((position, issue))
            waiting.clear()

        async for position, _ in timeline.descend(
            self._shards, "issues:timeline", within, below=after
        ):
            if (issue_id := position[8:]) not in met:
                met.add(issue_id)
                waiting[issue_id] = position
            if len(waiting) > limit:
                await load_waiting()
                if len(found) > limit:
                    break
        if waiting:
            await load_waiting()
        return Page.first(found, limit)

    async def details(self, issue_id: str) -> IssueDetails | None:
        issue = (await self._load([issue_id.encode()])).get(issue_id.encode())
        replies = await asyncio.gather(*(s.run("issue_details", issue_id) for s in self._shards))
        parts = [reply for reply in replies if reply]
        if issue is None or not parts:
            return None
        _, best = min((rank, best) for rank, best, _, _ in parts)
        others = {sample for _, _, recent, _ in parts for sample in recent} - {best}
        recent = sorted(map(_unpack, sorted(others)), key=lambda o: -o.time_unix_micro)
        return IssueDetails(
            issue,
            [_unpack(best), *recent[:RECENT_SAMPLES]],
            _merge_breakdowns(breakdown for *_, breakdowns in parts for breakdown in breakdowns),
        )

    async def _load(self, ids: Iterable[bytes]) -> dict[bytes, Issue]:
        parts = defaultdict(list)
        for reply in await asyncio.gather(*(shard.run("issues", *ids) for shard in self._shards)):
            for issue_id, *part in reply:
                parts[issue_id].append(part)
        return {issue_id: _merge(issue_id, found) for issue_id, found in parts.items()}


def _merge(issue_id: bytes, parts: list[list[bytes]]) -> Issue:
    ranks, heads, counts, firsts, lasts, sketches = zip(*parts, strict=True)
    return Issue(
        id=issue_id.decode(),
        head=IssueHead.FromString(heads[ranks.index(min(ranks))]),
        count=sum(map(int, counts)),
        workers=worker_sketch.count(sketches),
        first_seen=min(map(int, firsts)),
        last_seen=max(map(int, lasts)),
    )


def _merge_breakdowns(parts: Iterable[Any]) -> dict[str, Breakdown]:
    totals: Counter[str] = Counter()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, total, pairs in parts:
        totals[name.decode()] += int(total)
        for value, count in zip(pairs[::2], pairs[1::2], strict=True):
            counts[name.decode()][value.decode()] += int(float(count))
    breakdowns = {}
    for dimension, total in sorted(totals.items()):
        values = sorted(counts[dimension].items(), key=lambda v: (-v[1], v[0]))[:_MAX_VALUES]
        breakdowns[dimension] = Breakdown(values, total - sum(count for _, count in values))
    return breakdowns


def _unpack(sample: bytes) -> Occurrence:
    return Occurrence.FromString(_decompress(sample))
