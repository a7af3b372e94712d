"""Each shard counts the occurrences in its own batches. This merges their parts of an issue.

Unlike a HyperLogLog, this is exact until it is full, and shards' sketches merge without a write.
"""

import asyncio
import enum
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import xxhash

from tensortap_collector.store.shard import Shard
from tensortap_proto.stored_pb2 import FailedRequest, IssueHead

PERIODS = {"1h": (60, 60), "24h": (3600, 24), "30d": (86400, 30)}  # seconds a bucket, and buckets

_BUCKET = struct.Struct(">Id")  # its number since 1970, and its count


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


_SIZE = 2048  # MAX_SKETCH in lua/sketch.lua
_BITS = 52  # a Lua number holds them all


def pack_sketch(workers: Iterable[str]) -> bytes:
    hashes = sorted(xxhash.xxh3_64_intdigest(w.encode()) >> (64 - _BITS) for w in workers)[:_SIZE]
    return struct.pack(f">{len(hashes)}Q", *hashes)


def count(sketches: Sequence[bytes]) -> int:
    if len(sketches) == 1:  # sorted and distinct already
        (only,) = sketches
        return len(only) // 8 if len(only) < _SIZE * 8 else _estimate(int.from_bytes(only[-8:]))
    hashes: set[int] = set()
    for sketch in sketches:
        hashes.update(struct.unpack(f">{len(sketch) // 8}Q", sketch))
    if all(len(sketch) < _SIZE * 8 for sketch in sketches):
        return len(hashes)
    return max(len(hashes), _estimate(sorted(hashes)[_SIZE - 1]))


def _estimate(largest_kept: int) -> int:
    return max(_SIZE, round((_SIZE - 1) * (1 << _BITS) / largest_kept))


_STATE = ("rank", "head", "count", "last", "status", "status_at", "regressed", "announced")

_Part = Mapping[str, bytes]


class IssueStatus(enum.StrEnum):
    OPEN = "open"
    REGRESSED = "regressed"  # never set: a resolved issue becomes it by happening again
    RESOLVED = "resolved"
    MUTED = "muted"


@dataclass(frozen=True, slots=True)
class IssueState:
    """What is cheap to read of an issue: enough to filter it, or to tell whether it is news."""

    head: IssueHead
    last_seen: int
    status: IssueStatus
    status_at: int  # when somebody last set the status, or 0
    announced: int  # the latest episode that webhooks were told of, or -1


@dataclass(frozen=True, slots=True)
class Issue:
    id: str
    state: IssueState
    count: int
    workers: int
    first_seen: int
    trend: Trend
    request: FailedRequest | None = None  # when it was looked up by one


async def load_states(shards: Sequence[Shard], ids: Collection[bytes]) -> dict[bytes, IssueState]:
    return {key: _state(parts) for key, parts in (await _load(shards, ids, _STATE)).items()}


async def load_issues(
    shards: Sequence[Shard], ids: Collection[bytes], period: str = "1h"
) -> dict[bytes, Issue]:
    found = await _load(shards, ids, (*_STATE, "first", "workers", f"trend:{period}"))
    return {
        issue_id: Issue(
            id=issue_id.decode(),
            state=_state(parts),
            count=sum(map(int, _each(parts, "count"))),
            workers=count(_each(parts, "workers")),
            first_seen=min(map(int, _each(parts, "first"))),
            trend=merge_trends(_each(parts, f"trend:{period}"), period),
        )
        for issue_id, parts in found.items()
    }


async def load_parts(
    shard: Shard, ids: Collection[bytes], fields: Sequence[str]
) -> list[tuple[bytes, _Part]]:
    """Some fields of those of the issues that one shard has."""
    reply = await shard.run("issues", len(fields), *fields, *ids) if ids else ()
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
    # Marks alone make no issue, nor does a failure whose counted form has yet to arrive.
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
    return IssueState(
        head=IssueHead.FromString(head),
        last_seen=max(map(int, _each(parts, "last"))),
        status=status,
        status_at=status_at,
        announced=max(map(int, _each(parts, "announced")), default=-1),
    )


def _is_back(part: _Part, resolved_at: int) -> bool:
    if int(part.get("status_at", 0)) == resolved_at:
        return "regressed" in part
    return int(part.get("last", 0)) > resolved_at  # this shard missed the change, or forgot it
