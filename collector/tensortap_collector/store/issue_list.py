"""Lists of issues: their orders, their totals and their pages."""

import asyncio
import contextlib
import dataclasses
import enum
import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field

from tensortap_collector.analyze.paces import Pace
from tensortap_collector.analyze.replicas import replica_of
from tensortap_collector.store import batches
from tensortap_collector.store.fleet import Fleet
from tensortap_collector.store.heartbeats import HeartbeatHeader, State
from tensortap_collector.store.issue_cursors import IssueCursor, IssueCursors
from tensortap_collector.store.issue_index import IssueFilter, IssueIndex
from tensortap_collector.store.issue_parts import (
    RATE_MINUTES,
    Issue,
    IssueStatus,
    load_issues,
    load_parts,
    rate_of,
)
from tensortap_collector.store.issue_workers import (
    UNRESOLVED,
    AffectedWorkers,
    IssueWorkers,
    can_have_had,
)
from tensortap_collector.store.requests import failures_of
from tensortap_collector.store.shard import Shard
from tensortap_proto.issue_kinds import VERDICTS, IssueKind
from tensortap_proto.stored_pb2 import IssueHead

# What lasts is reported once, so its rate says nothing. The other verdicts are about dead workers.
_LASTING = VERDICTS - {IssueKind.CRASH, IssueKind.VANISHED}
_GRAVE_RATE = 60.0  # A recent NaN, crash or Xid ranks as an error that comes once a second.
_HUNG_FOR = 10 * 60 * 1000  # milliseconds after a process that hung was last heard
_STEP = 1000  # issues in one call, during which Redis does nothing else
_FEW = 200  # are sorted by reading each, where more are picked from the timeline
_LARGE = 1000  # issues and processes, from which on a ranking is kept
_MAX_AGE_SECONDS = 5


class Order(enum.StrEnum):
    WORST = "worst"
    RATE = "rate"
    RECENT = "recent"


@dataclass(frozen=True, slots=True, kw_only=True)
class IssuePage:
    items: Sequence[Issue]
    next: bytes | None
    total: int  # that match
    by_status: Mapping[IssueStatus, int]  # that match, apart from their status
    earlier: int  # of the total, those on earlier pages
    newer: int  # and those that no page has, since they began after the first was read
    ongoing: Set[str]  # the items whose fault is still there; only if they are ranked


@dataclass(frozen=True, slots=True)
class _Ranking:
    """The issues that are happening now."""

    rates: Mapping[bytes, float] = field(default_factory=dict)
    ongoing: Set[bytes] = frozenset()
    orders: Mapping[Order, Sequence[bytes]] = field(default_factory=dict)
    expires: float = 0


