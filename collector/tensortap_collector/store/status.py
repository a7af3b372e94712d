"""The store's counters, summed over its shards."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store import issue_parts
from tensortap_collector.store.connection import FORMAT_VERSION
from tensortap_collector.store.shard import Retention, Shard


@dataclass(frozen=True, slots=True)
class DestinationStatus:
    """Counts are of items: spans, log records and data points."""

    name: str
    signals: Sequence[Signal]
    backlog: int
    exported: int
    parked: int
    lost: int
    dropped: int


@dataclass(frozen=True, slots=True)
class Status:
    stored: Mapping[Signal, int]
    held: Mapping[Signal, int]
    repeated_batches: int
    issues_evicted: int
    notices_sent: int
    notices_dropped: int
    abandoned: int
    index_errors: int
    format: int
    shards: int
    bytes: int
    max_bytes: int
    destinations: Sequence[DestinationStatus]


async def evicted_issues(shards: Sequence[Shard]) -> int:
    """How many distinct issues have lost occurrences to make room."""
    sketches = await asyncio.gather(
        *(shard.command("GET", f"{shard.prefix}issues:evicted") for shard in shards)
    )
    return issue_parts.count_distinct([sketch for sketch in sketches if sketch])


async def read_status(shards: Sequence[Shard], retention: Retention) -> Status:
    totals: Counter[str] = Counter()
    signals = defaultdict(set)
    counts = defaultdict(list)
    for state, exports in await asyncio.gather(*(shard.call("read_status") for shard in shards)):
        for field, value in zip(state[::2], state[1::2], strict=True):
            totals[field.decode()] += int(value)
        for name, signal, *figures in exports:
            signals[name].add(Signal(signal.decode()))
            counts[name].append([int(figure or 0) for figure in figures])
    return Status(
        stored={signal: totals[f"stored:{signal}"] for signal in Signal},
        held={s: totals[f"stored:{s}"] - totals[f"trimmed:{s}"] for s in Signal},
        repeated_batches=totals["repeats"],
        issues_evicted=await evicted_issues(shards),
        notices_sent=totals["notices_sent"],
        notices_dropped=totals["notices_dropped"],
        abandoned=totals["abandoned"],
        index_errors=totals["index_errors"],
        format=FORMAT_VERSION,
        shards=len(shards),
        bytes=totals["bytes"],
        max_bytes=retention.max_bytes,
        destinations=[
            DestinationStatus(
                name.decode(), sorted(signals[name]), *map(sum, zip(*counts[name], strict=True))
            )
            for name in sorted(counts)
        ],
    )
