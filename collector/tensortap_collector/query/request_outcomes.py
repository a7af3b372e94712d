"""Adds a request's parts up, and decides its outcome and what remains unknown.

Everything under one id is one request, so a client's retry adds to its first attempt. Times are by
the workers' own clocks.
"""

import enum
import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensortap_collector.analyze.facts import (
    FROM_EVENT,
    FROM_SPAN,
    RequestPart,
    Sender,
)
from tensortap_collector.analyze.replicas import part_of
from tensortap_collector.formats import counted
from tensortap_collector.store import Store
from tensortap_collector.store.fleet import SeenWorker
from tensortap_collector.store.heartbeats import State, StoredHeartbeat, latest
from tensortap_collector.store.requests import (
    MAX_TRACES,
    Losses,
    RequestHistory,
)
from tensortap_proto import request_records as wire
from tensortap_proto.replicas import CORE, RANK
from tensortap_proto.request_records import NO_QUALITY, NO_USAGE, Quality, Usage

MAX_WORKERS = 64  # whose state and issues are looked up
SLACK = 10**6  # microseconds by which workers' clocks may differ
SILENCE = 120 * 10**6  # An agent repeats a running request every 30 s.


class Outcome(enum.StrEnum):
    OK = "ok"  # It has ended, and nothing is missing that could have shown a failure.
    FAILED = "failed"
    RUNNING = "running"
    INTERRUPTED = "interrupted"  # A worker ended while it was running there.
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Activity:
    """What one worker did for a request."""

    sender: Sender
    start: int
    end: int
    is_timed: bool  # by events, steps or spans, and not only by logs and failures
    is_running: bool
    has_record: bool  # of an agent, which alone knows whether the request has ended there
    has_events: bool
    steps: int
    batch_sum: int
    largest_batch: int

    @classmethod
    def of(cls, sender: Sender, parts: Sequence[RequestPart]) -> "Activity":
        timed = [part for part in parts if not part.flags & wire.UNTIMED]
        # Only an agent's record knows of open events, and of two at one time the later has ended.
        states = [(p.end, not p.flags & wire.RUNNING) for p in timed if not p.flags & FROM_SPAN]
        return cls(
            sender=sender,
            start=min(part.start for part in timed or parts),
            end=max(part.end for part in timed or parts),
            is_timed=bool(timed),
            is_running=bool(states) and not max(states)[1],
            has_record=bool(states),
            has_events=any(part.flags & FROM_EVENT for part in parts),
            steps=sum(part.steps for part in parts),
            batch_sum=sum(part.batch_sum for part in parts),
            largest_batch=max(part.largest_batch for part in parts),
        )


class Summary:
    """A request's parts, added up. Its history must have some."""

    def __init__(self, history: RequestHistory) -> None:
        self.history = history
        self.parts = history.in_order()
        by_worker: dict[Sender, list[RequestPart]] = defaultdict(list)
        named = {sender.worker: sender for sender, _ in self.parts if sender.service}
        ranked = {sender[:2]: sender for sender, _ in self.parts if sender.rank}
        # A failure in a batch's lookups has no service, and another SDK in a worker names no rank.
        for sender, part in self.parts:
            owner = sender if sender.service else named.get(sender.worker, sender)
            by_worker[owner if owner.rank else ranked.get(owner[:2], owner)].append(part)
        self.by_worker = by_worker
        self.activities = [Activity.of(*pair) for pair in by_worker.items()]
        timed = [activity for activity in self.activities if activity.is_timed]
        self.is_timed = bool(timed)
        self.start = min(activity.start for activity in timed or self.activities)
        self.end = max(activity.end for activity in timed or self.activities)
        self.flags = functools.reduce(int.__or__, (part.flags for _, part in self.parts))

    def trace_ids(self) -> list[bytes]:
        """Its own traces or, if it has none, those of the steps that it shared."""
        shared = (part.trace_id for _, part in self.parts if part.trace_id)
        return self.history.own_traces() or list(dict.fromkeys(shared))

    def usage(self) -> Usage:
        return functools.reduce(Usage.updated, (part.usage for _, part in self.parts), NO_USAGE)

    def quality(self) -> Quality:
        return functools.reduce(Quality.plus, (part.quality for _, part in self.parts), NO_QUALITY)

    def replicas(self) -> list[Activity]:
        """One activity for each replica: ranks that serve a request together run the same steps."""
        groups: list[list[Activity]] = []
        for activity in sorted(
            (one for one in self.activities if one.steps), key=lambda v: -v.steps
        ):
            group = next(
                (g for g in groups if all(_are_ranks(activity, other) for other in g)), None
            )
            if group is None:
                groups.append([activity])
            else:
                group.append(activity)
        return [group[0] for group in groups]


def _are_ranks(one: Activity, other: Activity) -> bool:
    return (
        one.sender.service == other.sender.service
        and "" not in (one.sender.rank, other.sender.rank)
        and one.sender.rank != other.sender.rank
        and one.start <= other.end
        and other.start <= one.end
    )


