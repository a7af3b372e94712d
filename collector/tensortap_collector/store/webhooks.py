"""The webhooks' queue: a job for each new issue and each regression, once for all collectors.

A shard adds an issue to its feed when its own part begins or regresses. Whichever collector reads
the feed looks at the whole issue, and the issue's home shard lets one of them queue the jobs.
"""

import asyncio
import struct
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import xxhash

from tensortap_collector.store.issue_parts import IssueState, IssueStatus, load_states
from tensortap_collector.store.shard import Shard

_ROUND = 200
_STALE_SECONDS = 3600  # a webhook that is added later does not get the whole history

# After the webhook's hash: the episode and the Unix second of queueing. Then comes the issue's id.
_JOB = struct.Struct(">8sQQ")


@dataclass(frozen=True, slots=True)
class WebhookJob:
    """One issue that one webhook has yet to be told of."""

    issue_id: str
    episode: int  # 0 for a new issue; for a regression, when the issue was resolved
    queued_at: int  # in Unix seconds
    packed: bytes


class WebhookQueue:
    """Holds each job until it is sent or given up, so delivery is at least once."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._turn = 0

    async def queue(self, urls: Sequence[str]) -> None:
        """Turns the feed into jobs for these webhooks. Safe to interrupt, and to repeat."""
        for shard in self._shards:
            while await self._queue_round(shard, urls) == _ROUND:
                pass

    async def take(self, url: str, *, count: int, lease: float) -> list[WebhookJob]:
        """Due jobs, which nobody else gets for `lease` seconds."""
        found: list[WebhookJob] = []
        self._turn = (self._turn + 1) % len(self._shards)  # so that no shard starves the others
        for shard in (*self._shards[self._turn :], *self._shards[: self._turn]):
            if room := count - len(found):
                for packed in await shard.call(
                    "take_webhook_jobs", webhook=_hash(url), count=room, hide_ms=int(lease * 1000)
                ):
                    _, episode, queued_at = _JOB.unpack_from(packed)
                    found.append(
                        WebhookJob(packed[_JOB.size :].decode(), episode, queued_at, packed)
                    )
        return found

    async def settle(
        self,
        jobs: Sequence[WebhookJob],
        outcome: Literal["sent", "dropped", "postponed"],
        *,
        delay: float = 0,
    ) -> None:
        by_shard = defaultdict(list)
        for job in jobs:
            by_shard[self._home(job.issue_id.encode()).number].append(job.packed)
        await asyncio.gather(
            *(
                self._shards[number].call(
                    "settle_webhook_jobs", jobs=packed, outcome=outcome, delay_ms=int(delay * 1000)
                )
                for number, packed in by_shard.items()
            )
        )

    async def _queue_round(self, shard: Shard, urls: Sequence[str]) -> int:
        key = f"{shard.prefix}issues:news"
        ids = await shard.command("ZRANGE", key, 0, _ROUND - 1)
        if not ids:
            return 0
        times = await shard.command("ZMSCORE", key, *ids)
        states = await load_states(self._shards, ids)
        now = int(time.time())
        read = []
        for issue_id, milliseconds in zip(ids, times, strict=True):
            if milliseconds is None:  # another collector was quicker
                continue
            state = states.get(issue_id)
            episode = _episode(state) if state else -1
            is_fresh = now - float(milliseconds) / 1000 < _STALE_SECONDS
            if state and is_fresh and episode > state.announced and _is_active(state):
                jobs = [_JOB.pack(_hash(url), episode, now) + issue_id for url in urls]
                await self._home(issue_id).call(
                    "queue_webhook_jobs", id=issue_id, episode=str(episode), jobs=jobs
                )
            read.append({"id": issue_id, "time_ms": float(milliseconds), "episode": str(episode)})
        await shard.call("consume_issue_feed", entries=read)
        return len(ids)

    def _home(self, issue_id: bytes) -> Shard:
        return self._shards[xxhash.xxh3_64_intdigest(issue_id) % len(self._shards)]


def _episode(state: IssueState) -> int:
    return state.status_at if state.status is IssueStatus.REGRESSED else 0


def _is_active(state: IssueState) -> bool:
    return state.status in (IssueStatus.OPEN, IssueStatus.REGRESSED)


def _hash(url: str) -> bytes:
    """A webhook's URL is its secret, and stays out of Redis."""
    return xxhash.xxh3_64_digest(url.encode())
