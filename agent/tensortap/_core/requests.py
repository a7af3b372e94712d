"""Keeps one record for each request that this worker serves, and sends many in one span.

The worker's threads only append to an inbox. The background thread folds that into records, and a
step then costs as much as the requests that joined or left the batch. A request of which nothing is
known but one plain event needs no record, and goes straight into a row.
"""

import struct
import threading
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby, repeat, starmap
from operator import itemgetter
from typing import Any, TypeAlias

from tensortap._base import clock
from tensortap._base.context import Parent
from tensortap._base.guard import count, guard
from tensortap._base.records import SpanRecord
from tensortap._core.outcomes import Outcomes
from tensortap._core.stalls import monitor
from tensortap._core.step import ModelKey, Step
from tensortap_proto import attributes as names
from tensortap_proto import request_records as wire
from tensortap_proto.request_ids import MAX_LENGTH, shortened
from tensortap_proto.request_records import NO_QUALITY, NO_USAGE, USAGE_ATTRIBUTES, Quality, Usage
from tensortap_proto.stalls import CAUSES, REQUEST_STALL, Cause

PERIOD = 2.0  # seconds between sends
IDLE_NS = 2 * 10**9  # A request that takes part in no step for so long has ended.
ENGINE_IDLE_NS = 60 * 10**9  # The same under an engine, which says when one ends, and may preempt.
FIRST_SHOWN_NS = 3 * 10**9  # A running request is sent at this age,
SHOWN_AGAIN_NS = 30 * 10**9  # and then this often.

MAX_RECORDS = 8192  # With more, those that have ended are sent early.
MAX_IN_STEP = 16384
MAX_TRACES = 8  # of one request
_MAX_MODELS = 64
_FOLD_AT = 1024  # entries in the inbox, from which the thread that adds one folds them
_MAX_INBOX = 16 * _FOLD_AT
_ROWS_IN_SPAN = 256
_LEAST_STALL_NS, _LEAST_STALL_SHARE = 10**7, 0.01  # that is sent, of the time that a row covers
_READ_FROM_EVENTS = USAGE_ATTRIBUTES | {
    names.UNFINISHED,
    names.ERROR_TYPE,
    names.MODEL_NAME,
    names.MODEL_VERSION,
    names.REQUEST_RECORDED,
}
_says_nothing_more = _READ_FROM_EVENTS.isdisjoint
_LOCK_PATIENCE = 0.25  # A signal handler may flush while its own thread holds the lock.

# An event or step that is still open: its request's id, its start, and its trace id or b"".
InProgress: TypeAlias = tuple[str, int, bytes]
# An event that says nothing but when its request ran: the id, the trace id, the start and the end.
_Ended: TypeAlias = tuple[str, bytes, int, int]
# A request's end, its model, and whether it failed.
_Outcome: TypeAlias = tuple[int, ModelKey | None, bool]
# A batch's steps and sum of sizes when a request joined it, and that step's start and span.
_Mark: TypeAlias = tuple[int, int, int, Parent | None]


class _Record:
    """What is known of one request. Its counts, quality and stalls are those since its last row."""

    # Defaults on the class, since most records set few of them.
    steps = batch_sum = largest_batch = flags = 0
    closed_ns = 0  # when an event or the engine last ended it
    shown_ns = 0  # when it was last sent as running
    stalls_until_ns = preempted_ns = 0
    entropy_millis = entropy_samples = 0  # which are yet to be added to its quality
    model: ModelKey | None = None
    traces: tuple[bytes, ...] = ()
    first_step: Parent | None = None  # whose trace stands in if it has none of its own
    usage = NO_USAGE
    quality = NO_QUALITY

    def __init__(self, start_ns: int, end_ns: int) -> None:
        self.start_ns, self.end_ns = start_ns, end_ns

    def add_trace(self, trace_id: bytes) -> None:
        if trace_id and trace_id not in self.traces:
            if len(self.traces) < MAX_TRACES:
                self.traces += (trace_id,)
            else:
                self.flags |= wire.TRACES_DROPPED


