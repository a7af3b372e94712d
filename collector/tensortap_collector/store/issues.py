"""Lists issues, reads one in full, sets its status, and trims them."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import zstandard

from tensortap_collector.analyze.blame import Blame, Spread, blame
from tensortap_collector.analyze.census import Census
from tensortap_collector.analyze.occurrences import RECENT_SAMPLES
from tensortap_collector.otlp.redaction import read_redacted
from tensortap_collector.store import scripts
from tensortap_collector.store.fleet import Fleet
from tensortap_collector.store.issue_index import IssueFilter as IssueFilter
from tensortap_collector.store.issue_index import IssueIndex
from tensortap_collector.store.issue_list import IssueList, IssuePage, Order
from tensortap_collector.store.issue_parts import (
    Issue,
    IssueState,
    IssueStatus,
    count_distinct,
    load_issues,
    load_parts,
    load_states,
)
from tensortap_collector.store.issue_workers import IssueWorkers
from tensortap_collector.store.shard import Shard
from tensortap_proto.redaction import redact
from tensortap_proto.stored_pb2 import IssueHead, Occurrence

_SLACK = 120 * 10**6  # for clocks, and for the time that it takes to notice a death
_MAX_VALUES = 100  # of one breakdown
_ROUND = 500  # the most states that are read at once
_TRIMMED_AT_ONCE = 100  # so that ingest gets its turn in between

scripts.define(MAX_BREAKDOWN_VALUES=_MAX_VALUES, RECENT_SAMPLES=RECENT_SAMPLES)

_decompress = zstandard.ZstdDecompressor().decompress


@dataclass(frozen=True, slots=True)
class Breakdown:
    values: Sequence[tuple[str, int]]  # the most frequent first
    other: int


@dataclass(frozen=True, slots=True)
class IssueDetails:
    issue: Issue
    samples: Sequence[Occurrence]  # the most specific, then the recent ones
    breakdowns: Mapping[str, Breakdown]
    fleet: Census  # of the service
    blame: Blame


class Issues:
    """The issues of all the shards, merged."""

    def __init__(self, shards: Sequence[Shard], fleet: Fleet) -> None:
        self._shards = shards
        self._fleet = fleet
        index = IssueIndex(shards)
        self.by_worker = IssueWorkers(shards, index)
        self._list = IssueList(shards, fleet, index, self.by_worker)

    async def page(
        self,
        wanted: IssueFilter,
        *,
        limit: int,
        after: bytes | None,
        period: str = "1h",
        order: Order = Order.RECENT,
    ) -> IssuePage:
        """Raises `UnknownCursor` unless `after` is the `next` of a recent page."""
        return await self._list.page(wanted, limit=limit, after=after, period=period, order=order)

    async def get(self, issue_id: str, *, period: str = "1h") -> Issue | None:
        return (await load_issues(self._shards, [issue_id.encode()], period)).get(issue_id.encode())

    async def details(self, issue_id: str, *, period: str = "1h") -> IssueDetails | None:
        replies = await asyncio.gather(
            *(s.call("read_issue_details", id=issue_id) for s in self._shards)
        )
        issue = await self.get(issue_id, period=period)
        parts = [reply for reply in replies if reply]
        if issue is None or not parts:
            return None
        _, best = min((rank, best) for rank, best, _, _ in parts)
        others = {sample for _, _, recent, _ in parts for sample in recent} - {best}
        recent = sorted(map(_unpack, sorted(others)), key=lambda o: -o.time_unix_micro)
        breakdowns = _merge_breakdowns(one for *_, breakdowns in parts for one in breakdowns)
        fleet = await self._fleet.census(issue.state.head.service)
        # Every report names a worker, and this total is of the same moment as the values.
        reports = _total(breakdowns["worker"]) if "worker" in breakdowns else issue.count
        occurrences = Spread(
            total=min(issue.count, reports),
            reports=reports,
            counts={name: dict(breakdown.values) for name, breakdown in breakdowns.items()},
        )
        first, last = issue.first_seen - _SLACK, issue.state.last_seen + _SLACK
        blamed = blame(
            occurrences,
            fleet.replicas,
            kind=issue.state.head.kind,
            workers=issue.workers,
            configured=[
                one for one in fleet.configured if one.started < last and one.ended > first
            ],
        )
        samples = [_unpack(best), *recent[:RECENT_SAMPLES]]
        return IssueDetails(issue, samples, breakdowns, fleet, blamed)

    async def workers(self, issue_id: str, *, since: int = 0) -> set[str]:
        """Those that have had the issue, from that time on."""
        return set(await self.by_worker.of_issue(issue_id, since=since))

    async def samples(self, ids: Collection[str]) -> dict[str, tuple[str, Occurrence]]:
        """For those that are stored, the service and the occurrence that gave the title."""
        keys, fields = [issue_id.encode() for issue_id in ids], ("rank", "head", "best")
        replies = await asyncio.gather(*(load_parts(s, keys, fields) for s in self._shards))
        parts = [(key, part) for reply in replies for key, part in reply if "best" in part]
        parts.sort(key=lambda found: found[1]["rank"], reverse=True)  # so that the lowest stays
        return {
            key.decode(): (IssueHead.FromString(part["head"]).service, _unpack(part["best"]))
            for key, part in parts
        }

    async def set_status(self, issue_id: str, status: IssueStatus) -> Issue | None:
        """On every shard, since each has to recognise a regression by itself."""
        if (issue := await self.get(issue_id)) is None:
            return None
        now = max(time.time_ns() // 1000, issue.state.status_at + 1)  # collectors' clocks differ
        await asyncio.gather(
            *(
                s.call("set_issue_status", id=issue_id, status=status, time=str(now))
                for s in self._shards
            )
        )
        return await self.get(issue_id)

    async def note_recovery(self, issue_id: str, time: int) -> None:
        """Its hangs have ended. That holds until its next occurrence."""
        calls = (s.call("note_issue_recovery", id=issue_id, time=str(time)) for s in self._shards)
        await asyncio.gather(*calls)

    async def states(self) -> dict[str, IssueState]:
        """Of every issue, by id."""
        found: dict[bytes, IssueState] = {}
        ids = await self._list.ids()
        for start in range(0, len(ids), _ROUND):
            found |= await load_states(self._shards, ids[start : start + _ROUND])
        return {key.decode(): state for key, state in found.items()}

    async def trim(self, shard: Shard, limits: Mapping[str, int]) -> None:
        """Brings one shard within its limits. An issue leaves all shards or none, so that its
        count never falls."""
        others = [other for other in self._shards if other is not shard]
        while surplus := await shard.call("surplus_issues", limits=limits, most=_TRIMMED_AT_ONCE):
            ids = [issue_id for issue_id, *_ in surplus]
            arrivals = await asyncio.gather(*(s.call("issue_arrivals", ids=ids) for s in others))
            spared, doomed = {}, {}
            for n, (issue_id, touched, makes_room, is_single) in enumerate(surplus):
                elsewhere = max((times[n] for times in arrivals), default=0)
                if elsewhere > touched or (elsewhere and is_single):
                    spared[issue_id] = elsewhere
                else:
                    doomed[issue_id] = bool(makes_room)
            if spared:
                await shard.call("spare_issues", times=spared)
            if doomed:
                await asyncio.gather(*(s.call("remove_issues", doomed=doomed) for s in others))
                # Last, so that this shard names them again if another could not be reached.
                await shard.call("remove_issues", doomed=doomed)

    async def overflow(self) -> tuple[int, int]:
        """How many distinct issues were evicted to make room, and how many occurrences."""
        occurrences = await asyncio.gather(
            *(s.command("HGET", f"{s.prefix}state", "occurrences_evicted") for s in self._shards)
        )
        sketches = await asyncio.gather(
            *(s.command("GET", f"{s.prefix}issues:evicted") for s in self._shards)
        )
        return count_distinct(list(filter(None, sketches))), sum(int(n or 0) for n in occurrences)


def _total(breakdown: Breakdown) -> int:
    return breakdown.other + sum(count for _, count in breakdown.values)


def _merge_breakdowns(parts: Iterable[Any]) -> dict[str, Breakdown]:
    totals: Counter[str] = Counter()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, total, pairs in parts:
        totals[name.decode()] += int(total)
        for value, count in zip(pairs[::2], pairs[1::2], strict=True):
            counts[name.decode()][redact(value.decode())] += count
    breakdowns = {}
    for dimension, total in sorted(totals.items()):
        values = sorted(counts[dimension].items(), key=lambda v: (-v[1], v[0]))[:_MAX_VALUES]
        breakdowns[dimension] = Breakdown(values, total - sum(count for _, count in values))
    return breakdowns


def _unpack(sample: bytes) -> Occurrence:
    return read_redacted(_decompress(sample), Occurrence)
