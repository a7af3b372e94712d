"""The fleet's counters and histograms. Each shard adds up the rows of its own batches."""

import asyncio
import functools
import json
import operator
import struct
import time
from collections import defaultdict
from collections.abc import Sequence

from tensortap_collector.analyze import Facts, metrics, values
from tensortap_collector.analyze.facts import Rows, Series
from tensortap_collector.analyze.metrics import MAX_LABEL, MAX_SERIES, OTHER
from tensortap_collector.store import scripts
from tensortap_collector.store.shard import Shard

_CHUNK = 1000
_LONGEST_PAUSE = 600  # seconds between looks for idle series
_FIGURE = struct.Struct("<d")

scripts.define(FIGURE=_FIGURE, MAX_SERIES=MAX_SERIES, OTHER=OTHER)


def rows_of(facts: Facts) -> Rows:
    """What a batch adds to each series."""
    rows = facts.rows
    if facts.issues:
        found = (finding for issue in facts.issues for finding in issue.findings)
        rows = {**rows, **metrics.of_findings(found)}
    if any(len(series.name) > MAX_LABEL for series in rows):
        rows = _shortened(rows)
    return rows


def pack(batches: Sequence[Rows]) -> tuple[list[bytes], list[bytes]]:
    """The hash fields of the series that some batches add to, and what they add to each."""
    rows = dict(batches[0])
    for more in batches[1:]:
        for series, row in more.items():
            _merge(rows, series, row)
    return list(map(_field, rows)), [_layout(len(row)).pack(*row) for row in rows.values()]


@functools.cache
def _layout(width: int) -> struct.Struct:
    order, code = _FIGURE.format[0], _FIGURE.format[1:]
    return struct.Struct(f"{order}{width}{code}")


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
    rows[series] = list(map(operator.add, known, row)) if known else row


class FleetSeries:
    """Reads and trims the series. Batches add to them as they are stored."""

    def __init__(self, shards: Sequence[Shard], max_age: float) -> None:
        self._shards = shards
        self._max_age = max_age
        self._next_trim = 0.0

    async def read(self) -> Rows:
        return await asyncio.to_thread(_summed, await self._parts())

    async def hold_lease(self, holder: str, seconds: float) -> bool:
        """Whether `holder` is the one to report, for so long. With 0 seconds it resigns."""
        return await self._shards[0].hold_lease("series", holder, seconds)

    async def trim(self) -> None:
        """A series goes from all shards or none: Prometheus would take a fall for a restart."""
        if time.monotonic() < self._next_trim:
            return
        since = int(await self._shards[0].now_ms() - self._max_age * 1000)
        idle = [
            field
            for field, stored in (await self._parts()).items()
            if all(_FIGURE.unpack_from(value)[0] <= since for value in stored)
        ]
        for start in range(0, len(idle), _CHUNK):
            chunk = idle[start : start + _CHUNK]
            await asyncio.gather(
                *(s.call("forget_series", fields=chunk, idle_since_ms=since) for s in self._shards)
            )
        self._next_trim = time.monotonic() + min(self._max_age / 16, _LONGEST_PAUSE)

    async def _parts(self) -> dict[bytes, list[bytes]]:
        """Each field's values, one from each shard that has it."""
        calls = (shard.command("HGETALL", f"{shard.prefix}series") for shard in self._shards)
        parts = defaultdict(list)
        for values_by_field in await asyncio.gather(*calls):
            for field, value in values_by_field.items():
                parts[field].append(value)
        return parts


def _summed(parts: dict[bytes, list[bytes]]) -> Rows:
    rows: dict[Series, Sequence[float]] = {}
    for field, stored in parts.items():
        series = Series(*json.loads(field))
        for value in stored:
            _merge(rows, series, _layout(len(value) // _FIGURE.size).unpack(value)[1:])
    return rows