class _Batch:
    """The requests in a model's latest step, and running totals over its steps.

    A request's own counts are the totals when it leaves, less those when it joined.
    """

    def __init__(self, model: ModelKey | None) -> None:
        self.model = model
        self.request_ids: Sequence[str] = ()
        self.present: set[str] = set()
        self.joined: dict[str, _Mark] = {}
        self.steps = self.batch_sum = self.end_ns = 0
        # The steps that no later one has matched in size, and their sizes.
        self._peak_steps: list[int] = []
        self._peak_sizes: list[int] = []

    def change_to(self, request_ids: Sequence[str]) -> tuple[set[str], Iterable[str]]:
        """Return the requests that have left, and those that are new."""
        ids, earlier = request_ids[:MAX_IN_STEP], self.present
        self.request_ids, self.present = request_ids, set(ids)
        left = earlier - self.present
        # Engines put new requests last. If none of those that stay is there, they fill the rest.
        last = ids[len(earlier) - len(left) :]
        return left, last if earlier.isdisjoint(last) else self.present - earlier

    def count_step(self, size: int, end_ns: int) -> None:
        while self._peak_sizes and self._peak_sizes[-1] <= size:
            del self._peak_sizes[-1], self._peak_steps[-1]
        self._peak_steps.append(self.steps)
        self._peak_sizes.append(size)
        self.steps += 1
        self.batch_sum += size
        self.end_ns = max(self.end_ns, end_ns)

    def largest_since(self, step: int) -> int:
        return self._peak_sizes[bisect_left(self._peak_steps, step)]


