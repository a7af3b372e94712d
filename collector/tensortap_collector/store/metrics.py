"""The fleet's counters and histograms. Each shard adds up the rows of its own batches."""

import asyncio
import functools
import json
import struct
import time
from collections import defaultdict
from collections.abc import Sequence

from tensortap_collector.analyze import Facts, metrics, values
from tensortap_collector.analyze.metrics import MAX_LABEL, Rows, Series
from tensortap_collector.store.shard import Shard

_CHUNK = 1000
_LONGEST_PAUSE = 600  # seconds between looks for idle series


def pack(facts: Facts) -> tuple[bytes, bytes]:
    """The fields, a line each, and their rows, for lua/count_series.lua."""
    rows = facts.rows
    if facts.issues:
        found = (finding for issue in facts.issues for finding in issue.findings)
        rows = {**rows, **metrics.of_findings(found)}
    if any(len(series.name) > MAX_LABEL for series in rows):
        rows = _shortened(rows)
    figures: list[float] = []
    for row in rows.values():
        figures.append(len(row))
        figures += row
    return b"\n".join(map(_field, rows)), struct.pack(f"<{len(figures)}d", *figures)


@functools.lru_cache(maxsize=4096)
def _field(series: Series) -> bytes:
    return json.dumps(series, ensure_ascii=False, separators=(",", ":")).encode()


def _shortened(rows: Rows) -> Rows:
    merged: dict[Series, Sequence[float]] = {}
    for series, row in rows.items():
        _merge(merged, series._replace(name=values.clip(series.name, MAX_LABEL)), row)
    return merged


def _merge(rows: dict[Series, Sequence[float]], series: Series, row: Sequence[float]) -> None:
    known = rows.get(series)
    rows[series] = [a + b for a, b in zip(known, row, strict=True)] if known else row


class FleetSeries:
    def __init__(self, shards: Sequence[Shard], max_age: float) -> None:
        self._shards = shards
        self._max_age = max_age
        self._next_trim = 0.0

    async def read(self) -> Rows:
        parts, _ = await self._parts()
        return await asyncio.to_thread(_summed, parts)

    async def hold_lease(self, holder: str, seconds: float) -> bool:
        """Whether `holder` is the one to report, for so long. With 0 seconds it resigns."""
        return bool(await self._shards[0].run("series_lease", holder, int(seconds * 1000)))

    async def trim(self) -> None:
        """A series goes from all shards or none: Prometheus would take a fall for a restart."""
        if time.monotonic() < self._next_trim:
            return
        parts, now = await self._parts()
        since = int(now - self._max_age * 1000)
        idle = [
            field
            for field, stored in parts.items()
            if all(struct.unpack_from("<d", value)[0] <= since for value in stored)
        ]
        for start in range(0, len(idle), _CHUNK):
            chunk = idle[start : start + _CHUNK]
            await asyncio.gather(*(s.run("series_forget", since, *chunk) for s in self._shards))
        self._next_trim = time.monotonic() + min(self._max_age / 16, _LONGEST_PAUSE)

    async def _parts(self) -> tuple[dict[bytes, list[bytes]], int]:
        """Each field's values, and Redis's time in milliseconds."""
        replies = await asyncio.gather(*(shard.run("series_read") for shard in self._shards))
        parts = defaultdict(list)
        for _, pairs in replies:
            for field, value in zip(pairs[::2], pairs[1::2], strict=True):
                parts[field].append(value)
        return parts, max(now for now, _ in replies)


def _summed(parts: dict[bytes, list[bytes]]) -> Rows:
    rows: dict[Series, Sequence[float]] = {}
    for field, stored in parts.items():
        series = Series(*json.loads(field))
        for value in stored:
            _merge(rows, series, struct.unpack(f"<{len(value) // 8}d", value)[1:])
    return rows
