"""Each process's latest heartbeat, and the lists of checksums that heartbeats name."""

import asyncio
import enum
import functools
import json
import struct
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as _quote

import xxhash
import zstandard

from tensortap_collector.store import scripts
from tensortap_collector.store.shard import BatchTooLarge, Shard, StoreFull
from tensortap_proto.fleet_pb2 import Heartbeat, Parameter, Weights
from tensortap_proto.stored_pb2 import Worker

MAX_STATUS_BYTES = 64 * 1024
MAX_LAYER_BYTES = 512 * 1024

_PULSE = struct.Struct(">QQQIB")  # sequence, seen, since, interval and state; the route follows
_CHUNK = 500  # processes in one call, which holds Redis and then the event loop

_compress = zstandard.ZstdCompressor(level=1).compress


class State(enum.IntEnum):
    """Stored by number."""

    LIVE = 0
    LEFT = 1
    VANISHED = 2
    UNREACHABLE = 3


scripts.define(HEADER=_PULSE, LIVE=State.LIVE, LEFT=State.LEFT)


@dataclass(frozen=True, slots=True, kw_only=True)
class Pulse:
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

    @property
    def member(self) -> bytes:
        return _member(self.service, self.worker, self.started)


@dataclass(frozen=True, slots=True)
class Beat:
    pulse: Pulse
    worker: Worker
    heartbeat: Heartbeat  # without its parameters


class Beats:
    def __init__(self, shards: Sequence[Shard], limit: int) -> None:
        self._shards = shards
        self._limit = limit

    async def add(self, worker: Worker, beat: Heartbeat, *, interval: int, collector: str) -> bool:
        """Returns False if there was no room for its layers. Raises StoreFull or BatchTooLarge."""
        kept = Heartbeat()
        kept.CopyFrom(beat)
        for model in kept.models:
            if model.HasField("weights"):
                model.weights.ClearField("parameters")
        layered = not beat.goodbye and any(model.layers for model in kept.models)
        whole = kept.SerializeToString() if layered else b""
        for model in kept.models:
            model.ClearField("layers")
        status = kept.SerializeToString()
        if len(status) > MAX_STATUS_BYTES:
            raise BatchTooLarge(
                f"a heartbeat holds at most {MAX_STATUS_BYTES} bytes beside layers and parameters"
            )
        fits = len(whole) <= MAX_LAYER_BYTES
        member = _member(worker.service, worker.id, beat.started_unix_micro)
        outcome = await shard_of(self._shards, member).call(
            "add_heartbeat",
            process=member,
            sequence=min(beat.sequence, 2**53),
            goodbye=beat.goodbye,
            interval_ms=interval,
            lapse_ms=2 * interval + 1000,
            route=json.dumps([collector, beat.relay]),
            worker=worker.SerializeToString(),
            status=status,
            whole=_compress(whole) if whole and fits else b"",
            max_bytes=self._limit,
        )
        if outcome == b"full":
            raise StoreFull("there is no room for another worker: raise retention_bytes")
        return not layered or (fits and outcome != b"without layers")

    async def pulses(self, service: str | None = None, worker: str | None = None) -> list[Pulse]:
        start = name_of(service, worker)[:-1] if service and worker else members_of(service)
        pulses = [_pulse(*row) async for row in self._rows(start)]
        return [pulse for pulse in pulses if pulse.worker == worker] if worker else pulses

    async def live(self, service: str | None = None, *, layers: bool = False) -> list[Beat]:
        """The latest process of each worker, if it is live."""
        fields = ("worker", "status", "whole") if layers else ("worker", "status")
        pulses, live = [], {}
        async for member, packed, *values in self._rows(members_of(service), *fields):
            pulses.append(pulse := _pulse(member, packed))
            if values:
                worker, status, *whole = values
                data = zstandard.decompress(whole[0]) if any(whole) else status
                live[pulse] = Beat(pulse, Worker.FromString(worker), Heartbeat.FromString(data))
        return [live[pulse] for pulse in latest(pulses).values() if pulse in live]

    async def details(self, pulses: Iterable[Pulse]) -> list[Beat]:
        """Without layers, in no order, and without those that have been trimmed since."""
        by_shard = defaultdict(list)
        for pulse in pulses:
            by_shard[shard_of(self._shards, pulse.member).number].append(pulse)
        found = []
        for number, wanted in by_shard.items():
            for start in range(0, len(wanted), _CHUNK):
                chunk = wanted[start : start + _CHUNK]
                rows = await self._shards[number].call(
                    "read_heartbeats", processes=[one.member for one in chunk]
                )
                found += [
                    Beat(pulse, Worker.FromString(worker), Heartbeat.FromString(status))
                    for pulse, (worker, status) in zip(chunk, rows, strict=True)
                    if worker
                ]
        return found

    async def mark(self, pulse: Pulse, state: State) -> None:
        """Does nothing if the process has been heard since `pulse` was read."""
        shard = shard_of(self._shards, pulse.member)
        await shard.call(
            "set_process_state", process=pulse.member, seen_ms=pulse.seen, new_state=state
        )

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


