"""Which workers have had which issues, how often and how lately.

An issue's breakdown keeps only its most frequent workers, and no times. This has them all.
"""

import asyncio
import math
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set
from typing import Any, NamedTuple

from tensortap_collector.analyze.facts import Finding
from tensortap_collector.store import batches, scripts
from tensortap_collector.store.issue_index import IssueFilter, IssueIndex
from tensortap_collector.store.issue_parts import IssueState, IssueStatus, load_states
from tensortap_collector.store.shard import UINT64, Shard

UNRESOLVED = frozenset({IssueStatus.OPEN, IssueStatus.REGRESSED})

_FADING = 5 * 60 * 10**6  # An occurrence's weight falls by a factor of e in this time.
_MAX_WORKERS = 8192  # of one issue on one shard
_STEP = 200  # issues in one call, during which Redis does nothing else
_CLOCKS = 10 * 10**6  # A worker's start is by its own clock, and a verdict may be by Redis's.
_SHARE = struct.Struct(">ddd")  # the fields of `Share`

scripts.define(WORKER_SHARE=_SHARE, FADING=_FADING, MAX_ISSUE_WORKERS=_MAX_WORKERS)


class Share(NamedTuple):
    """One worker's part in one issue."""

    last_seen: int  # in microseconds, or 0 if an earlier version stored it
    total: int
    weight: float  # its occurrences, each fading with its age at `last_seen`

    def weight_at(self, when: int) -> float:
        return self.weight * math.exp(min(self.last_seen - when, 0) / _FADING)

    def plus(self, other: "Share") -> "Share":
        last = max(self.last_seen, other.last_seen)
        return Share(last, self.total + other.total, self.weight_at(last) + other.weight_at(last))


class AffectedWorkers(NamedTuple):
    id: str  # the issue's
    state: IssueState
    shares: dict[str, Share]  # by worker


_Shares = dict[bytes, dict[str, Share]]  # by issue and worker


def can_have_had(started: int, last_seen: int) -> bool:
    """A worker's id can outlast a restart, and an issue says nothing of a later process."""
    return started <= last_seen + _CLOCKS


def pack_shares(findings: Iterable[Finding]) -> dict[str, bytes]:
    """For `add_workers` in lua/issues.lua."""
    reported: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for finding in findings:
        if reports := finding.count + finding.shared:
            time = finding.occurrence.time_unix_micro + finding.skew
            reported[finding.worker.id].append((time, reports))
    return {worker: _SHARE.pack(*_share_of(own)) for worker, own in reported.items() if worker}


def _share_of(reported: Sequence[tuple[int, int]]) -> Share:
    """The sum of so many reports at each of these times."""
    last = max(reported)[0]
    weight = sum([count * math.exp((time - last) / _FADING) for time, count in reported])
    return Share(last, sum([count for _, count in reported]), weight)


class IssueWorkers:
    """Reads the workers of issues. A regressed one has only those since it was resolved."""

    def __init__(self, shards: Sequence[Shard], index: IssueIndex) -> None:
        self._shards, self._index = shards, index

    async def of_issue(self, issue_id: str, *, since: int = 0) -> dict[str, Share]:
        """Whatever its status."""
        return (await self._read([issue_id.encode()], since)).get(issue_id.encode(), {})

    async def of_kinds(
        self, service: str | None, kinds: Set[str], statuses: Set[str]
    ) -> list[AffectedWorkers]:
        """However long ago they were last seen."""
        await self._index.refresh()
        ids, _ = self._index.matching(IssueFilter(service=service, kinds=kinds, statuses=statuses))
        states = await self._states(ids, statuses)
        return _join(states, await self._read(states, 0))

    async def recent(
        self, service: str | None, statuses: Set[str], *, seconds: float
    ) -> list[AffectedWorkers]:
        since = time.time_ns() // 1000 - int(seconds * 10**6)
        return await self._search(service, statuses, since, None)

    async def of_worker(self, service: str, worker: str) -> list[AffectedWorkers]:
        """All its unresolved issues, each with only its share."""
        return await self._search(service, UNRESOLVED, 0, [worker])

    async def of_workers(self, service: str, workers: Sequence[str]) -> list[AffectedWorkers]:
        """The issues of any of them, whatever their status. There must be at least one worker."""
        return await self._search(service, set(IssueStatus), 0, workers)

    async def _search(
        self, service: str | None, statuses: Set[str], since: int, workers: Sequence[str] | None
    ) -> list[AffectedWorkers]:
        within = batches.facet("service", service) if service else batches.EVERYTHING

        async def scan(shard: Shard) -> Iterable[Any]:
            # Upwards, so that an issue which recurs meanwhile is met again, and never missed.
            found, after = {}, within + UINT64.pack(since)
            while after:
                after, rows = await shard.call(
                    "scan_issue_workers",
                    within=within,
                    after=after,
                    count=_STEP,
                    since=since,
                    workers=workers,
                )
                found.update(rows)
            return found.items()

        shares = _merge(await asyncio.gather(*map(scan, self._shards)))
        return _join(await self._states(shares, statuses), shares)

    async def _states(self, ids: Collection[bytes], statuses: Set[str]) -> dict[bytes, IssueState]:
        found: dict[bytes, IssueState] = {}
        for some in _steps(ids):
            found |= await load_states(self._shards, some)
        return {key: state for key, state in found.items() if state.status in statuses}

    async def _read(self, ids: Collection[bytes], since: int) -> _Shares:
        replies: list[Any] = []
        for some in _steps(ids):
            calls = (
                s.call("read_issue_workers", ids=some, since=since, workers=None)
                for s in self._shards
            )
            replies += await asyncio.gather(*calls)
        return _merge(replies)


def _steps(ids: Collection[bytes]) -> list[list[bytes]]:
    listed = list(ids)
    return [listed[start : start + _STEP] for start in range(0, len(listed), _STEP)]


def _merge(replies: Iterable[Iterable[Any]]) -> _Shares:
    merged: _Shares = defaultdict(dict)
    for rows in replies:
        for key, pairs in rows:
            shares = merged[key]
            for name, packed in zip(pairs[::2], pairs[1::2], strict=True):
                last, total, weight = _SHARE.unpack(packed)
                worker, share = name.decode(), Share(int(last), int(total), weight)
                shares[worker] = shares[worker].plus(share) if worker in shares else share
    return merged


def _join(states: dict[bytes, IssueState], shares: _Shares) -> list[AffectedWorkers]:
    """The most recently seen first."""
    found = []
    for key, state in states.items():
        own = shares.get(key, {})
        if state.status is IssueStatus.REGRESSED:
            own = {name: s for name, s in own.items() if not 0 < s.last_seen <= state.status_at}
        if own:
            found.append(AffectedWorkers(key.decode(), state, own))
    return sorted(found, key=lambda one: (-one.state.last_seen, one.id))
