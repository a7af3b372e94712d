"""Counts a failure once when several workers of a replica report it.

Within a spell of failures, a replica has failed as often as the worker that reports the most.
The tallies live beside the dedup keys, on the shard that the failure's key hashes to.
"""

import asyncio
import dataclasses
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence

import xxhash

from tensortap_collector.analyze.facts import Facts, Finding
from tensortap_collector.analyze.occurrences import fold
from tensortap_collector.analyze.replicas import shared_key
from tensortap_collector.store import scripts
from tensortap_collector.store.batches import shard_for
from tensortap_collector.store.shard import HASH_SIZE, Shard

# A longer pause ends a spell, and a report up to half of it early belongs to the next. Workers
# that die together were last heard up to a heartbeat's interval apart.
_PAUSE = 30 * 10**6
_MAX_KEYS = 10_000  # of one batch, which bounds the time for which it holds Redis

scripts.define(
    SPELL_PAUSE=_PAUSE,
    # The hashes of the key and the worker, the occurrences, and the first and last one's times.
    SHARED_REQUEST=(_REQUEST := struct.Struct(f">16s{HASH_SIZE}sddd")),
    # The spell's first and last times, and the failures counted before it and in all.
    SPELL=struct.Struct(">dddd"),
    # The hashes of a worker and its latest batch, its tally, and how many of that batch counted.
    TALLY=struct.Struct(f">{HASH_SIZE}s{HASH_SIZE}sdd"),
)

_Reporter = tuple[bytes, bytes]  # the hashes of a key and a worker


async def count_once(
    shards: Sequence[Shard], facts: Facts, digest: bytes, limits: Mapping[str, int]
) -> Facts:
    """The facts, with what another worker's report has counted moved from `count` to `shared`."""
    kept: list[Finding] = []
    reports: dict[_Reporter, list[Finding]] = defaultdict(list)
    for finding in (finding for issue in facts.issues for finding in issue.findings):
        if (key := shared_key(finding)) and len(reports) < _MAX_KEYS:
            worker = xxhash.xxh3_64_digest(finding.worker.id.encode())
            reports[xxhash.xxh3_128_digest(key), worker].append(finding)
        else:
            kept.append(finding)
    if not reports:
        return facts
    by_shard: dict[int, list[_Reporter]] = defaultdict(list)
    for reporter in reports:
        by_shard[shard_for(shards, reporter[0]).number].append(reporter)

    async def ask(shard: Shard, asked: list[_Reporter]) -> None:
        described = b"".join(_describe(reporter, reports[reporter]) for reporter in asked)
        grants = await shard.call(
            "count_shared", batch=digest[:HASH_SIZE], reports=described, limits=limits
        )
        for reporter, granted in zip(asked, grants, strict=True):
            for finding in reversed(reports[reporter]):  # Those ahead of the others are its latest.
                count = min(finding.count, granted)
                granted -= count
                kept.append(dataclasses.replace(finding, count=count, shared=finding.count - count))

    await asyncio.gather(*(ask(shards[number], asked) for number, asked in by_shard.items()))
    return dataclasses.replace(facts, issues=fold(kept)) if any(f.shared for f in kept) else facts


def _describe(reporter: _Reporter, findings: Sequence[Finding]) -> bytes:
    first = min((f.first_time or f.occurrence.time_unix_micro) + f.skew for f in findings)
    last = max(f.occurrence.time_unix_micro + f.skew for f in findings)
    return _REQUEST.pack(*reporter, sum(f.count for f in findings), first, last)
