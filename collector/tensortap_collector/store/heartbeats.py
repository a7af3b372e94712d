"""Each process's latest heartbeat, and which collectors are up to hear it.

Heartbeats have a share of `retention_bytes`. If that is too small for the fleet, they first lose
their layers, so that those are not compared, and then new workers are refused.
"""

import asyncio
import dataclasses
import enum
import functools
import json
import struct
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as _quote

import xxhash
import zstandard

from tensortap_collector.analyze.configuration import Settings, combined
from tensortap_collector.otlp.redaction import read_redacted
from tensortap_collector.store import scripts
from tensortap_collector.store.digests import Configurations
from tensortap_collector.store.group_commit import GroupCommit
from tensortap_collector.store.shard import (
    BatchTooLarge,
    Shard,
    StoreFull,
    StoreUnavailable,
    shard_of,
)
from tensortap_proto.fleet_pb2 import Configuration, Heartbeat, Model, StepTimes
from tensortap_proto.stored_pb2 import Worker

MAX_STATUS_BYTES = 64 * 1024
MAX_LAYER_BYTES = 512 * 1024
_ABRIDGED_BUCKETS = 16
REPORT_SECONDS = 3600  # for which a report is remembered after it was last made

_HEADER = struct.Struct(">QQQIB")  # sequence, seen, since, interval and state; the route follows
_CHUNK = 500  # processes in one call, which holds Redis and then the event loop

# Most of a heartbeat is floats, which a higher level hardly shrinks.
_compress = zstandard.ZstdCompressor(level=-1).compress
_decompress = zstandard.ZstdDecompressor().decompress


class State(enum.IntEnum):
    """Whether a process is still heard, or how it ended. Stored by number."""

    LIVE = 0
    LEFT = 1
    VANISHED = 2
    UNREACHABLE = 3


scripts.define(HEADER=_HEADER, LIVE=State.LIVE, LEFT=State.LEFT)


@dataclass(frozen=True, slots=True, kw_only=True)
class HeartbeatHeader:
    """When and how a process was last heard."""

    service: str
    worker: str
    started: int  # in microseconds by its own clock; tells apart processes with one worker id
    state: State
    seen: int
    since: int  # from when it has been heard without a lapse, through the same relay
    interval: int
    collector: str
    relay: str
    has_hang: bool = False  # or a step that stands still, so that checks need read no others

    @property
    def member(self) -> bytes:
        return _member(self.service, self.worker, self.started)


@dataclass(frozen=True, slots=True)
class StoredHeartbeat:
    """A process's latest heartbeat."""

    header: HeartbeatHeader
    worker: Worker
    heartbeat: Heartbeat  # without its parameters and settings
    configurations: Mapping[int, Settings] = dataclasses.field(default_factory=dict, repr=False)

    def settings(self, model: Model | None = None) -> Settings:
        """Of the process and one of its models, or all of them. Empty unless all are known."""
        models = [model] if model else self.heartbeat.models
        digests = [("", self.heartbeat.configuration.digest)]
        digests += ((one.name, one.configuration.digest) for one in models)
        parts = [(name, self.configurations.get(digest)) for name, digest in digests if digest]
        known = tuple((name, part) for name, part in parts if part is not None)
        return combined(known if len(known) == len(parts) else ())


