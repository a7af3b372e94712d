"""Keeps the parts of requests in their own share of Redis, and finds and lists them.

Parts are only appended. Up to 128 of one worker are compressed into a chunk, which goes into its
tier's current segment in its batch's shard; failed parts have a tier of their own. A segment has
the chunks, a short head for each that lists read, and a hash table from an id to its chunks. It
expires whole, so a lookup reads one bucket in each of a few dozen segments, however full they are.
"""

import asyncio
import base64
import functools
import heapq
import itertools
import operator
import struct
from collections import defaultdict
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack
import xxhash
import zstandard

from tensortap_collector.analyze.facts import (
    ALIAS,
    FROM_SPAN,
    Facts,
    RequestGap,
    RequestPart,
    Sender,
)
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.redaction import read_redacted
from tensortap_collector.store import scripts
from tensortap_collector.store.shard import Retention, Shard
from tensortap_proto import request_ids
from tensortap_proto.request_records import FAILED, FOR_SPAN, STEP_TRACE, UNTIMED, Quality, Usage
from tensortap_proto.stored_pb2 import FailedRequest

SHARE = 0.3  # of a shard's bytes
MAX_CHUNKS = 256  # that a lookup reads for one id, in each shard and tier
MAX_TRACES = 16  # of one request, in which its failures and logs are looked for
MAX_LIST_CHUNKS = 2000  # that one list reads
END_OF_TIME = 2**63

_PARTS_IN_CHUNK = 128
_SEGMENTS = 16  # in a share, and in a tier's age
_MAX_SEGMENT_BYTES = 32 << 20
_SEGMENT_BYTES_A_BUCKET = 2048  # about 30 entries
_MAX_GAPS = 1000
_LISTED_CHUNKS = 64  # that a list reads for one id
_LISTED_AT_ONCE = 100
_TRACE_SEED, _ID_SEED = 2, 1

# Hashes of the service and the worker; the earliest start, latest end and longest duration; flags.
_HEAD = struct.Struct(">IIQQQB")

# What Redis spends beside the payload, in bytes.
_CHUNK_BYTES = 64 + 2 * _HEAD.size
_ENTRY_BYTES, _BUCKET_BYTES, _SEGMENT_BYTES, _GAP_BYTES = 8, 64, 700, 120

scripts.define(
    REQUEST_KEY=struct.Struct(">I4s"),  # chooses the bucket, and then is the fingerprint
    REQUEST_ENTRY_SIZE=7,  # the fingerprint and the chunk's number
    REQUEST_MAX_CHUNKS=MAX_CHUNKS,
    REQUEST_SEGMENTS=_SEGMENTS,
    REQUEST_ENTRY_BYTES=_ENTRY_BYTES,
    REQUEST_BUCKET_BYTES=_BUCKET_BYTES,
    REQUEST_SEGMENT_BYTES=_SEGMENT_BYTES,
    REQUEST_GAP_BYTES=_GAP_BYTES,
)

_compress = zstandard.ZstdCompressor(level=1).compress
_pack = msgpack.Packer().pack  # `packb` allocates a large buffer at each call
_decompress = zstandard.ZstdDecompressor().decompress


class Seen(NamedTuple):
    """A part, with the worker that sent it."""

    sender: Sender
    part: RequestPart


@dataclass(slots=True)
class RequestHistory:
    """All the parts of one request. Equal parts are one part that was sent twice."""

    id: str
    parts: set[Seen] = field(default_factory=set)
    # Failures that name no request, at its time, in a trace that it shares with other requests.
    doubtful: set[Seen] = field(default_factory=set)
    expired: bool = False  # some or all of its parts are gone
    cut: bool = False  # it has more parts than were read

    def in_order(self) -> list[Seen]:
        return sorted(self.parts, key=lambda seen: (seen.part.start, seen.part.end, seen))

    def own_traces(self) -> list[bytes]:
        parts = (part for _, part in self.in_order() if not part.flags & STEP_TRACE)
        return list(dict.fromkeys(part.trace_id for part in parts if part.trace_id))


