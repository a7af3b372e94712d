"""Merges the shards' parts of an issue. Each shard counts the occurrences in its own batches.

Distinct workers are counted by a sketch of their smallest hashes (k minimum values). Unlike a
HyperLogLog it is exact until it is full, and the shards' sketches merge without a write.
"""

import asyncio
import enum
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from tensortap_collector.otlp.redaction import read_redacted
from tensortap_collector.store import scripts
from tensortap_collector.store.shard import UINT64, Shard
from tensortap_proto.stored_pb2 import FailedRequest, IssueHead

PERIODS = {"1h": (60, 60), "24h": (3600, 24), "30d": (86400, 30)}  # seconds a bucket, and buckets
RATE_MINUTES = 5

_BUCKET = struct.Struct(">Id")  # its number since 1970, and its count
_MAX_SKETCH = 2048  # hashes
_SKETCH_BITS = 52  # of a hash: a Lua number holds them all

scripts.define(
    BUCKET=_BUCKET,
    TRENDS=[(f"trend:{name}", step // 60, length) for name, (step, length) in PERIODS.items()],
    MAX_SKETCH=_MAX_SKETCH,
    SKETCH_BITS=_SKETCH_BITS,
)


@dataclass(frozen=True, slots=True)
class Trend:
    start: int
    step_seconds: int
    counts: Sequence[int]  # the last bucket is the current one


def pack_trend(minutes: Mapping[int, int]) -> bytes:
    return b"".join(_BUCKET.pack(*bucket) for bucket in sorted(minutes.items()))


def merge_trends(parts: Iterable[bytes], period: str) -> Trend:
    step, length = PERIODS[period]
    oldest = int(time.time()) // step - length + 1
    counts = [0] * length
    for bucket, count in _BUCKET.iter_unpack(b"".join(parts)):
        if bucket >= oldest:
            counts[min(bucket - oldest, length - 1)] += int(count)  # Redis's clock may be ahead
    return Trend(oldest * step * 10**6, step, counts)


def rate_of(minutes: Iterable[bytes], now: float) -> float:
    """Occurrences a minute over the last `RATE_MINUTES`, from the shards' trends of the hour.

    The minute in which that time begins counts in proportion, so the rate falls smoothly.
    """
    start, total = now / 60 - RATE_MINUTES, 0.0
    for part in minutes:
        for minute, count in _BUCKET.iter_unpack(part[-(RATE_MINUTES + 2) * _BUCKET.size :]):
            total += count * min(max(minute + 1 - start, 0), 1)
    return total / RATE_MINUTES


def pack_sketch(workers: Iterable[str]) -> bytes:
    hashes = (xxhash.xxh3_64_intdigest(one.encode()) >> (64 - _SKETCH_BITS) for one in workers)
    return b"".join(map(UINT64.pack, sorted(hashes)[:_MAX_SKETCH]))


def count_distinct(sketches: Sequence[bytes]) -> int:
    full = any(len(sketch) >= _MAX_SKETCH * UINT64.size for sketch in sketches)
    if len(sketches) == 1:  # sorted and distinct already
        (only,) = sketches
        return _estimate(*UINT64.unpack(only[-UINT64.size :])) if full else len(only) // UINT64.size
    hashes = set[int]().union(*(np.frombuffer(one, UINT64.format).tolist() for one in sketches))
    return max(len(hashes), _estimate(sorted(hashes)[_MAX_SKETCH - 1])) if full else len(hashes)


def _estimate(largest_kept: int) -> int:
    return max(_MAX_SKETCH, round((_MAX_SKETCH - 1) * (1 << _SKETCH_BITS) / largest_kept))


_STATE = (
    "rank",
    "head",
    "count",
    "first",
    "last",
    "status",
    "status_at",
    "regressed",
    "announced",
    "recovered",
)

_Part = Mapping[str, bytes]


class IssueStatus(enum.StrEnum):
    OPEN = "open"
    REGRESSED = "regressed"  # never set: a resolved issue becomes it by happening again
    RESOLVED = "resolved"
    MUTED = "muted"


@dataclass(frozen=True, slots=True)
class IssueState:
    """What is cheap to read of an issue: enough to filter it, or to tell webhooks of it."""

    head: IssueHead
    last_seen: int
    status: IssueStatus
    status_at: int  # when somebody last set the status, or 0
    announced: int  # the latest episode that webhooks were told of, or -1
    recovered_at: int = 0  # when its hangs had all ended, or 0 if one has come since
    first_seen: int = 0
    is_disputed: bool = False  # It is resolved, but a shard has missed that.


@dataclass(frozen=True, slots=True)
class Issue:
    id: str
    state: IssueState
    count: int
    workers: int
    requests: int  # distinct ones that it is known to have failed
    first_seen: int
    trend: Trend
    rate: float = 0  # see `rate_of`
    request: FailedRequest | None = None  # when it was looked up by one


async def load_states(shards: Sequence[Shard], ids: Collection[bytes]) -> dict[bytes, IssueState]:
    return {key: _state(parts) for key, parts in (await _load(shards, ids, _STATE)).items()}


async def load_issues(
    shards: Sequence[Shard], ids: Collection[bytes], period: str = "1h"
) -> dict[bytes, Issue]:
    trends = {"trend:1h", f"trend:{period}"}
    found = await _load(shards, ids, (*_STATE, "workers", "requests", *trends))
    now = time.time()
    return {
        issue_id: Issue(
            id=issue_id.decode(),
            state=_state(parts),
            count=sum(map(int, _each(parts, "count"))),
            workers=count_distinct(_each(parts, "workers")),
            requests=count_distinct(_each(parts, "requests")),
            first_seen=min(map(int, _each(parts, "first"))),
            trend=merge_trends(_each(parts, f"trend:{period}"), period),
            rate=rate_of(_each(parts, "trend:1h"), now),
        )
        for issue_id, parts in found.items()
    }


async def load_parts(
    shard: Shard, ids: Collection[bytes], fields: Sequence[str]
) -> list[tuple[bytes, _Part]]:
    """Some fields of those of the issues that one shard has."""
    reply = await shard.call("read_issues", ids=list(ids), fields=fields) if ids else ()
    return [
        (key, {f: v for f, v in zip(fields, values, strict=True) if v}) for key, values in reply
    ]


async def _load(
    shards: Sequence[Shard], ids: Collection[bytes], fields: Sequence[str]
) -> dict[bytes, list[_Part]]:
    found: dict[bytes, list[_Part]] = defaultdict(list)
    for parts in await asyncio.gather(*(load_parts(shard, ids, fields) for shard in shards)):
        for issue_id, part in parts:
            found[issue_id].append(part)
    # A status alone makes no issue, nor does a failure whose counted form has yet to arrive.
    return {key: parts for key, parts in found.items() if any(map(int, _each(parts, "count")))}


def _each(parts: Sequence[_Part], field: str) -> list[bytes]:
    return [part[field] for part in parts if field in part]


def _state(parts: Sequence[_Part]) -> IssueState:
    _, head = min((part["rank"], part.get("head", b"")) for part in parts if "rank" in part)
    latest = max(parts, key=lambda part: int(part.get("status_at", 0)))
    status = IssueStatus(latest.get("status", b"open").decode())
    status_at = int(latest.get("status_at", 0))
    if status is IssueStatus.RESOLVED and any(_is_back(part, status_at) for part in parts):
        status = IssueStatus.REGRESSED
    last_seen = max(map(int, _each(parts, "last")))
    recovered_at = max(map(int, _each(parts, "recovered")), default=0)
    return IssueState(
        head=read_redacted(head, IssueHead),  # An earlier version stored it as it came.
        last_seen=last_seen,
        recovered_at=recovered_at if recovered_at >= last_seen else 0,
        status=status,
        status_at=status_at,
        announced=max(map(int, _each(parts, "announced")), default=-1),
        first_seen=min(map(int, _each(parts, "first"))),
        is_disputed=status is IssueStatus.RESOLVED
        and any(int(part.get("status_at", 0)) != status_at for part in parts),
    )


def _is_back(part: _Part, resolved_at: int) -> bool:
    if int(part.get("status_at", 0)) == resolved_at:
        return "regressed" in part
    return int(part.get("last", 0)) > resolved_at  # this shard missed the change, or forgot it
