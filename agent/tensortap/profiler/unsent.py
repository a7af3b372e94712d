"""Tallies the events that are not sent, so that the collector's metrics still count every one.

A weight on the kept ones could only estimate that, since failed and slow traces are always kept.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable

from tensortap.profiler import clock
from tensortap.profiler.span import (
    AttributeValue,
    FullSpan,
    QueuedSpan,
    SpanEvent,
    SpanRecord,
)
from tensortap_proto import attributes as names

PERIOD = 10.0
_MAX_ROWS = 1000
_EVENTS_IN_SPAN = 100
_OTHER = ("(other)", "(other)")
# A row holds the buckets, and then these.
_SUM = len(names.DURATION_BOUNDS) + 1
_FAILED = _SUM + 1


class Unsent:
    """`wake` asks for `tick` to be called."""

    def __init__(self, *, send: Callable[[SpanRecord], None], wake: Callable[[], None]) -> None:
        self._send, self._wake = send, wake
        self.lock = threading.RLock()  # Reentrant, since a signal handler may end an event.
        self._rows: dict[tuple[str, str], list[int]] = {}
        self._due = 0.0

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, spans: Iterable[QueuedSpan], *, failed: bool = False) -> None:
        with self.lock:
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
        with self.lock:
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