def latest(pulses: Iterable[Pulse]) -> dict[bytes, Pulse]:
    """Each worker's last process to be heard, by the name that batches give the worker."""
    ordered = sorted(pulses, key=lambda pulse: (pulse.state is State.LIVE, pulse.seen))
    return {name_of(pulse.service, pulse.worker): pulse for pulse in ordered}


def shard_of(shards: Sequence[Shard], name: bytes) -> Shard:
    return shards[xxhash.xxh3_64_intdigest(name) % len(shards)]


def members_of(service: str | None) -> bytes:
    """Members are JSON arrays that begin with the service."""
    return json.dumps([service]).encode()[:-1] if service else b""


def name_of(service: str, worker: str) -> bytes:
    """What `json.dumps` makes of the pair, without the encoder that it sets up for each call."""
    return f"[{_quote(service)}, {_quote(worker)}]".encode()


def _member(service: str, worker: str, started: int) -> bytes:
    return f"[{_quote(service)}, {_quote(worker)}, {started}]".encode()


@functools.lru_cache(maxsize=4096)
def _route(packed: bytes) -> tuple[str, str]:
    collector, relay, *_ = json.loads(packed)
    return collector, relay


def _pulse(member: bytes, packed: bytes) -> Pulse:
    service, worker, started = json.loads(member.decode())
    _, seen, since, interval, state = _PULSE.unpack_from(packed)
    collector, relay = _route(packed[_PULSE.size :])
    return Pulse(
        service=service,
        worker=worker,
        started=started,
        state=State(state),
        seen=seen,
        since=since,
        interval=interval,
        collector=collector,
        relay=relay,
    )


UNUSED_SECONDS = 3600  # after which a list is trimmed

_MAX_REMEMBERED = 100_000


class ParameterLists:
    def __init__(self, shards: Sequence[Shard], limit: int) -> None:
        self._shards = shards
        self._limit = limit
        self._renewed: dict[int, float] = {}

    async def offer(self, weights: Weights, *, trust_seconds: float) -> bool:
        """Keeps or renews the list, and returns whether the worker should send it.

        A digest that was there `trust_seconds` ago is taken to be there still.
        """
        now = time.monotonic()
        renewed = self._renewed.get(weights.digest)
        if renewed is not None and now - renewed < trust_seconds:
            return False
        field = _field(weights.digest)
        value = None
        if weights.parameters:
            value = zstandard.compress(Weights(parameters=weights.parameters).SerializeToString())
        shard = shard_of(self._shards, field)
        outcome = await shard.call(
            "keep_cache_entry", cache="parameters", field=field, value=value, max_bytes=self._limit
        )
        is_missing: bool = outcome == b"missing"
        if not is_missing:  # also with no room, or it would be sent with every heartbeat
            if len(self._renewed) >= _MAX_REMEMBERED:
                self._renewed.clear()
            self._renewed[weights.digest] = now
        return is_missing

    async def read(self, digests: Iterable[int]) -> dict[int, Sequence[Parameter]]:
        """Those of the lists that are stored."""
        found: dict[int, Sequence[Parameter]] = {}
        for digest in digests:
            shard = shard_of(self._shards, _field(digest))
            if data := await shard.command("HGET", f"{shard.prefix}parameters", _field(digest)):
                found[digest] = Weights.FromString(zstandard.decompress(data)).parameters
        return found


def _field(digest: int) -> bytes:
    return b"%016x" % digest