class RequestRecorder:
    """Folds steps and events into a record for each request. `wake` asks for `tick` to be called.

    `in_progress` takes functions that list the open events and steps. Their requests count as
    running, and a long one is sent before it ends.
    """

    def __init__(self, *, send: Callable[[SpanRecord], None], wake: Callable[[], None]) -> None:
        self.in_progress: list[Callable[[], Iterable[InProgress]]] = []
        self.outcomes = Outcomes()
        self._send, self._wake = send, wake
        self._inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._ended: deque[_Ended] = deque()
        self._ripe = 0  # how many of those ended before the latest fold, so their steps are known
        self._lock = threading.Lock()  # No thread of the worker waits for it, but in a flush.
        self._records: dict[str, _Record] = {}
        self._batches: dict[ModelKey | None, _Batch] = {}
        self._room = MAX_RECORDS
        self._dropped = self._dropped_since = 0
        self._has_engine = self._ticking = False
        self._due = 0.0

    def __bool__(self) -> bool:
        """Whether a flush would send anything."""
        held = self._inbox or self._ended or self._records or self._batches
        return bool(held or self._open_work())

    def add_step(self, step: Step) -> None:
        """Note a finished step."""
        if request_ids := step.request_ids:
            self._put(
                self._fold_step, (request_ids, step.start_ns, step.end_ns, step.model, step.parent)
            )
            if step.failed:
                self.add_failure(request_ids)

    def add_resumed(self, step: Step) -> None:
        """Note, as a step begins, that some of its requests had been preempted since their last."""
        self._put(self._fold_resumed, (step.resumed, step.start_ns))

    def add_event(
        self,
        request_id: str,
        trace_id: bytes,
        start_ns: int,
        end_ns: int,
        attributes: Mapping[str, object],
        failed: bool = False,
    ) -> None:
        """Note an ended event. Only the attributes that a record needs wait, and no prompt."""
        if (
            not failed
            and len(request_id) < MAX_LENGTH  # A record shortens a long one, which saves memory.
            and len(self._ended) < MAX_RECORDS
            and _says_nothing_more(attributes)
        ):
            self._ended.append((request_id, trace_id, start_ns, end_ns))
            if not self._ticking:
                self.expect()
            return
        if len(self._ended) >= MAX_RECORDS and self._lock.acquire(blocking=False):
            try:
                self._fold()
                with guard:
                    self._send_records(flushing=True)
            finally:
                self._lock.release()
        kept = {key: attributes[key] for key in attributes if key in _READ_FROM_EVENTS}
        self._put(self._fold_event, (request_id, trace_id, start_ns, end_ns, kept, failed))

    def add_failure(self, request_ids: Sequence[str]) -> None:
        """Mark requests as failed, even if the error's own record is never sent."""
        if request_ids:
            self._put(self._fold_failure, (request_ids, clock.now_ns()))

    def finish(self, request_id: str, usage: Usage = NO_USAGE) -> None:
        """Note that an engine has ended a request, and what it says of it."""
        self._put(self._fold_finish, (request_id, usage, clock.now_ns()))

    def add_quality(self, request_id: str, quality: Quality, usage: Usage = NO_USAGE) -> None:
        """Note numbers about an answer. With a `usage`, the request has ended."""
        self._put(self._fold_quality, (request_id, quality, usage, clock.now_ns()))

    def add_entropies(self, samples: Sequence[tuple[str, int]]) -> None:
        """Note samples of entropy: each a request, and thousandths of a nat."""
        self._put(self._fold_entropies, (samples, clock.now_ns()))

    def expect(self) -> None:
        """Have `tick` look at `in_progress`. Call it as a request's event or step begins."""
        if not self._ticking:
            self._ticking = True
            self._due = time.monotonic() + PERIOD
            self._wake()

    def tick(self) -> bool:
        """Send what is due, and return whether anything is left."""
        if self._ticking and self._lock.acquire(blocking=False):
            try:
                self._fold()
                if time.monotonic() >= self._due:
                    self._due = time.monotonic() + PERIOD
                    self._send_records(flushing=False)
                    self._ticking = False  # First, so that no thread's `expect` is missed.
                    if self:
                        self._ticking = True
            finally:
                self._lock.release()
        return self._ticking

    def release(self, *, final: bool = False) -> None:
        """Send every record now. With `final`, only open events and steps are still running."""
        if self._lock.acquire(timeout=_LOCK_PATIENCE):
            try:
                self._fold()
                self._send_records(flushing=True, final=final)
            finally:
                self._lock.release()

    def _put(self, fold: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        inbox = self._inbox
        if len(inbox) >= _FOLD_AT:
            if self._lock.acquire(blocking=False):
                try:
                    self._fold()
                finally:
                    self._lock.release()
            elif len(inbox) >= _MAX_INBOX:
                self._drop(1 if isinstance(arguments[0], str) else len(arguments[0]))
                return
        inbox.append((fold, arguments))
        if not self._ticking:
            self.expect()

    def _fold(self) -> None:
        take, records = self._inbox.popleft, self._records
        ended = len(self._ended)
        with guard:
            for _ in range(len(self._inbox)):
                fold, arguments = take()
                fold(*arguments)
                if len(records) > self._room:
                    ended -= self._ripe
                    self._send_records(flushing=True)
        self._ripe = ended

    def _fold_step(
        self,
        request_ids: Sequence[str],
        start_ns: int,
        end_ns: int,
        model: ModelKey | None,
        parent: Parent | None,
    ) -> None:
        batch = self._batches.get(model)
        if batch is None:
            if len(self._batches) >= _MAX_MODELS:
                self._close(next(iter(self._batches.values())))
            batch = self._batches[model] = _Batch(model)
        if request_ids is not batch.request_ids and request_ids != batch.request_ids:
            left, new = batch.change_to(request_ids)
            for request_id in left:
                self._settle(batch, request_id, batch.joined.pop(request_id))
            mark = (batch.steps, batch.batch_sum, start_ns, parent)
            for request_id in new:
                batch.joined[request_id] = mark
        if len(request_ids) > MAX_IN_STEP:
            self._drop(len(request_ids) - MAX_IN_STEP, start_ns)
        batch.count_step(len(batch.present), end_ns)

    def _fold_event(
        self,
        request_id: str,
        trace_id: bytes,
        start_ns: int,
        end_ns: int,
        attributes: Mapping[str, object],
        failed: bool,
    ) -> None:
        record = self._record(request_id, start_ns, end_ns)
        if end_ns > record.closed_ns:
            record.closed_ns = end_ns
        record.add_trace(trace_id)
        if failed:
            record.flags |= wire.FAILED
        elif names.UNFINISHED in attributes:
            record.flags |= wire.UNFINISHED
        elif names.ERROR_TYPE in attributes:  # It was cancelled, which is nobody's fault.
            reason = Usage.of(finish_reason=attributes[names.ERROR_TYPE])
            record.usage = record.usage.updated(reason)
        if names.REQUEST_RECORDED in attributes:
            record.flags |= wire.FOR_SPAN
        if names.MODEL_NAME in attributes:
            version = attributes.get(names.MODEL_VERSION)
            record.model = str(attributes[names.MODEL_NAME]), str(version) if version else None
        if not USAGE_ATTRIBUTES.isdisjoint(attributes):
            record.usage = record.usage.updated(wire.usage_in(attributes))

    def _fold_failure(self, request_ids: Sequence[str], time_ns: int) -> None:
        for request_id in request_ids[:MAX_IN_STEP]:
            self._known_record(request_id, time_ns).flags |= wire.FAILED

    def _fold_resumed(self, request_ids: Sequence[str], time_ns: int) -> None:
        for request_id in request_ids[:MAX_IN_STEP]:
            waited_ns = time_ns - self._known_record(request_id, time_ns).end_ns
            self._record(request_id, time_ns, time_ns).preempted_ns += max(waited_ns, 0)

    def _fold_finish(self, request_id: str, usage: Usage, time_ns: int) -> None:
        record = self._known_record(request_id, time_ns)
        record.closed_ns, self._has_engine = time_ns, True
        if usage is not NO_USAGE:
            record.usage = record.usage.updated(usage)

    def _fold_quality(self, request_id: str, quality: Quality, usage: Usage, time_ns: int) -> None:
        record = self._known_record(request_id, time_ns)
        record.quality = record.quality.plus(quality)
        if usage is not NO_USAGE:
            record.closed_ns, record.usage = time_ns, usage.updated(record.usage)

    def _fold_entropies(self, samples: Sequence[tuple[str, int]], time_ns: int) -> None:
        for request_id, millis in samples:
            record = self._records.get(request_id) or self._known_record(request_id, time_ns)
            record.entropy_millis += millis
            record.entropy_samples += 1

    def _record(self, request_id: str, start_ns: int, end_ns: int) -> _Record:
        """The request's record, stretched to cover these times."""
        if len(request_id) > MAX_LENGTH:
            request_id = shortened(request_id)
        record = self._records.get(request_id)
        if record is None:
            record = self._records[request_id] = _Record(start_ns, end_ns)
        elif record.flags & wire.UNTIMED:
            record.flags ^= wire.UNTIMED
            record.start_ns, record.end_ns = start_ns, end_ns
        else:
            record.start_ns = min(record.start_ns, start_ns)
            record.end_ns = max(record.end_ns, end_ns)
        return record

    def _known_record(self, request_id: str, time_ns: int) -> _Record:
        """For news that may come long after a request's work, and must not stretch its times."""
        for batch in self._batches.values():
            self._catch_up(batch, request_id)
        record = self._records.get(shortened(request_id))
        if record is None:
            record = self._record(request_id, time_ns, time_ns)
            record.flags |= wire.UNTIMED
        return record

    def _catch_up(self, batch: _Batch, request_id: str) -> None:
        """Bring the record of a request that is still in the batch up to date."""
        if mark := batch.joined.get(request_id):
            self._settle(batch, request_id, mark)
            batch.joined[request_id] = (batch.steps, batch.batch_sum, *mark[2:])

    def _settle(self, batch: _Batch, request_id: str, mark: _Mark) -> None:
        steps, batch_sum, start_ns, parent = mark
        if batch.steps > steps:
            record = self._record(request_id, start_ns, batch.end_ns)
            record.steps += batch.steps - steps
            record.batch_sum += batch.batch_sum - batch_sum
            record.largest_batch = max(record.largest_batch, batch.largest_since(steps))
            record.model = batch.model or record.model
            record.first_step = record.first_step or parent

    def _close(self, batch: _Batch) -> None:
        for request_id, mark in batch.joined.items():
            self._settle(batch, request_id, mark)
        del self._batches[batch.model]

    def _drop(self, requests: int, since_ns: int = 0) -> None:
        count("requests.dropped", requests)
        self._dropped_since = self._dropped_since or since_ns or clock.now_ns()
        self._dropped += requests

    def _open_work(self) -> list[InProgress]:
        found: list[InProgress] = []
        for source in self.in_progress:
            with guard:
                found += source()
        return found

    def _take_lone_events(self) -> list[_Ended]:
        """Return the ended events that are all there is to their requests, and fold the others."""
        ripe, self._ripe = self._ripe, 0
        ended = list(starmap(self._ended.popleft, repeat((), ripe)))
        ids = [event[0] for event in ended]
        distinct = set(ids)
        folded = distinct & self._records.keys()
        if len(distinct) < len(ids):
            folded.update(one for one, times in Counter(ids).items() if times > 1)
        if not folded:
            return ended
        for event in ended:
            if event[0] in folded:
                self._fold_event(*event, {}, False)
        return [event for event in ended if event[0] not in folded]

    def _send_records(self, *, flushing: bool, final: bool = False) -> None:
        now = clock.now_ns()
        in_batch: set[str] = set()
        for batch in tuple(self._batches.values()):
            if final or now - batch.end_ns >= IDLE_NS:
                self._close(batch)
                continue
            for request_id in batch.present:
                self._catch_up(batch, request_id)
            in_batch.update(map(shortened, batch.present))
        in_progress: set[str] = set()
        for request_id, start_ns, trace_id in self._open_work():
            self._record(request_id, start_ns, start_ns).add_trace(trace_id)
            in_progress.add(shortened(request_id))

        lone = self._take_lone_events()
        patience_ns = 0 if flushing else IDLE_NS
        if self._has_engine and not final and len(self._records) <= MAX_RECORDS:
            patience_ns = ENGINE_IDLE_NS
        rows, outcomes = _Rows(self._send, now), []
        for request_id, record in tuple(self._records.items()):
            if request_id in in_progress:
                is_running = True
            elif record.closed_ns >= record.end_ns or record.flags & wire.UNTIMED:
                is_running = False
            else:  # An engine may leave a request out of a few steps.
                is_running = request_id in in_batch or max(now - record.end_ns, 0) < patience_ns
            if not is_running:
                del self._records[request_id]
                rows.add(request_id, record, 0)
                if not record.flags & wire.UNTIMED:  # Such a one is late news, and no new request.
                    outcomes.append((record.end_ns, record.model, bool(record.flags & wire.FAILED)))
            elif flushing or now >= _next_shown(record):
                record.shown_ns = now
                if request_id in in_progress:  # Its last row must not end before this one.
                    record.end_ns = max(record.end_ns, now)
                rows.add(request_id, record, wire.RUNNING)
                record.steps = record.batch_sum = record.largest_batch = 0
                record.quality = NO_QUALITY
        rows.add_lone(lone)
        self._count_outcomes(outcomes, lone)
        dropped, since = self._dropped, self._dropped_since
        self._dropped = self._dropped_since = 0
        rows.send(dropped, since)
        self._room = len(self._records) + MAX_RECORDS  # Those left are in steps or open events.

    def _count_outcomes(self, outcomes: list[_Outcome], lone: Sequence[_Ended]) -> None:
        """In the order of their ends if any failed, since a model's latest are judged apart."""
        if any(map(itemgetter(2), outcomes)):
            outcomes += [(event[3], None, False) for event in lone]
            outcomes.sort(key=itemgetter(0))
        else:
            self.outcomes.add(None, failed=False, times=len(lone))
        for (model, failed), alike in groupby(outcomes, itemgetter(1, 2)):
            self.outcomes.add(model, failed=failed, times=len(list(alike)))


def _next_shown(record: _Record) -> int:
    if record.shown_ns:
        return record.shown_ns + SHOWN_AGAIN_NS
    return record.start_ns + FIRST_SHOWN_NS


_EMPTY_ROW = wire.ROW.pack(0, 0, b"", 0, 0, 0, *NO_USAGE[:-1], 0, 0, 0, *NO_QUALITY)
_REST_OF_LONE = _EMPTY_ROW[struct.calcsize("<QQ16s") :]  # after the times and the trace id
_pack_lone = struct.Struct(f"<QQ16s{len(_REST_OF_LONE)}s").pack


class _Rows:
    """Packs records into `requests.summary` spans."""

    def __init__(self, send: Callable[[SpanRecord], None], now_ns: int) -> None:
        self._send, self._now_ns = send, now_ns
        self._ids: list[str] = []
        self._rows: list[bytes] = []
        self._stalls: list[bytes] = []
        self._is_settled = monitor.settle()
        self._labels = {"": 0}

    def add(self, request_id: str, record: _Record, flags: int) -> None:
        labels, usage = self._labels, record.usage
        reason = labels.setdefault(usage.finish_reason, len(labels))
        model = labels.setdefault(record.model[0] if record.model else "", len(labels))
        steps = (record.steps, record.batch_sum, record.largest_batch)
        flags, quality = flags | record.flags, record.quality
        if record.entropy_samples:
            millis, samples = record.entropy_millis, record.entropy_samples
            quality = quality.plus(Quality(entropy_millis=millis, entropy_samples=samples))
            record.entropy_millis = record.entropy_samples = 0
        traces = record.traces
        if not traces and record.first_step:
            traces, flags = (record.first_step.trace_id.to_bytes(16),), flags | wire.STEP_TRACE
        if not flags & wire.UNTIMED:
            since_ns = max(record.start_ns, record.stalls_until_ns)
            self._add_stalls(len(self._rows), since_ns, record.end_ns, record.preempted_ns)
            record.stalls_until_ns, record.preempted_ns = record.end_ns, 0
        for trace_id in traces or (b"",):
            self._ids.append(request_id)
            self._rows.append(
                wire.ROW.pack(
                    record.start_ns,
                    record.end_ns,
                    trace_id,
                    *steps,
                    *usage[:-1],
                    reason,
                    model,
                    flags,
                    *quality,
                )
            )
            steps, quality = (0, 0, 0), NO_QUALITY
        if len(self._ids) >= _ROWS_IN_SPAN:
            self.send()

    def add_lone(self, events: Sequence[_Ended]) -> None:
        """Add the rows that `add` would for the records of these events."""
        done = 0
        while some := events[done : done + _ROWS_IN_SPAN - len(self._ids)]:
            done += len(some)
            rows = self._rows
            self._ids += [event[0] for event in some]
            for _, trace_id, start_ns, end_ns in some:
                if end_ns - start_ns >= _LEAST_STALL_NS:
                    self._add_stalls(len(rows), start_ns, end_ns, 0)
                rows.append(_pack_lone(start_ns, end_ns, trace_id, _REST_OF_LONE))
            if len(self._ids) >= _ROWS_IN_SPAN:
                self.send()

    def _add_stalls(self, row: int, since_ns: int, end_ns: int, preempted_ns: int) -> None:
        """Those of the whole process, since the request's last row."""
        lost: dict[Cause, float] = {}
        if self._is_settled and end_ns - since_ns >= _LEAST_STALL_NS:
            lost = monitor.between(since_ns, end_ns)
        lost[Cause.PREEMPTED] = preempted_ns
        least_ns = max(_LEAST_STALL_NS, _LEAST_STALL_SHARE * (end_ns - since_ns))
        for cause, ns in lost.items():
            if ns >= least_ns:
                stall = row, CAUSES.index(cause), int(ns) // 1000
                self._stalls.append(REQUEST_STALL.pack(*stall))

    def send(self, dropped: int = 0, dropped_since_ns: int = 0) -> None:
        if not (self._ids or dropped):
            return
        attributes: dict[str, Any] = {
            names.CATEGORY: "tensortap",
            names.REQUESTS_IDS: tuple(self._ids),
            names.REQUESTS_ROWS: b"".join(self._rows),
            names.REQUESTS_LABELS: tuple(self._labels)[1:],
        }
        if self._stalls:
            attributes[names.REQUESTS_STALLS], self._stalls = b"".join(self._stalls), []
        if dropped:
            attributes[names.REQUESTS_DROPPED] = dropped
        start_ns = min(dropped_since_ns or self._now_ns, self._now_ns)
        self._ids, self._rows, self._labels = [], [], {"": 0}
        self._send(SpanRecord(names.REQUESTS_SPAN, start_ns, self._now_ns, None, attributes))
