"""Tail sampling: holds back unsampled traces, and counts the spans that are not sent.

A weight on the kept ones could only estimate that, since failed and slow traces are always kept.

Each worker decides for its own part of a trace.

Only tensortap's collector reads the counts, so they are left out for a receiver that takes no
heartbeats. Behind another receiver that forwards to a collector, turn heartbeats off, and they are
always sent.
"""

import math
import threading
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable

from tensortap._base import clock
from tensortap._base.guard import count
from tensortap._base.records import (
    AttributeValue,
    FullSpan,
    QueuedSpan,
    SpanEvent,
    SpanRecord,
    weight,
)
from tensortap_proto import attributes as names

# Seconds that a trace is held after its root, since a GPU reports an anomaly that much later.
GRACE = 2.0
MAX_HELD_BYTES = 32 << 20
_REMEMBERED = 16384  # kept traces


class _Trace:
    """The spans of a trace that is neither kept nor dropped yet."""

    __slots__ = ("due", "id", "requests", "roots", "spans", "weight")

    def __init__(self, trace_id: bytes) -> None:
        self.id = trace_id
        self.due = 0.0  # while open, when it counts as slow; afterwards, when it is dropped
        self.roots = 0  # local roots that are open
        self.requests: tuple[str, ...] = ()
        self.spans: list[QueuedSpan] = []
        self.weight = 0


class TailSampler:
    """Holds the spans of unsampled traces, in case one fails or turns out slow.

    A trace is open, then ended, then dropped. Until then, `keep` passes its spans to `send`.

    It holds at most `capacity` spans and open roots, and MAX_HELD_BYTES of their text. `wake` asks
    for `tick` to be called, and `tally` gets the spans that are dropped.
    """

    def __init__(
        self,
        *,
        capacity: int,
        slow: float,
        send: Callable[[QueuedSpan], None],
        tally: Callable[[list[QueuedSpan]], None],
        wake: Callable[[], None],
    ) -> None:
        self._capacity, self._slow, self._send, self._wake = capacity, slow, send, wake
        self._tally = tally
        self._lock = threading.RLock()  # Reentrant, since a signal handler may log an error.
        # Both are in the order in which their traces are due.
        self._open: OrderedDict[bytes, _Trace] = OrderedDict()
        self._ended: OrderedDict[bytes, _Trace] = OrderedDict()
        self._by_request: dict[str, set[bytes]] = {}
        self._kept: OrderedDict[bytes, None] = OrderedDict()
        self._size = self._weight = 0
        self._ticking = False

    def open_root(self, trace_id: bytes, request_id: str | None) -> None:
        with self._lock:
            if trace_id in self._kept:
                return
            trace = self._open.get(trace_id)
            if trace is None:
                trace = self._ended.pop(trace_id, None) or _Trace(trace_id)
                self._enqueue(trace, self._open, self._slow)
            if request_id is not None and request_id not in trace.requests:
                trace.requests += (request_id,)
                self._by_request.setdefault(request_id, set()).add(trace_id)
            trace.roots += 1
            self._grow()

    def close_root(self, trace_id: bytes, seconds: float) -> None:
        with self._lock:
            if seconds >= self._slow:
                self.keep(trace_id)
            elif trace := self._open.get(trace_id):
                trace.roots -= 1
                self._size -= 1
                if not trace.roots:
                    self._open.pop(trace_id, None)
                    self._enqueue(trace, self._ended, GRACE)

    def add(self, trace_id: bytes, span: QueuedSpan) -> None:
        with self._lock:
            trace = self._open.get(trace_id) or self._ended.get(trace_id)
            if trace is None:
                if trace_id in self._kept:
                    self._kept.move_to_end(trace_id)
                    self._send(span)
                    return
                trace = _Trace(trace_id)
                self._enqueue(trace, self._ended, GRACE)
            trace.spans.append(span)
            size = weight(span)
            trace.weight += size
            self._weight += size
            self._grow()

    def keep(self, trace_id: bytes) -> None:
        """Send what is held of a trace, and its later spans as they come."""
        with self._lock:
            self._kept[trace_id] = None
            if len(self._kept) > _REMEMBERED:
                self._kept.popitem(last=False)
            for span in self._remove(trace_id):
                self._send(span)

    def keep_requests(self, request_ids: Iterable[str]) -> None:
        """Keep these requests' traces. A batched step fails in a trace of its own."""
        with self._lock:
            for request_id in request_ids:
                for trace_id in tuple(self._by_request.get(request_id, ())):
                    self.keep(trace_id)

    def tick(self) -> bool:
        """Decide what is due, and return whether anything is still held."""
        now = time.monotonic()
        self._decide(self._open, now, self.keep)
        self._decide(self._ended, now, self._drop)
        with self._lock:
            self._ticking = bool(self._open or self._ended)
            return self._ticking

    def settle(self, ended_by: float) -> None:
        """Drop the traces that had ended by a time, up to which every anomaly has been seen."""
        self._decide(self._ended, ended_by + GRACE, self._drop)

    def close(self) -> None:
        for traces in (self._open, self._ended):
            self._decide(traces, math.inf, self._drop)

    def _enqueue(self, trace: _Trace, traces: OrderedDict[bytes, _Trace], wait: float) -> None:
        trace.due = time.monotonic() + wait
        traces[trace.id] = trace
        if not self._ticking:
            self._ticking = True
            self._wake()

    def _decide(
        self, traces: OrderedDict[bytes, _Trace], now: float, verdict: Callable[[bytes], None]
    ) -> None:
        while True:
            with self._lock:  # For each trace, so that the worker's threads get their turn.
                oldest = next(iter(traces.values()), None)
                if oldest is None or oldest.due > now:
                    return
                verdict(oldest.id)

    def _grow(self) -> None:
        self._size += 1
        while self._size > self._capacity or self._weight > MAX_HELD_BYTES:
            if self._ended:
                count("traces.decided_early")
                self._drop(next(iter(self._ended)))
            elif self._open:
                self._drop(next(iter(self._open)), "spans.hold_full")
            else:
                return

    def _drop(self, trace_id: bytes, counter: str = "spans.sampled_out") -> None:
        if spans := self._remove(trace_id):
            count(counter, len(spans))
            self._tally(spans)

    def _remove(self, trace_id: bytes) -> list[QueuedSpan]:
        trace = self._open.pop(trace_id, None) or self._ended.pop(trace_id, None)
        if trace is None:
            return []
        self._size -= len(trace.spans) + trace.roots
        self._weight -= trace.weight
        for request_id in trace.requests:
            traces = self._by_request[request_id]
            traces.discard(trace_id)
            if not traces:
                del self._by_request[request_id]
        return trace.spans


