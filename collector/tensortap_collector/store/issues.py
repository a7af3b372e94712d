"""Lists issues, reads one in full, sets its status, and trims them."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import zstandard

from tensortap_collector.analyze.blame import Blame, Spread, blame
from tensortap_collector.analyze.census import Census
from tensortap_collector.analyze.occurrences import RECENT_SAMPLES, place_of
from tensortap_collector.otlp.redaction import read_redacted
from tensortap_collector.store import breakdowns, scripts
from tensortap_collector.store.breakdowns import WHOLE_LIFE, Breakdown, Slice, Window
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
from tensortap_collector.store.requests import failures_of
from tensortap_collector.store.shard import Shard
from tensortap_proto.issue_kinds import VERDICTS
from tensortap_proto.stored_pb2 import FailedRequest, IssueHead, Occurrence

_SLACK = 120 * 10**6  # for clocks, and for the time that it takes to notice a death
_ROUND = 500  # the most states that are read at once
_TRIMMED_AT_ONCE = 100  # so that ingest gets its turn in between

scripts.define(RECENT_SAMPLES=RECENT_SAMPLES)

_decompress = zstandard.ZstdDecompressor().decompress


@dataclass(frozen=True, slots=True)
class IssueDetails:
    issue: Issue
    samples: Sequence[Occurrence]  # the most specific, the recent ones, and the featured one
    featured: Occurrence  # the one to show first
    window: Window  # that the breakdowns and the blame cover
    breakdowns: Mapping[str, Breakdown]
    whole_life: Sequence[Slice]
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

    async def details(self, issue_id: str, *, period: str | None = None) -> IssueDetails | None:
        """`period` is as `breakdowns.choose` takes it. The trend is the last hour's by default."""
        kept, (slices, resolved_at), issue = await asyncio.gather(
            self._kept(issue_id),
            breakdowns.load_slices(self._shards, issue_id),
            self.get(issue_id, period="30d" if period == WHOLE_LIFE else period or "1h"),
        )
        if issue is None or not kept:
            return None
        _, best = min((rank, best) for rank, best, _ in kept)
        others = {sample for _, _, recent in kept for sample in recent} - {best}
        recent = sorted(map(_unpack, sorted(others)), key=lambda o: -o.time_unix_micro)
        window = breakdowns.choose(slices, resolved_at, period)
        counted = breakdowns.add_up(window.slices)
        fleet = await self._fleet.census(issue.state.head.service)
        blamed = _blame(issue, window, counted, fleet)
        samples = [_unpack(best), *recent[:RECENT_SAMPLES]]
        spare = [
            *recent[RECENT_SAMPLES:],
            *(_unpack(s.typical) for s in window.slices if s.typical),
        ]
        is_verdict = issue.state.head.kind in VERDICTS
        featured = _featured([*samples, *spare], blamed, since=window.start, latest=is_verdict)
        samples += [featured] if featured not in samples else []
        return IssueDetails(issue, samples, featured, window, counted, slices, fleet, blamed)

    async def breakdowns(self, issue_id: str) -> dict[str, Breakdown]:
        """Over the issue's whole life."""
        slices, _ = await breakdowns.load_slices(self._shards, issue_id)
        return breakdowns.add_up(slices)

    async def workers(self, issue_id: str, *, since: int = 0) -> set[str]:
        """Those that have had the issue, from that time on."""
        return set(await self.by_worker.of_issue(issue_id, since=since))

    async def failure(self, issue_id: str, request_id: str) -> FailedRequest | None:
        """Where and when the request first met the issue, while its record is held."""
        return (await failures_of(self._shards, request_id)).get(issue_id.encode())

    async def _kept(self, issue_id: str) -> list[tuple[bytes, bytes, list[bytes]]]:
        """Each shard's best sample after its rank, and its recent ones."""
        calls = (shard.call("read_issue_samples", id=issue_id) for shard in self._shards)
        return [reply for reply in await asyncio.gather(*calls) if reply]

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


def _blame(issue: Issue, window: Window, counted: Mapping[str, Breakdown], fleet: Census) -> Blame:
    workers = counted.get("worker", Breakdown((), 0))  # Every report names one.
    occurrences = Spread(
        total=min(window.count, workers.total),
        reports=workers.total,
        counts={name: dict(breakdown.values) for name, breakdown in counted.items()},
        is_part=bool(workers.other) and not window.is_whole,
    )
    first = max(window.start, issue.first_seen) - _SLACK
    last = issue.state.last_seen + _SLACK
    return blame(
        occurrences,
        fleet.replicas,
        kind=issue.state.head.kind,
        workers=issue.workers if window.is_whole or workers.other else len(workers.values),
        configured=[one for one in fleet.configured if one.started < last and one.ended > first],
    )


def _featured(
    samples: Sequence[Occurrence], blamed: Blame, *, since: int, latest: bool
) -> Occurrence:
    """The culprit's latest that tells as much as the first, which gave the title.

    With no culprit it is that first one, unless it is from before `since`. Verdicts take the
    `latest`: all are as specific, and the first may be of a replica that has long been well.
    """
    best, culprit = samples[0], blamed.culprit

    def merit(sample: Occurrence) -> tuple[bool, ...]:
        is_culprit = bool(culprit and place_of(sample).get(culprit.dimension) in culprit.values)
        tells_as_much = (
            (sample.tensor, sample.anomaly.tensor) == (best.tensor, best.anomaly.tensor)
            and bool(sample.stack) >= bool(best.stack)
            and sample.HasField("last_steps") >= best.HasField("last_steps")
        )
        is_inside = sample.time_unix_micro >= since
        leads = sample is best and is_inside and not (culprit or latest)
        return is_culprit, is_inside, tells_as_much, leads

    return max(samples, key=lambda sample: (merit(sample), sample.time_unix_micro))


def _unpack(sample: bytes) -> Occurrence:
    return read_redacted(_decompress(sample), Occurrence)
