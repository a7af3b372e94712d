"""Looks names up inside Redis, since reading a large fleet takes seconds."""

import asyncio
import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensortap_collector.otlp.redaction import read_redacted
from tensortap_collector.store.shard import Shard
from tensortap_proto.fleet_pb2 import Heartbeat
from tensortap_proto.stored_pb2 import IssueHead, Worker

_CHUNK = 500  # workers in one call, during which Redis does nothing else


class Candidate(NamedTuple):
    worker: Worker
    gpus: set[str]  # its own, and those that it watches if UUIDs were asked for


async def services(shards: Sequence[Shard]) -> list[str]:
    found: set[str] = set()
    for members, heads in await asyncio.gather(*(one.call("list_services") for one in shards)):
        found.update(json.loads(member)[0] for member in members)
        found.update(IssueHead.FromString(head).service for head in heads)
    return sorted(found - {""})


async def workers_named(
    shards: Sequence[Shard], names: Collection[str], uuids: Collection[str]
) -> list[Candidate]:
    digits = [uuid.encode() for uuid in uuids]
    needles = [*(_as_field(name.encode()).lower() for name in names), *digits]
    found: dict[tuple[str, str], Candidate] = {}
    for rows in await asyncio.gather(*(_search(one, needles, digits) for one in shards)):
        for record, status in rows:
            worker = read_redacted(record, Worker)
            known = found.setdefault((worker.service, worker.id), Candidate(Worker(), set()))
            known.worker.MergeFrom(worker)
            known.gpus.update(
                {worker.gpu, *(one.uuid for one in Heartbeat.FromString(status).gpus)}
            )
    return [found[key] for key in sorted(found)]


def _as_field(value: bytes) -> bytes:
    """After its length, as protobuf has it, so that gpu-1 does not bring up gpu-17."""
    return bytes([len(value)]) + value if len(value) < 128 else value


async def _search(shard: Shard, needles: list[bytes], uuids: list[bytes]) -> list[Sequence[bytes]]:
    found: list[Sequence[bytes]] = []
    cursor = None
    while cursor != b"0":
        cursor, records = await shard.call(
            "search_senders", cursor=cursor or b"0", count=_CHUNK, needles=needles
        )
        found += ((record, b"") for record in records)
    last = None
    while last != b"":
        start = b"(" + last if last else b"-"
        last, rows = await shard.call(
            "search_processes", start=start, count=_CHUNK, needles=needles, uuids=uuids
        )
        found += rows
    return found
