"""Adds batches to one shard's stream of one signal.

Most of what a small batch costs is for the call, the sync of Redis's log and the counters that it
adds to. So small batches that arrive together share those. Each keeps its own entry and digest,
and is acknowledged only once Redis has it.
"""

from collections.abc import Callable, Mapping, Sequence

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store import ingest
from tensortap_collector.store.group_commit import GroupCommit
from tensortap_collector.store.ingest import EncodedBatch
from tensortap_collector.store.shard import Shard

# These bound the time for which a group holds Redis, and keep it within what Lua can unpack.
_SMALL_BYTES = 16 << 10
_FEW_SERIES = 100


class Appender:
    """Adds batches, small ones in groups.

    `limits` are for `add_batches` in lua/batches.lua. `warn` gets the error of a failed update.
    """

    def __init__(
        self,
        shard: Shard,
        signal: Signal,
        limits: Mapping[str, object],
        warn: Callable[[bytes], None],
    ) -> None:
        self._shard = shard
        self._signal = signal
        self._limits = limits
        self._warn = warn
        self._small = GroupCommit(self._add_group)

    async def add(self, batch: EncodedBatch) -> bytes:
        """Returns b"added", b"repeat" or b"full"."""
        is_small = batch.need <= _SMALL_BYTES and len(batch.series) <= _FEW_SERIES
        if is_small and not batch.has_errors:
            return await self._small.commit(batch)
        (outcome,) = await self._add_group([batch])
        return outcome

    async def _add_group(self, group: Sequence[EncodedBatch]) -> list[bytes]:
        if len({batch.digest for batch in group}) < len(group):
            return await self._add_apart(group)  # A twin is a repeat only once the first is added.
        outcome, *details = await self._shard.call(
            "add_batches", signal=self._signal.value, **ingest.joined(group), limits=self._limits
        )
        if outcome == b"repeat":
            # Retries come when the collector is overloaded, so the others stay together.
            new = [batch for place, batch in enumerate(group) if place not in details]
            others = iter(await self._add_group(new) if new else ())
            return [outcome if place in details else next(others) for place in range(len(group))]
        if outcome == b"full" and len(group) > 1:
            return await self._add_apart(group)  # Some of them may fit.
        if details:
            self._warn(details[0])
        return [outcome] * len(group)

    async def _add_apart(self, group: Sequence[EncodedBatch]) -> list[bytes]:
        return [outcome for batch in group for outcome in await self._add_group([batch])]