class IssueList:
    """Reads what a page shows and what is happening now. The index answers for the rest."""

    def __init__(
        self, shards: Sequence[Shard], fleet: Fleet, index: IssueIndex, by_worker: IssueWorkers
    ) -> None:
        self._shards = shards
        self._fleet = fleet
        self._index = index
        self._by_worker = by_worker
        self._cursors = IssueCursors(shards[0])
        self._ranking = _Ranking()
        self._ranking_lock = asyncio.Lock()

    async def ids(self) -> list[bytes]:
        await self._index.refresh()
        return list(self._index.entries)

    async def page(
        self, wanted: IssueFilter, *, limit: int, after: bytes | None, period: str, order: Order
    ) -> IssuePage:
        """The first, as they are now, of the issues that no earlier page had.

        Raises `UnknownCursor`.
        """
        cursor = IssueCursor.parse(after) if after else None
        listed = await self._cursors.listed(cursor) if cursor else set()
        among: Set[bytes] | None = None
        if wanted.since:
            among = set().union(*await self._seen_since(wanted.since, wanted.service))
        requests = {}
        if wanted.request_id:
            requests = await failures_of(self._shards, wanted.request_id)
            among = requests.keys() if among is None else among & requests.keys()
        await self._index.refresh()
        matches, by_status = self._index.matching(wanted, among)
        rest = unlisted = matches - listed if listed else matches
        if cursor:
            entries = self._index.entries
            rest = {key for key in unlisted if entries[key].first_seen <= cursor.newest}

        ranking = await self._rank() if rest and order is not Order.RECENT else _Ranking()
        ranked = (key for key in ranking.orders.get(order, ()) if key in rest)
        ids = list(itertools.islice(ranked, limit))
        if len(ids) < limit:
            ids += await self._latest(rest.difference(ids), limit - len(ids), wanted.service)
        following = None
        if len(rest) > len(ids):
            following = await self._cursors.after(cursor or await self._first_cursor(), ids)
        issues = await load_issues(self._shards, ids, period)
        return IssuePage(
            items=[
                # With the rate that put it in its place.
                dataclasses.replace(
                    one, request=requests.get(key), rate=ranking.rates.get(key, one.rate)
                )
                for key in ids
                if (one := issues.get(key))
            ],
            next=following,
            total=len(matches),
            by_status={status: by_status[status] for status in IssueStatus},
            earlier=len(matches) - len(unlisted),
            newer=len(unlisted) - len(rest),
            ongoing={key.decode() for key in ids if key in ranking.ongoing},
        )

    async def _first_cursor(self) -> IssueCursor:
        """By the issues' own times, since the clocks of workers and collectors differ."""
        timeline = batches.descend(
            self._shards, "issues:timeline", batches.EVERYTHING, below=b"\xff"
        )
        async with contextlib.aclosing(timeline):
            async for position, _ in timeline:
                return IssueCursor(int.from_bytes(position[:8]))
        return IssueCursor(0)

    async def _latest(self, ids: Set[bytes], count: int, service: str | None) -> list[bytes]:
        """So many of them, the most recently seen first."""
        found: dict[bytes, None] = {}
        if len(ids) > _FEW:
            timeline = batches.descend(
                self._shards, "issues:timeline", _facet(service), below=b"\xff"
            )
            async with contextlib.aclosing(timeline):
                async for position, _ in timeline:
                    if position[8:] in ids:
                        found[position[8:]] = None
                        if len(found) == count:
                            return list(found)
        # After a descent, these are the ones that recurred meanwhile, which put them above it.
        others = ids - found.keys()
        times = await asyncio.gather(*(load_parts(s, others, ["last"]) for s in self._shards))
        last = dict.fromkeys(others, 0)
        for key, part in itertools.chain(*times):
            last[key] = max(last[key], int(part.get("last", 0)))
        return [*sorted(last, key=lambda key: (last[key], key), reverse=True), *found][:count]

    async def _seen_since(self, since: int, service: str | None = None) -> list[dict[bytes, int]]:
        """For each shard, the ids and when it last saw each."""
        within = _facet(service)
        bounds = b"[" + within + since.to_bytes(8), b"(" + within + b"\xff"
        replies = await asyncio.gather(
            *(s.command("ZRANGEBYLEX", f"{s.prefix}issues:timeline", *bounds) for s in self._shards)
        )
        start, end = len(within), len(within) + 8
        return [{one[end:]: int.from_bytes(one[start:end]) for one in reply} for reply in replies]

    async def _rank(self) -> _Ranking:
        async with self._ranking_lock:
            if time.monotonic() >= self._ranking.expires:
                self._ranking = await self._rank_afresh()
            return self._ranking

    async def _rank_afresh(self) -> _Ranking:
        now = time.time()
        recent = await self._seen_since(int(now - 60 * (RATE_MINUTES + 1)) * 10**6)
        rates, last_seen = defaultdict[bytes, float](float), defaultdict[bytes, int](int)

        async def add(shard: Shard, seen: Mapping[bytes, int]) -> None:
            for ids in _steps(seen):
                for key, part in await load_parts(shard, ids, ["trend:1h"]):
                    if rate := rate_of([part.get("trend:1h", b"")], now):
                        rates[key] += rate
                    last_seen[key] = max(last_seen[key], seen[key])

        await asyncio.gather(*map(add, self._shards, recent))
        lasting = await self._by_worker.of_kinds(None, _LASTING, UNRESOLVED)
        last_seen.update((one.id.encode(), one.state.last_seen) for one in lasting)
        over = {one.id.encode() for one in lasting if one.state.recovered_at}
        unended = [one for one in lasting if not one.state.recovered_at]
        headers = await self._fleet.heartbeats.headers() if unended else []
        ongoing = await self._ongoing(unended, headers)

        def gravity(key: bytes) -> tuple[bool, bool, float, float, int, bytes]:
            entry, rate = self._index.entries[key], rates.get(key, 0)
            weight = max(rate, _GRAVE_RATE) if entry.is_grave and key not in over else rate
            return (
                key in ongoing,
                entry.group.status in UNRESOLVED,
                weight,
                rate,
                last_seen[key],
                key,
            )

        happening = (rates.keys() | ongoing) & self._index.entries.keys()
        orders = {
            Order.WORST: sorted(happening, key=gravity, reverse=True),
            Order.RATE: sorted(
                rates, key=lambda key: (rates[key], last_seen[key], key), reverse=True
            ),
        }
        is_large = len(rates) + len(lasting) + len(headers) >= _LARGE
        expires = time.monotonic() + _MAX_AGE_SECONDS if is_large else 0
        return _Ranking(dict(rates), ongoing, orders, expires)

    async def _ongoing(
        self, verdicts: Sequence[AffectedWorkers], headers: Sequence[HeartbeatHeader]
    ) -> set[bytes]:
        """Those that a process still has. Its successor under the same worker's id does not."""
        now = max((one.seen for one in headers), default=0)  # by Redis's clock
        processes = defaultdict(list)
        for one in headers:
            processes[one.service, one.worker].append(one)
        slow: list[Pace] = []
        if any(one.state.head.kind == IssueKind.SLOW for one in verdicts):
            slow = [one for one in await self._fleet.paces.read() if one.slow]
        found = set()
        for verdict in verdicts:
            head = verdict.state.head
            had_it = [
                one
                for worker, share in verdict.shares.items()
                for one in processes.get((head.service, worker), ())
                if can_have_had(one.started, share.last_seen or verdict.state.last_seen)
                and _can_still_have(one, head.kind, now)
            ]
            if had_it and (head.kind != IssueKind.SLOW or await self._is_slow(head, had_it, slow)):
                found.add(verdict.id.encode())
        return found

    async def _is_slow(
        self, head: IssueHead, processes: Sequence[HeartbeatHeader], slow: Sequence[Pace]
    ) -> bool:
        """Whether one of their replicas is. A pace may name another rank than the issue did."""
        own = [one for one in slow if one.service == head.service and head.model in ("", one.model)]
        if not own or {one.worker for one in own} & {one.worker for one in processes}:
            return bool(own)
        heard = await self._fleet.heartbeats.details(processes)
        return bool({one.replica for one in own} & {replica_of(one.worker) for one in heard})


def _can_still_have(process: HeartbeatHeader, kind: str, now: int) -> bool:
    if kind == IssueKind.STUCK and process.state in (State.VANISHED, State.UNREACHABLE):
        return now - process.seen < _HUNG_FOR  # A hang can silence it.
    return process.state is State.LIVE


def _facet(service: str | None) -> bytes:
    return batches.facet("service", service) if service else batches.EVERYTHING


def _steps(ids: Collection[bytes]) -> list[list[bytes]]:
    ordered = list(ids)
    return [ordered[start : start + _STEP] for start in range(0, len(ordered), _STEP)]
