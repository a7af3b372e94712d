"""Knows the errors that a sender sends again in another batch, by their records' keys.

Keys are remembered only once their batch is stored. Were it earlier, a batch that is refused and
then sent in other pieces would count nothing.

So two collectors that get both copies at the same moment may each count theirs.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence, Set

from tensortap_collector.analyze.facts import Facts
from tensortap_collector.analyze.occurrences import fold
from tensortap_collector.store import scripts
from tensortap_collector.store.batches import by_shard
from tensortap_collector.store.shard import Shard

_KEYS_AT_ONCE = 2_000  # bounds the time for which one call holds Redis, and what Lua unpacks

scripts.define(RECORD_KEY_SIZE=12)


class ResentRecords:
    """Leaves out the errors whose records an earlier batch has brought."""

    def __init__(self, shards: Sequence[Shard], limits: Mapping[str, int]) -> None:
        self._shards = shards
        self._limits = limits
        self._being_stored: dict[asyncio.Event, Set[bytes]] = {}

    @contextlib.asynccontextmanager
    async def left_out(self, facts: Facts) -> AsyncIterator[Facts]:
        """Yields the facts without the errors that have been counted. Store them in the block."""
        keys = facts.record_keys
        # A sender that gave up waiting may send again while its first attempt is still here.
        while rival := next((e for e, own in self._being_stored.items() if own & keys), None):
            await rival.wait()
        self._being_stored[done := asyncio.Event()] = keys
        try:
            asked = (shard.call("known_records", keys=part) for shard, part in self._parts(keys))
            known = set[bytes]().union(*await asyncio.gather(*asked))
            if known:
                findings = (finding for issue in facts.issues for finding in issue.findings)
                new = fold(finding for finding in findings if finding.record_key not in known)
                facts = dataclasses.replace(facts, issues=new)
            yield facts
            await asyncio.gather(
                *(
                    shard.call("remember_records", keys=part, limits=self._limits)
                    for shard, part in self._parts(keys - known)
                )
            )
        finally:
            del self._being_stored[done]
            done.set()

    def _parts(self, keys: Set[bytes]) -> Iterator[tuple[Shard, bytes]]:
        for shard, own in by_shard(self._shards, keys):
            for start in range(0, len(own), _KEYS_AT_ONCE):
                yield shard, b"".join(own[start : start + _KEYS_AT_ONCE])