PERIOD = 10.0
_MAX_ROWS = 1000
_EVENTS_IN_SPAN = 100
_OTHER = ("(other)", "(other)")
# A row holds the buckets, and then these.
_SUM = len(names.DURATION_BOUNDS) + 1
_FAILED = _SUM + 1


class DroppedSpanCounts:
    """Counts the spans that are not sent, by name, model and duration, and sends the counts.

    `wake` asks for `tick` to be called.
    """

    def __init__(self, *, send: Callable[[SpanRecord], None], wake: Callable[[], None]) -> None:
        self._send, self._wake = send, wake
        self._lock = threading.RLock()  # Reentrant, since a signal handler may end an event.
        self._rows: dict[tuple[str, str], list[int]] = {}
        self._due = 0.0

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, spans: Iterable[QueuedSpan], *, failed: bool = False) -> None:
        with self._lock:
            for span in spans:
                if isinstance(span, tuple):
                    name, attributes, took = span[0].name, span[0].attributes, span[5] - span[4]
                elif isinstance(span, FullSpan):
                    record = span.record
                    name, attributes = record.name, record.attributes  # type: ignore[assignment]
                    took = record.end_ns - record.start_ns
                    if names.PROFILE_KIND in attributes or name == names.TENSOR_STATS_SPAN:
                        continue
                else:  # Only a span that is being sent has been encoded.
                    continue
                key = (name, str(attributes.get(names.MODEL_NAME, "")))
                row = self._rows.get(key) or self._new_row(key)
                row[bisect_left(names.DURATION_BOUNDS, took)] += 1
                row[_SUM] += max(took, 0)
                row[_FAILED] += failed

    def tick(self) -> bool:
        """Send what is due, and return whether anything is left."""
        if self._rows and time.monotonic() >= self._due:
            self.release()
        return bool(self._rows)

    def release(self) -> None:
        with self._lock:
            rows, self._rows = self._rows, {}
        now = clock.now_ns()
        events = [_event(name, model, row, now) for (name, model), row in rows.items()]
        attributes = {names.CATEGORY: "tensortap"}
        for start in range(0, len(events), _EVENTS_IN_SPAN):
            some = events[start : start + _EVENTS_IN_SPAN]
            self._send(SpanRecord(names.UNSENT_SPAN, now, now, None, attributes, some))

    def _new_row(self, key: tuple[str, str]) -> list[int]:
        is_first = not self._rows
        if len(self._rows) >= _MAX_ROWS:
            key = _OTHER
        row = self._rows.setdefault(key, [0] * (_FAILED + 1))
        if is_first:
            self._due = time.monotonic() + PERIOD
            self._wake()
        return row


def _event(name: str, model: str, row: list[int], now: int) -> SpanEvent:
    attributes: dict[str, AttributeValue] = {
        names.UNSENT_BUCKETS: tuple(row[:_SUM]),
        names.UNSENT_DURATION: min(row[_SUM], 2**63 - 1),
        names.UNSENT_FAILED: row[_FAILED],
    }
    if model:
        attributes[names.MODEL_NAME] = model
    return SpanEvent(name, now, attributes)