class Verdicts:
    """Decides requests' outcomes. It asks the store about each worker once."""

    def __init__(self, store: Store, losses: Losses) -> None:
        self._store, self._losses = store, losses
        self._workers: dict[tuple[str, str], SeenWorker | None] = {}
        self._vanished: dict[str, list[StoredHeartbeat]] = {}  # by service

    async def worker(self, sender: Sender) -> SeenWorker | None:
        if (key := sender[:2]) not in self._workers:
            page = await self._store.fleet.workers(
                service=sender.service or None, worker=sender.worker, limit=1, after=None
            )
            self._workers[key] = page.items[0] if page.items else None
        return self._workers[key]

    async def _vanished_behind(self, sender: Sender) -> StoredHeartbeat | None:
        """A rank or the core of its replica, which may have frozen before it sent any record."""
        if not ((seen := await self.worker(sender)) and seen.worker.replica):
            return None
        service, heartbeats = seen.worker.service, self._store.fleet.heartbeats
        if service not in self._vanished:
            headers = latest(await heartbeats.headers(service)).values()
            silent = (one for one in headers if one.state is State.VANISHED)
            self._vanished[service] = await heartbeats.details(silent)
        return next((one for one in self._vanished[service] if works_for(one, seen)), None)

    async def of(self, request: Summary) -> tuple[Outcome, str]:
        """Its outcome, and a sentence that explains it."""
        if request.flags & wire.FAILED:
            return Outcome.FAILED, "It met a failure"
        if request.flags & wire.UNFINISHED:
            return Outcome.INTERRUPTED, "Its event was still open when its worker stopped"
        running = [activity for activity in request.activities if activity.is_running]
        for activity in running[:MAX_WORKERS]:
            if fate := _fate(await self.worker(activity.sender), activity):
                return (
                    Outcome.INTERRUPTED,
                    f"It was running on {activity.sender.worker}, which {fate}",
                )
        if running:
            last = max(running, key=lambda activity: activity.end)
            if time.time_ns() // 1000 - last.end >= SILENCE:
                return Outcome.UNKNOWN, f"{last.sender.worker} never said that it had ended"
            lost = await self._vanished_behind(last.sender)
            if lost and not _is_served_without(request, lost):
                where = f"{lost.worker.replica}, whose {part_of(lost.worker)}"
                return Outcome.INTERRUPTED, f"It was running on {where} vanished"
            return Outcome.RUNNING, f"It is still running on {last.sender.worker}"
        if not request.is_timed:
            return Outcome.UNKNOWN, "No event, step or span says whether it has ended"
        unrecorded = [one for one in request.activities if one.has_events and not one.has_record]
        for activity in unrecorded[:MAX_WORKERS]:
            # An agent sends records wherever it sends heartbeats, but an inner event may be first.
            if (seen := await self.worker(activity.sender)) and seen.latest:
                return Outcome.UNKNOWN, f"{activity.sender.worker} has not said that it has ended"
        if self.doubts(request):
            return Outcome.UNKNOWN, "It has ended, but a failure cannot be ruled out"
        if any(part.issue_id for _, part in request.parts):
            return Outcome.OK, "It has ended, but an issue names its answer as degenerate"
        if not any(activity.has_record for activity in request.activities):
            return Outcome.OK, "The spans that have arrived for it show no failure"
        return Outcome.OK, "It has ended, and met no failure"

    def doubts(self, request: Summary) -> list[str]:
        """What may be missing from its parts."""
        history, found = request.history, []
        if history.expired:
            found.append("Some of its records have expired")
        if history.cut:
            found.append("It has too many records to read; these are the newest")
        if request.flags & wire.TRACES_DROPPED or len(history.own_traces()) > MAX_TRACES:
            found.append("It has too many traces, so only some were searched for failures and logs")
        if history.doubtful:
            found.append("A trace that it shares with other requests has a failure that names none")
        workers = {activity.sender[:2] for activity in request.activities}
        gaps = (
            gap
            for gap in self._losses.gaps
            if gap.sender[:2] in workers
            and gap.start - SLACK <= request.end
            and request.start <= gap.end + SLACK
        )
        dropped: dict[tuple[str, bool], int] = defaultdict(int)
        for gap in gaps:
            dropped[gap.sender.worker, gap.of_failures] += gap.requests
        for (worker, of_failures), count in dropped.items():
            noun = "failed request" if of_failures else "request"
            what = f"{'ids' if of_failures else 'records'} of {counted(count, noun)}"
            found.append(f"At that time a bound dropped the {what} on {worker}")
        if request.start <= self._losses.gaps_lost_until:
            found.append("At that time bounds dropped requests, and it is not known where")
        return found


def works_for(other: StoredHeartbeat, seen: SeenWorker) -> bool:
    """Whether it is a rank or the core of that worker's replica, and not from before a restart."""
    return (
        other.worker.role in (RANK, CORE)
        and (other.worker.service, other.worker.replica)
        == (seen.worker.service, seen.worker.replica)
        and (seen.latest is None or seen.latest.header.started <= 1000 * other.header.seen)
    )


def _is_served_without(request: Summary, lost: StoredHeartbeat) -> bool:
    """Whether it came later and has had steps, as when that one was replaced or only cut off."""
    silent_from = 1000 * (lost.header.seen + lost.header.interval) + SLACK
    return request.start > silent_from and any(one.steps for one in request.activities)


def _fate(seen: SeenWorker | None, activity: Activity) -> str:
    """What became of the process on which a request was running, unless it lives."""
    if seen is None or seen.latest is None:
        return ""
    if seen.latest.heartbeat.crashed:
        return "crashed"
    if seen.latest.header.started > activity.end:
        return "has restarted"
    return {State.VANISHED: "vanished", State.LEFT: "has left"}.get(seen.latest.header.state, "")