@dataclass(frozen=True, slots=True)
class Losses:
    """What the store knows that it lacks."""

    gaps: Sequence[RequestGap]
    gaps_lost_until: int  # There were too many to remember those before this time.
    expired_until: int  # Records that arrived before this time may have expired.


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestFilter:
    """Matches a request that has one such part. None matches anything."""

    service: str | None = None
    worker: str | None = None
    since: int = 0
    until: int = END_OF_TIME
    flags: int = 0  # It has any of these flags of `request_records`.


class EncodedRequests(NamedTuple):
    need: int  # bytes in Redis
    chunks: Mapping[str, Sequence[Mapping[str, object]]]  # by tier
    gaps: Sequence[Mapping[str, object]]


def joined_requests(batches: Sequence[EncodedRequests]) -> dict[str, object] | None:
    """For `add_request_records` in lua/requests.lua."""
    chunks: dict[str, list[Mapping[str, object]]] = defaultdict(list)
    for batch in batches:
        for tier, own in batch.chunks.items():
            chunks[tier] += own
    gaps = [gap for batch in batches for gap in batch.gaps]
    return {"chunks": chunks, "gaps": gaps} if chunks or gaps else None


class SearchLimitReached(Exception):
    """A list has read as many chunks as it may."""


class RequestRecords:
    """Encodes a batch's parts of requests for storing, and reads those of all the shards."""

    def __init__(self, shards: Sequence[Shard], retention: Retention) -> None:
        self._shards = shards
        share = int(retention.max_bytes // len(shards) * SHARE)
        segment_bytes = min(share // _SEGMENTS, _MAX_SEGMENT_BYTES)
        failed_age = max(retention.max_age, retention.max_issue_age)
        self.limits = {
            "bytes": share,
            "segment_bytes": segment_bytes,
            "buckets": max(segment_bytes // _SEGMENT_BYTES_A_BUCKET, 16),
            "max_gaps": min(_MAX_GAPS, segment_bytes // _GAP_BYTES + 1),
            "ages_ms": {"healthy": retention.max_age * 1000, "failed": failed_age * 1000},
        }

    def encode(self, facts: Facts) -> EncodedRequests:
        chunks: dict[str, list[dict[str, Any]]] = defaultdict(list)
        need = 0
        for sender, parts in facts.requests.items():
            for tier, flags in (("healthy", 0), ("failed", FAILED)):
                own = [part for part in parts if part.flags & FAILED == flags]
                for at in range(0, len(own), _PARTS_IN_CHUNK):
                    chunk = _chunk(sender, own[at : at + _PARTS_IN_CHUNK])
                    chunks[tier].append(chunk)
                    need += chunk["size"] + 2 * len(chunk["keys"])
        gaps = [
            {"time": str(max(gap.end, facts.received)), "member": _pack(gap)}
            for gap in facts.request_gaps
        ]
        return EncodedRequests(need, chunks, gaps)

    async def history(self, request_id: str) -> RequestHistory:
        return await history_of(self._shards, request_id)

    async def in_trace(self, trace_id: bytes) -> list[Seen]:
        """The parts that spans of this trace gave, or that stand for them."""
        return (await _read(self._shards, (), [trace_id], _LISTED_CHUNKS)).by_trace[trace_id]

    async def losses(self, since: int) -> Losses:
        calls = (shard.call("read_request_gaps", since=str(since)) for shard in self._shards)
        members, lost, expired = zip(*await asyncio.gather(*calls), strict=True)
        rows = map(msgpack.unpackb, itertools.chain(*members))
        gaps = [RequestGap(Sender(*sender), *rest) for sender, *rest in rows]
        return Losses(gaps, max(lost), max(expired))

    async def search(
        self, wanted: RequestFilter, *, by_duration: bool
    ) -> AsyncGenerator[tuple[list[RequestHistory], int], None]:
        """Yields the matching requests, by their latest or longest part.

        With each group comes the end, or the duration, that no later group's parts exceed.
        Raises SearchLimitReached.
        """
        met: set[str] = set()
        ids: list[str] = []
        traces: list[bytes] = []

        async def resolve() -> list[RequestHistory]:
            in_traces = await _read(self._shards, (), traces, _LISTED_CHUNKS)
            named = (seen.part for some in in_traces.by_trace.values() for seen in some)
            ids.extend(part.id for part in named if is_new(part))
            histories = await _histories(self._shards, ids, _LISTED_CHUNKS)
            ids.clear()
            traces.clear()
            return histories

        def is_new(part: RequestPart) -> bool:
            if not part.id or part.flags & ALIAS or (key := _shortest(part.id)) in met:
                return False
            met.add(key)
            return True

        try:
            async for part in self._best_first(wanted, by_duration=by_duration):
                if is_new(part):
                    ids.append(part.id)
                elif not part.id:
                    traces.append(part.trace_id)
                if len(ids) + len(traces) >= _LISTED_AT_ONCE:
                    yield await resolve(), part.end - part.start if by_duration else part.end
        except SearchLimitReached:
            yield await resolve(), END_OF_TIME
            raise
        yield await resolve(), 0

    async def _best_first(
        self, wanted: RequestFilter, *, by_duration: bool
    ) -> AsyncIterator[RequestPart]:
        """Opens a segment or a chunk only once its best part could be the next."""
        heap: list[tuple[int, int, Any]] = []
        order = itertools.count(0, -1)  # Of equals, as in a storm, the last stored is the latest.

        def push(newest: int, longest: int, item: object) -> None:
            if newest >= wanted.since:
                rank = longest if by_duration else newest
                heapq.heappush(heap, (-rank, next(order), item))

        calls = (one.command("HVALS", f"{one.prefix}requests:segments") for one in self._shards)
        for shard, packed in zip(self._shards, await asyncio.gather(*calls), strict=True):
            for one in map(msgpack.unpackb, packed):
                if not one.get("expired") and (one["tier"] == "failed" or wanted.flags != FAILED):
                    key = f"{shard.prefix}requests:{one['name']}"
                    push(one["newest"], one["longest"], (shard, key, None))
        service, worker = (name and _short(name) for name in (wanted.service, wanted.worker))
        chunks = 0
        while heap:
            item = heapq.heappop(heap)[2]
            if isinstance(item[0], Chunk):
                yield item[0].part(item[1])
                continue
            shard, key, number = item
            if number is None:
                heads = _HEAD.iter_unpack(await shard.command("GET", f"{key}:heads") or b"")
                for n, (of_service, of_worker, start, newest, longest, flags) in enumerate(heads):
                    if (
                        service in (None, of_service)
                        and worker in (None, of_worker)
                        and start <= wanted.until
                        and (not wanted.flags or flags & wanted.flags)
                    ):
                        push(newest, longest, (shard, key, n))
                continue
            if (chunks := chunks + 1) > MAX_LIST_CHUNKS:
                raise SearchLimitReached
            if data := await shard.command("HGET", f"{key}:chunks", number):
                chunk = Chunk(data)
                for end, duration, row in chunk.matching(wanted):
                    push(end, duration, (chunk, row))


async def history_of(shards: Sequence[Shard], request_id: str) -> RequestHistory:
    request_id = request_ids.shortened(request_id)
    (history,), older = await asyncio.gather(
        _histories(shards, [request_id], MAX_CHUNKS), _in_lookups(shards, request_id)
    )
    history.parts.update(older)
    return history


async def failures_of(shards: Sequence[Shard], request_id: str) -> dict[bytes, FailedRequest]:
    """By issue id, where and when the request first met it."""
    found: dict[bytes, FailedRequest] = {}
    for sender, part in (await history_of(shards, request_id)).in_order():
        if part.issue_id and part.issue_id.encode() not in found:
            found[part.issue_id.encode()] = FailedRequest(
                time_unix_micro=part.end, worker=sender.worker, trace_id=part.trace_id
            )
    return found


async def _histories(
    shards: Sequence[Shard], ids: Sequence[str], most: int
) -> list[RequestHistory]:
    histories = [RequestHistory(request_id) for request_id in ids]
    await _add_named(shards, [(history, history.id) for history in histories], most)
    aliases = [
        (history, link)
        for history in histories
        for link in sorted({p.link for _, p in history.parts if p.flags & ALIAS})[:MAX_TRACES]
    ]
    await _add_named(shards, aliases, most)
    traces = [history.own_traces()[:MAX_TRACES] for history in histories]
    in_traces = await _read(shards, (), set(itertools.chain(*traces)), most)
    for history, own in zip(histories, traces, strict=True):
        for trace_id in own:
            _add_unnamed(history, in_traces.by_trace[trace_id])
    return histories


async def _add_named(
    shards: Sequence[Shard], wanted: Sequence[tuple[RequestHistory, str]], most: int
) -> None:
    """Add to each history the parts under an id, in any of vLLM's spellings."""
    asked = [{one, request_ids.without_prompt_number(one)} for _, one in wanted]
    found = await _read(shards, {key for ids in asked for key in _keys_of(ids)}, (), most)
    for (history, _), ids in zip(wanted, asked, strict=True):
        keys = _keys_of(ids)
        near = [seen for key in keys for seen in found.by_id[key]]
        own = [seen for seen in near if not ids.isdisjoint(request_ids.spellings(seen.part.id))]
        if own:  # A gateway knows the same request by the header from which vLLM made its id.
            history.parts.update(own, (seen for seen in near if seen.part.id in keys))
        history.expired |= not keys.isdisjoint(found.expired)
        history.cut |= not keys.isdisjoint(found.cut)


def _add_unnamed(history: RequestHistory, in_trace: Collection[Seen]) -> None:
    """A failure that names no request is this one's, if no other request has the same trace."""
    if not (failures := [seen for seen in in_trace if not seen.part.id]):
        return
    parts = [part for _, part in history.parts]
    own = {_shortest(part.id) for part in parts} | {""}
    if all(_shortest(part.id) in own or part.flags & ALIAS for _, part in in_trace):
        history.parts.update(failures)
        return
    start, end = min(part.start for part in parts), max(part.end for part in parts)
    has_failed = any(part.flags & FAILED for part in parts)
    meanwhile = (seen for seen in failures if start <= seen.part.end <= end)
    (history.parts if has_failed else history.doubtful).update(meanwhile)


@dataclass(slots=True)
class _Found:
    by_id: Mapping[str, list[Seen]]  # under the id's shortest spelling
    by_trace: Mapping[bytes, list[Seen]]
    expired: set[str | bytes] = field(default_factory=set)
    cut: set[str | bytes] = field(default_factory=set)


async def _read(
    shards: Sequence[Shard], ids: Collection[str], traces: Collection[bytes], most: int
) -> _Found:
    found = _Found({one: [] for one in ids}, {one: [] for one in traces})
    if not (asked := [*found.by_id, *found.by_trace]):
        return found
    endings = tuple(ids)  # a quicker test than working out each spelling
    keys = b"".join([*map(_id_key, found.by_id), *map(_trace_key, found.by_trace)])
    calls = (shard.call("find_request_chunks", keys=keys, most=most) for shard in shards)
    for chunks, expired, cut in await asyncio.gather(*calls):
        found.expired.update(asked[number] for number in expired)
        found.cut.update(asked[number] for number in cut)
        for chunk in map(Chunk, chunks):
            for row, request_id in enumerate(chunk.ids if ids else ()):
                if request_id.endswith(endings) and (key := _shortest(request_id)) in found.by_id:
                    found.by_id[key].append(Seen(chunk.sender, chunk.part(row)))
            for row, trace_id in enumerate(chunk.traces if traces else ()):
                if trace_id in found.by_trace:
                    found.by_trace[trace_id].append(Seen(chunk.sender, chunk.part(row)))
    return found


async def _in_lookups(shards: Sequence[Shard], request_id: str) -> list[Seen]:
    """The failures that collectors without request records have put into the batches' lookups."""
    calls = (
        shard.call("find_lookups", signal=signal.value, hash=_id_key(spelling))
        for spelling in {request_id, request_ids.without_prompt_number(request_id)}
        for shard in shards
        for signal in (Signal.TRACES, Signal.LOGS)
    )
    found = []
    for entry in b" ".join(itertools.chain(*await asyncio.gather(*calls))).split():
        issue_id, _, packed = entry.partition(b":")
        record = read_redacted(base64.b64decode(packed), FailedRequest)
        time, trace_id = record.time_unix_micro, record.trace_id if any(record.trace_id) else b""
        part = RequestPart(request_id, time, time, FAILED | UNTIMED, trace_id, issue_id.decode())
        found.append(Seen(Sender("", record.worker, ""), part))
    return found


def _chunk(sender: Sender, parts: Sequence[RequestPart]) -> dict[str, Any]:
    """By columns, in which like values are neighbours and compress well."""
    ids, starts, ends, flags, traces, *rest, usages, qualities, stalls = zip(*parts, strict=True)
    first, newest = min(starts), max(ends)
    offsets = [start - first for start in starts]
    durations = [end - start for start, end in zip(starts, ends, strict=True)]
    others = [offsets, durations, flags, *rest]
    others += (*zip(*usages, strict=True), *zip(*qualities, strict=True))
    # Apart, since hex digits among random bytes would hardly compress.
    groups = [_compress(_pack(group)) for group in (ids, traces, others)]
    if any(stalls):
        groups.append(_compress(_pack(stalls)))
    data = _pack([sender, first, *groups])
    keys = {_id_key(_shortest(one)) for one in ids if one}
    keys.update(
        _trace_key(part.trace_id)
        for part in parts
        if part.trace_id and (part.flags & (FROM_SPAN | FOR_SPAN) or not part.id)
    )
    any_flags = functools.reduce(operator.or_, set(flags)) & 0xFF
    hashes = (_short(sender.service), _short(sender.worker))
    return {
        "data": data,
        "size": len(data) * 9 // 8 + _CHUNK_BYTES,  # The allocator rounds up.
        "head": _HEAD.pack(*hashes, first, newest, max(durations), any_flags),
        "keys": b"".join(keys),
        "newest": newest,
        "longest": max(durations),
    }


class Chunk:
    """A stored run of one worker's parts. It decodes only those that are asked for."""

    def __init__(self, data: bytes) -> None:
        sender, self._first, *groups = msgpack.unpackb(data)
        self.sender = Sender(*sender)
        self.ids, self.traces, self._others, *stalls = map(
            msgpack.unpackb, map(_decompress, groups)
        )
        self._stalls = stalls[0] if stalls else None

    def part(self, row: int) -> RequestPart:
        offset, duration, flags, *rest = (column[row] for column in self._others)
        start, last = self._first + offset, -len(Quality._fields)
        at = last - len(Usage._fields)
        first = (self.ids[row], start, start + duration, flags, self.traces[row])
        stalls = tuple(map(tuple, self._stalls[row])) if self._stalls else ()
        usage, quality = Usage(*rest[at:last]), Quality(*rest[last:])
        return RequestPart._make([*first, *rest[:at], usage, quality, stalls])

    def matching(self, wanted: RequestFilter) -> Iterator[tuple[int, int, int]]:
        """The end, duration and row of each part that matches."""
        service, worker, _ = self.sender
        if wanted.service in (None, service) and wanted.worker in (None, worker):
            for row, (offset, duration, flags) in enumerate(zip(*self._others[:3], strict=True)):
                start = self._first + offset
                if start <= wanted.until and (not wanted.flags or flags & wanted.flags):
                    yield start + duration, duration, row


def _shortest(request_id: str) -> str:
    return request_ids.spellings(request_id)[-1]


def _keys_of(ids: Iterable[str]) -> set[str]:
    return {spelling for one in ids for spelling in request_ids.spellings(one)}


def _id_key(request_id: str) -> bytes:
    return xxhash.xxh3_64_digest(request_id.encode(), _ID_SEED)


def _trace_key(trace_id: bytes) -> bytes:
    return xxhash.xxh3_64_digest(trace_id, _TRACE_SEED)


def _short(name: str) -> int:
    return xxhash.xxh32_intdigest(name.encode())
