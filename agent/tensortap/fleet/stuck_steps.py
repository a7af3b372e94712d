"""Finds a step that stays open too long, and says where a rank stands when its steps stop.

A rank cannot tell whether it hangs or only waits for another. So it puts what it sees in its
heartbeat, and the collector compares the ranks. Any other worker sends an error record itself.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from tensortap._base import clock
from tensortap._base.frames import current_frames
from tensortap._base.records import LogRecord, Severity
from tensortap._base.redaction import redact
from tensortap._core.models import Watched, labels, registry
from tensortap._core.step import Step
from tensortap.fleet import stacks
from tensortap.fleet.heartbeat import Heartbeats
from tensortap_proto import attributes as names
from tensortap_proto import hangs
from tensortap_proto.fleet_pb2 import Hang, Heartbeat, Position
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.request_ids import shortened
from tensortap_proto.wire import utf8

COMPILING_PATIENCE = 10  # A step that compiles its model may rightly take minutes.
_NEW_LOAD_PATIENCE = 4  # times the floor, since a library may tune or build a kernel for it
_SECOND = 10**9
# A longer gap between two ticks is a pause of the whole process, which no step is to blame for.
_LONGEST_GAP = _SECOND
_LOOK_AFTER = _SECOND // 2
_HANDOVER = 3 * _SECOND  # for a collector to take a rank's hang
_KEPT = 120 * _SECOND  # after a hang has ended
# Bytes of a heartbeat, which has 64 KiB for everything.
HANG_STACK, _STANDSTILL_STACK, _REQUEST_IDS, _LAST_STEPS = 10_000, 5_000, 20_000, 12_000


@dataclass(slots=True)
class _Open:
    """What has been seen of an open step."""

    calls: int
    still_ns: int  # for how long it has made no call, while the process ran
    paused_ns: int = 0  # the longest pause of the process in its age
    compiled: bool = False
    is_stuck: bool = False


@dataclass(slots=True)
class _Episode:
    """A hang, from when it is noticed until heartbeats stop carrying it."""

    hang: Hang
    watch: int  # by its id
    record: LogRecord | None  # while it has been neither sent nor handed over
    since_ns: int
    ended_ns: int = 0


class StuckSteps:
    """Reports each hang once. `tick` is for one thread, and `describe` for any.

    A step is stuck after `seconds`, or from `floor` on if comparable steps take far less.
    """

    def __init__(
        self,
        seconds: float,
        report: Callable[[LogRecord], None],
        *,
        floor: float = math.inf,
        is_rank: bool = False,
        last_steps: Callable[[], bytes] = bytes,
    ) -> None:
        self._limit_ns, self._floor_ns = seconds * _SECOND, min(floor, seconds) * _SECOND
        self._report, self._is_rank, self._last_steps = report, is_rank, last_steps
        self.collector: Heartbeats | None = None
        # A hang that another process has reported, while this one's GIL was held. Each tick asks
        # for it first, or it would find the same step stuck once more.
        self.take_hang: Callable[[], Hang | None] = lambda: None
        self._open: dict[int, _Open] = {}  # by the step's id
        self._quiet_until: dict[int, float] = {}  # by the watch's
        self._episode: _Episode | None = None
        self._ticked_ns = clock.now_ns()
        self._progress: dict[int, object] = {}  # of each watch
        self._moved_ns, self._mover = self._ticked_ns, 0
        self._stands_still = False

    def tick(self) -> None:
        if self._limit_ns == math.inf:
            return
        now = clock.now_ns()
        gap_ns, self._ticked_ns = now - self._ticked_ns, now
        steps = [(watch, step) for watch in registry.watches() for step in watch.open_steps()]
        steps.sort(key=lambda pair: pair[1].id)
        self._open = {step.id: self._follow(step, now, gap_ns) for _, step in steps}
        self._take_adopted(steps, now)
        soonest = min(_LOOK_AFTER, self._limit_ns)
        if old := [(watch, step) for watch, step in steps if now - step.start_ns >= soonest]:
            frames = current_frames()
            for watch, step in old:
                self._look(watch, step, now, frames)
        hung = {id(watch) for watch, step in steps if self._open[step.id].is_stuck}
        self._quiet_until = {
            key: end if key in hung else min(end, now + self._floor_ns)
            for key, end in self._quiet_until.items()
            if end > now
        }
        if episode := self._episode:
            self._keep_up(episode, now, is_open=episode.watch in hung)
        if self._is_rank:
            self._note_progress(now)

    def describe(self, heartbeat: Heartbeat) -> None:
        now = clock.now_ns()
        heartbeat.stuck = any(seen.is_stuck for seen in self._open.values())
        if episode := self._episode:
            hang = heartbeat.hang
            hang.CopyFrom(episode.hang)
            hang.age_millis = max(now // 1000 - hang.noticed_unix_micro, 0) // 1000
            if episode.ended_ns:
                hang.ended_age_millis = max(now - episode.ended_ns, 0) // 10**6
        if self._stands_still and not heartbeat.goodbye and self._progress == _progress():
            for watch in (one for one in registry.watches() if id(one) == self._mover):
                heartbeat.standstill.CopyFrom(self._standstill(watch, now))

    def close(self) -> None:
        """Send what no collector has taken yet."""
        if episode := self._episode:
            self._hand_over(episode, can_wait=False)

    def _follow(self, step: Step, now: int, gap_ns: int) -> _Open:
        gap_ns = min(gap_ns, now - step.start_ns)
        ran_ns = min(gap_ns, _LONGEST_GAP)
        if (seen := self._open.get(step.id)) is None:
            return _Open(step.calls, ran_ns, paused_ns=gap_ns - ran_ns)
        # Only one is excused, since a step that keeps taking the GIL looks like pause after pause.
        seen.paused_ns = max(seen.paused_ns, gap_ns - ran_ns)
        is_waiting = step.thread is None and not step.ended
        seen.still_ns = 0 if is_waiting or step.calls != seen.calls else seen.still_ns + ran_ns
        seen.calls = step.calls
        return seen

    def _look(self, watch: Watched, step: Step, now: int, frames: dict[int, FrameType]) -> None:
        seen, thread = self._open[step.id], step.thread
        if not step.ended:
            # An engine has yet to make its next call, or its thread ended without closing it.
            if thread is None or thread not in frames:
                return
            seen.compiled = seen.compiled or stacks.is_compiling(frames[thread])
        patience = COMPILING_PATIENCE if seen.compiled else 1
        step.stuck |= now - step.start_ns - seen.paused_ns >= patience * self._limit_ns
        if seen.is_stuck:
            return
        typical = 0.0
        if not step.stuck:
            if seen.compiled or seen.still_ns < self._floor_ns:
                return
            usual = watch.usual_time(step)
            if usual is None or seen.still_ns < usual.longest * _SECOND:
                return
            if usual.is_bound and seen.still_ns < _NEW_LOAD_PATIENCE * self._floor_ns:
                return
            typical = usual.typical
        seen.is_stuck = True
        # The steps that queued up behind a stuck one are the same hang.
        if id(watch) not in self._quiet_until:
            self._quiet_until[id(watch)] = now + self._limit_ns
            self._begin(watch, step, now, frames, typical)

    def _begin(
        self, watch: Watched, step: Step, now: int, frames: dict[int, FrameType], typical: float
    ) -> None:
        stack = stacks.of_threads(frames, step.thread, in_step=not step.ended)
        position = _position(watch, step, now - step.start_ns)
        position.stack = _text(stacks.shortened(stack, HANG_STACK))
        position.request_ids.extend(fitting(step.distinct_requests()))
        hang = Hang(position=position, noticed_unix_micro=now // 1000, usual_seconds=typical)
        if parent := step.parent:
            hang.trace_id, hang.span_id = parent.trace_id.to_bytes(16), parent.span_id.to_bytes(8)
        if self._is_rank and len(last := self._last_steps()) <= _LAST_STEPS:
            hang.last_steps = last
        attributes = attributes_of(watch.model, stack, step.distinct_requests())
        record = LogRecord(now, Severity.ERROR, hangs.message(hang), attributes, step.parent)
        if (earlier := self._episode) and not earlier.ended_ns:  # A heartbeat has room for one.
            if not (self._is_rank and earlier.watch == id(watch)):
                self._report(record)
            return
        self._episode = _Episode(hang, id(watch), record, now)
        self._beat_soon()

    def _keep_up(self, episode: _Episode, now: int, *, is_open: bool) -> None:
        if not (is_open or episode.ended_ns):
            episode.ended_ns = now
            self._beat_soon()
        self._hand_over(episode, can_wait=now - episode.since_ns < _HANDOVER)
        if episode.ended_ns and now - episode.ended_ns > _KEPT:
            self._episode = None

    def _hand_over(self, episode: _Episode, *, can_wait: bool) -> None:
        collector = self.collector if self._is_rank else None
        if collector and collector.taken_hang == episode.hang.noticed_unix_micro:
            episode.record = None
        if (record := episode.record) and not (can_wait and collector and collector.compares_ranks):
            episode.record, episode.hang.reported = None, True
            self._report(record)

    def _take_adopted(self, steps: Sequence[tuple[Watched, Step]], now: int) -> None:
        if (hang := self.take_hang()) is None:
            return
        key = 0
        for watch, step in steps:
            if step.start_ns < 1000 * hang.noticed_unix_micro:
                self._open[step.id].is_stuck, key = True, id(watch)
        if not (self._episode and not self._episode.ended_ns):
            at = hang.position
            attributes = attributes_of((at.model, at.version or None), at.stack, at.request_ids)
            record = LogRecord(now, Severity.ERROR, hangs.message(hang), attributes)
            self._episode = _Episode(hang, key, None if hang.reported else record, now)
            self._beat_soon()

    def _note_progress(self, now: int) -> None:
        """Well before any rank finds a step stuck, so that its peers have been heard by then."""
        earlier, self._progress = self._progress, _progress()
        if moved := [key for key, mark in self._progress.items() if mark != earlier.get(key)]:
            self._moved_ns, self._mover, self._stands_still = now, moved[-1], False
        elif not self._stands_still and now - self._moved_ns >= 0.4 * self._floor_ns:
            self._stands_still = True
            self._beat_soon()

    def _standstill(self, watch: Watched, now: int) -> Position:
        step = min(watch.open_steps(), key=lambda one: (one.ended, one.id), default=None)
        if step and step.thread is None and not step.ended:
            step = None
        position = _position(watch, step, now - self._moved_ns)
        thread = (step and step.thread) or watch.thread
        if thread and (frame := current_frames().get(thread)):
            in_step = position.state == Position.IN_STEP
            stack = stacks.of_threads({thread: frame}, thread, in_step=in_step)
            position.stack = _text(stacks.shortened(stack, _STANDSTILL_STACK))
            position.compiling = stacks.is_compiling(frame)
        if step and (seen := self._open.get(step.id)):
            position.compiling |= seen.compiled
        return position

    def _beat_soon(self) -> None:
        if self.collector:
            self.collector.wanted.set()


def attributes_of(
    model: tuple[str, str | None], stack: str, request_ids: Sequence[str]
) -> dict[str, Any]:
    """Those of a stuck step's error record."""
    attributes: dict[str, Any] = {
        names.CATEGORY: "tensortap",
        names.FINGERPRINT: hangs.fingerprint(model[0]),
        names.ISSUE_KIND: IssueKind.STUCK.value,
        names.EXCEPTION_STACKTRACE: stack,
        **labels(model),
    }
    return attributes | ({names.REQUEST_ID: tuple(request_ids)} if request_ids else {})


def fitting(request_ids: Sequence[str]) -> list[str]:
    """As many as a heartbeat has room for. No encoder redacts a heartbeat."""
    ids = [utf8(shortened(redact(one))) for one in request_ids]
    ends = itertools.accumulate(len(one) + 2 for one in ids)
    return [one.decode() for one, end in zip(ids, ends, strict=True) if end <= _REQUEST_IDS]


def _progress() -> dict[int, object]:
    """For each watch that has run, what changes whenever a step begins, ends or makes a call."""
    return {
        id(watch): (watch.steps, [(one.id, one.calls, one.ended) for one in watch.open_steps()])
        for watch in registry.watches()
        if watch.steps
    }


def _position(watch: Watched, step: Step | None, lasted_ns: int) -> Position:
    name, version = (_text(part or "") for part in watch.model)
    position = Position(model=name, version=version, steps=watch.steps)
    position.millis = max(lasted_ns, 0) // 10**6
    if step:
        position.state = Position.ON_DEVICE if step.ended else Position.IN_STEP
    return position


def _text(text: str) -> str:
    return utf8(redact(text)).decode()