class HeartbeatStore:
    """Keeps one heartbeat for each process, within `limit` bytes on each shard."""

    def __init__(self, shards: Sequence[Shard], limit: int, configurations: Configurations) -> None:
        self._shards = shards
        self._limit = limit
        self._configurations = configurations
        self._writers = [GroupCommit(functools.partial(self._write, shard)) for shard in shards]

    async def add(
        self, worker: Worker, heartbeat: Heartbeat, *, interval: int, collector: str
    ) -> bool:
        """Returns False if there was no room for its layers. Raises StoreFull or BatchTooLarge."""
        kept = Heartbeat()
        kept.CopyFrom(heartbeat)
        for model in kept.models:
            if model.HasField("weights"):
                model.weights.ClearField("parameters")
        for configuration in configurations_in(kept):
            configuration.ClearField("settings")
        layered = not heartbeat.goodbye and any(model.layers for model in kept.models)
        timed = [model for model in kept.models if model.HasField("step_times")]
        whole = kept.SerializeToString() if layered or (timed and not heartbeat.goodbye) else b""
        for model in kept.models:
            model.ClearField("layers")
        # The status is what every list reads, and all that is left of a worker that has ended.
        for model in () if heartbeat.goodbye else timed:
            _abridge(model.step_times)
        if len(status := kept.SerializeToString()) > MAX_STATUS_BYTES:
            for model in timed:
                model.ClearField("step_times")
            status = kept.SerializeToString()
        if len(status) > MAX_STATUS_BYTES:
            raise BatchTooLarge(
                f"a heartbeat holds at most {MAX_STATUS_BYTES} bytes beside layers and parameters"
            )
        fits = len(whole) <= MAX_LAYER_BYTES
        member = _member(worker.service, worker.id, heartbeat.started_unix_micro)
        beat = {
            "process": member,
            "sequence": min(heartbeat.sequence, 2**53),
            "goodbye": heartbeat.goodbye,
            "interval_ms": interval,
            "lapse_ms": 2 * interval + 1000,
            "stands_in": heartbeat.standstill.holds_gil,
            "route": json.dumps([collector, heartbeat.relay, *[True] * _may_hang(heartbeat)]),
            "worker": worker.SerializeToString(),
            "status": status,
            "whole": _compress(whole) if whole and fits else b"",
        }
        outcome = await self._writers[shard_of(self._shards, member).number].commit(beat)
        if outcome == b"full":
            raise StoreFull("there is no room for another worker: raise retention_bytes")
        if outcome not in (b"kept", b"late", b"without layers"):
            raise StoreUnavailable(f"Redis is unavailable: {outcome.decode(errors='replace')}")
        return not layered or (fits and outcome != b"without layers")

    async def _write(self, shard: Shard, beats: Sequence[Mapping[str, object]]) -> list[bytes]:
        """Those that arrive together share a call."""
        return list(await shard.call("add_heartbeats", beats=beats, max_bytes=self._limit))

    async def headers(
        self, service: str | None = None, worker: str | None = None
    ) -> list[HeartbeatHeader]:
        start = name_of(service, worker)[:-1] if service and worker else members_of(service)
        headers = [_header(*row) async for row in self._rows(start)]
        return [header for header in headers if header.worker == worker] if worker else headers

    async def live(
        self,
        service: str | None = None,
        *,
        layers: bool = False,
        step_times: bool = True,
        only: str | None = None,
    ) -> list[StoredHeartbeat]:
        """The latest process of each worker, if it is live. `only` is one worker of `service`.

        Whole step times come with the layers. They are most of a heartbeat's memory.
        """
        start = name_of(service, only)[:-1] if service and only else members_of(service)
        fields = ("worker", "status", "whole") if layers else ("worker", "status")
        headers, live = [], {}
        async for member, packed, *values in self._rows(start, *fields):
            headers.append(header := _header(member, packed))
            if values:
                worker, status, *whole = values
                data = _decompress(whole[0]) if any(whole) else status
                heartbeat = Heartbeat.FromString(data)
                if not step_times:
                    heartbeat = _without_step_times(heartbeat)
                live[header] = StoredHeartbeat(header, read_redacted(worker, Worker), heartbeat)
        found = [live[header] for header in latest(headers).values() if header in live]
        return await self._configured(found)

    async def details(
        self, headers: Iterable[HeartbeatHeader], *, afresh: bool = False
    ) -> list[StoredHeartbeat]:
        """Without layers, in no order, and without those that have been trimmed since.

        A process may have been heard since. With `afresh`, it then gets its new header.
        """
        by_shard = defaultdict(list)
        for header in headers:
            by_shard[shard_of(self._shards, header.member).number].append(header)
        found = []
        for number, wanted in by_shard.items():
            for start in range(0, len(wanted), _CHUNK):
                chunk = wanted[start : start + _CHUNK]
                rows = await self._shards[number].call(
                    "read_heartbeats", processes=[one.member for one in chunk]
                )
                found += [
                    StoredHeartbeat(
                        _header(header.member, packed) if afresh else header,
                        read_redacted(worker, Worker),
                        read_redacted(status, Heartbeat),
                    )
                    for header, (worker, status, packed) in zip(chunk, rows, strict=True)
                    if worker
                ]
        return await self._configured(found)

    async def mark(self, header: HeartbeatHeader, state: State) -> None:
        """Does nothing if the process has been heard since `header` was read."""
        shard = shard_of(self._shards, header.member)
        await shard.call(
            "set_process_state", process=header.member, seen_ms=header.seen, new_state=state
        )

    async def _configured(self, found: list[StoredHeartbeat]) -> list[StoredHeartbeat]:
        digests = {each.digest for one in found for each in configurations_in(one.heartbeat)}
        known = await self._configurations.read(digests)
        return [StoredHeartbeat(one.header, one.worker, one.heartbeat, known) for one in found]

    async def _rows(self, start: bytes, *fields: str) -> AsyncIterator[list[bytes]]:
        after = {shard.number: b"[" + start for shard in self._shards}
        while after:
            end = b"(" + start + b"\xff"
            calls = (
                self._shards[n].call(
                    "list_heartbeats", start=after[n], stop=end, count=_CHUNK, fields=fields
                )
                for n in after
            )
            replies = dict(zip(after, await asyncio.gather(*calls), strict=True))
            after = {n: b"(" + rows[-1][0] for n, rows in replies.items() if len(rows) == _CHUNK}
            for rows in replies.values():
                for row in rows:
                    if row[1]:  # unless Redis has evicted it
                        yield row
                await asyncio.sleep(0)


