"""Keeps the latest round's pace of each replica, and the baselines of those that are slow."""

import asyncio
import base64
import itertools
import json
from collections.abc import Mapping
from typing import Any

import zstandard

from tensortap_collector.analyze.paces import Baseline, Pace, PaceMemory, Slowdown
from tensortap_collector.store.shard import Shard

_MAX_BASELINES = 200  # The collector that checks has them all. These are for the next one.


class Paces:
    """Paces and baselines, on one shard within `limit` bytes. Without room, the old ones stay."""

    def __init__(self, shard: Shard, limit: int) -> None:
        self._shard, self._limit = shard, limit

    async def read(self, service: str | None = None) -> list[Pace]:
        """Nothing once no collector has compared the replicas for a while."""
        expires, rows = await self._read("paces") or (0, [])
        if not rows or expires < await self._shard.now_ms():
            return []
        return [
            Pace._make([*row[:-1], row[-1] and Slowdown(*row[-1])])
            for row in rows
            if service in (None, row[0])
        ]

    async def baselines(self) -> Mapping[str, Baseline]:
        rows = await self._read("baselines") or []
        return {key: Baseline(base64.b64decode(times), *rest) for key, times, *rest in rows}

    async def write(self, memory: PaceMemory, *, expires: int) -> None:
        await self._write("paces", [expires, memory.paces])
        latest = sorted(
            memory.baselines.items(), key=lambda pair: (not pair[1].times, -pair[1].expires)
        )
        rows = [
            (key, base64.b64encode(one.times).decode(), *one[1:])
            for key, one in itertools.islice(latest, _MAX_BASELINES)
        ]
        await self._write("baselines", rows)

    async def _read(self, field: str) -> Any:
        data = await self._shard.command("HGET", f"{self._shard.prefix}paces", field)
        return data and json.loads(zstandard.decompress(data))

    async def _write(self, field: str, value: object) -> None:
        data = await asyncio.to_thread(lambda: zstandard.compress(json.dumps(value).encode(), 1))
        await self._shard.call(
            "replace_cache_entry", cache="paces", field=field, value=data, max_bytes=self._limit
        )