def _without_step_times(heartbeat: Heartbeat) -> Heartbeat:
    """A copy, since a message keeps the memory of a field that is cleared."""
    for model in heartbeat.models:
        model.ClearField("step_times")
    return Heartbeat.FromString(heartbeat.SerializeToString())


def _abridge(times: StepTimes) -> None:
    """Keep the first buckets, which are the busiest, of the window with the most steps."""
    times.ClearField("stacks")
    windows = [*times.past, *times.recent]
    fullest = max(windows, key=lambda one: sum(b.steps for b in one.buckets[:4]), default=None)
    for tier in (times.past, times.recent):
        for at in reversed(range(len(tier))):
            if tier[at] is fullest:
                del tier[at].buckets[_ABRIDGED_BUCKETS:]
            else:
                del tier[at]


def configurations_in(heartbeat: Heartbeat) -> list[Configuration]:
    owners: list[Heartbeat | Model] = [heartbeat, *heartbeat.models]
    return [one.configuration for one in owners if one.configuration.ByteSize()]


def latest(headers: Iterable[HeartbeatHeader]) -> dict[bytes, HeartbeatHeader]:
    """Each worker's last process to be heard, by the name that batches give the worker."""
    ordered = sorted(headers, key=lambda header: (header.state is State.LIVE, header.seen))
    return {name_of(header.service, header.worker): header for header in ordered}


def members_of(service: str | None) -> bytes:
    """Members are JSON arrays that begin with the service."""
    return json.dumps([service]).encode()[:-1] if service else b""


def name_of(service: str, worker: str) -> bytes:
    """What `json.dumps` makes of the pair, without the encoder that it sets up for each call."""
    return f"[{_quote(service)}, {_quote(worker)}]".encode()


def _member(service: str, worker: str, started: int) -> bytes:
    return f"[{_quote(service)}, {_quote(worker)}, {started}]".encode()


@functools.lru_cache(maxsize=4096)
def _route(packed: bytes) -> tuple[str, str, bool]:
    collector, relay, *rest = json.loads(packed)
    return collector, relay, rest[:1] == [True]


def _may_hang(heartbeat: Heartbeat) -> bool:
    at = heartbeat.standstill
    is_in_step = heartbeat.HasField("standstill") and at.state != at.BETWEEN_STEPS
    return is_in_step or heartbeat.HasField("hang")


def _header(member: bytes, packed: bytes) -> HeartbeatHeader:
    service, worker, started = json.loads(member.decode())
    _, seen, since, interval, state = _HEADER.unpack_from(packed)
    collector, relay, has_hang = _route(packed[_HEADER.size :])
    return HeartbeatHeader(
        service=service,
        worker=worker,
        started=started,
        state=State(state),
        seen=seen,
        since=since,
        interval=interval,
        collector=collector,
        relay=relay,
        has_hang=has_hang,
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckIn:
    """The answer to a collector's check-in. Times are Redis's, in milliseconds."""

    now: int
    leads: bool
    up_since: Mapping[str, int]  # the collectors that are up, and from when without a lapse


class Coordination:
    """Which collectors are up, which one checks the fleet, and which findings are recorded."""

    def __init__(self, shards: Sequence[Shard], limit: int) -> None:
        self._shards = shards
        self._limit = limit

    async def check_in(self, collector: str, *, lapse: int, disturbed: bool) -> CheckIn:
        """A collector that does not call again within `lapse` ms has been away.

        `disturbed` says that it has had to turn heartbeats away since its last call.
        """
        now, leads, fields = await self._shards[0].call(
            "check_in", collector=collector, lapse_ms=lapse, disturbed=disturbed
        )
        up_since = {}
        for name, times in zip(fields[::2], fields[1::2], strict=True):
            since, last, allowed, *_ = map(int, times.split())
            if now - last <= allowed:
                up_since[name.decode()] = since
        return CheckIn(now=now, leads=bool(leads), up_since=up_since)

    async def report_once(
        self,
        key: str,
        payload: bytes,
        send: Callable[[bytes], Awaitable[object]],
        *,
        again_after: int | None = None,
    ) -> None:
        """Sends the first payload that any collector gave for `key`, unless that has been done.

        A report that no collector has given for `again_after` ms is forgotten first.
        After a crash half-way the same bytes are sent again, and the store drops the repeat.
        """
        field = xxhash.xxh3_128_hexdigest(key.encode()).encode()
        shard = shard_of(self._shards, field)
        size = await shard.call(
            "keep_report", field=field, value=payload, unused_ms=again_after, max_bytes=self._limit
        )
        if size == b"full":
            raise StoreFull("there is no room for another report: raise retention_bytes")
        if size and (first := await shard.command("HGET", f"{shard.prefix}reports", field)):
            await send(first)
            await shard.call("empty_cache_entry", cache="reports", field=field)
