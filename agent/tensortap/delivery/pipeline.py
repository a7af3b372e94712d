"""Wires the four lanes to their senders, and runs the background thread that encodes.

Each lane has its own sender, so that neither a slow batch of spans nor one signal's dead endpoint
holds up an error. Only senders wait for the network.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensortap._guard import guard
from tensortap.delivery.attributes import Limits
from tensortap.delivery.encoding import Envelope, LogEncoder, SpanEncoder
from tensortap.delivery.lane import Batching, Encode, Lane, Record
from tensortap.delivery.sender import Sender
from tensortap.delivery.transport import Transport
from tensortap.profiler.span import Attributes

if TYPE_CHECKING:
    from tensortap._settings import Settings, SignalSettings

_TICK = 0.5  # Each wake-up finds cold caches and takes the GIL from the worker.
_SLICE_TIME = 0.0005
_MIB = 1 << 20
_URGENT = Batching(capacity=8192, size=1024, delay=0)
_TIGHT = Limits(count=128, length=256)  # for a record that would not fit into a batch


class Pipeline:
    """`transports`, by signal, take the place of the network."""

    def __init__(
        self, settings: Settings, resource: Attributes, transports: Mapping[str, Transport]
    ) -> None:
        self._transports = transports
        self._envelope = Envelope(resource)
        self.resource = self._envelope.resource  # as an encoded Resource
        # None only wakes the thread; a lock is released once everything is encoded. Unlike a
        # condition, this queue may be used in a signal handler.
        self._requests: queue.SimpleQueue[threading.Lock | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tensortap", daemon=True)
        self._stopped = False
        self._slice_end = 0.0
        self._reported_losses = 0

        traces, logs = settings.traces, settings.logs
        usual = SpanEncoder(traces.limits, settings.span_event_limits, self._breathe)
        self.heads_key = usual.key
        span_encoders = [usual.encode, SpanEncoder(_TIGHT, _TIGHT, self._breathe).encode]
        log_encoders = [LogEncoder(logs.limits).encode, LogEncoder(_TIGHT).encode]
        self.error_logs = self._lane("error_logs", logs, _URGENT, log_encoders, 4 * _MIB)
        self.failed_spans = self._lane("failed_spans", traces, _URGENT, span_encoders, 4 * _MIB)
        self.logs = self._lane("logs", logs, logs.batching, log_encoders, 4 * _MIB)
        self.spans = self._lane("spans", traces, traces.batching, span_encoders, 16 * _MIB)
        self._lanes: list[Lane[Any]] = [self.error_logs, self.failed_spans, self.logs, self.spans]
        self._senders = [lane.sender for lane in self._lanes if lane.sender]

    @property
    def lost(self) -> int:
        """How many records have been dropped."""
        return sum(lane.lost for lane in self._lanes) + sum(s.lost for s in self._senders)

    @property
    def has_sent(self) -> bool:
        return any(sender.has_sent for sender in self._senders)

    def errors_are_crowded(self) -> bool:
        """Whether errors are piling up, as they do while the receiver is away."""
        senders = (self.error_logs.sender, self.failed_spans.sender)
        return any(sender.is_crowded for sender in senders if sender)

    def start(self, tick: Callable[[], bool]) -> None:
        """`tick` runs every 500 ms for as long as it returns True, and again after a `wake`."""
        self._tick = tick
        # All at once, because Python refuses to start a thread at exit.
        for sender in self._senders:
            sender.start()
        self._thread.start()

    def wake(self) -> None:
        self._requests.put(None)

    def flush(self, deadline: float) -> bool:
        """Return whether all was acknowledged in time, with no loss since the previous flush."""
        reported = self._reported_losses  # Read first, so that overlapping flushes all see a loss.
        encoded = threading.Lock()
        encoded.acquire()
        self._requests.put(encoded)
        if self._stopped or not encoded.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return False
        if self._stopped:  # Released by `stop`, with nothing encoded.
            return False
        marks = [(sender, sender.hurry(deadline)) for sender in self._senders]
        if not all(sender.wait(mark, deadline) for sender, mark in marks):
            return False
        losses = self._reported_losses = self.lost
        return losses == reported

    def pause(self, deadline: float) -> None:
        """Leave no request in flight: gRPC hangs or aborts a child forked in the middle of one."""
        for sender in self._senders:
            sender.pause()
        for sender in self._senders:
            sender.settle(deadline)

    def resume(self) -> None:
        for sender in self._senders:
            sender.resume()

    def stop(self, deadline: float) -> None:
        self._stopped = True
        self.wake()
        for sender in self._senders:
            sender.stop(deadline)
        self._thread.join(max(deadline - time.monotonic(), 0))
        for lane in self._lanes:
            lane.close()

    def _lane(
        self,
        name: str,
        signal: SignalSettings,
        batching: Batching,
        encoders: Sequence[Encode[Record]],
        backlog: int,
    ) -> Lane[Record]:
        sender = None
        if destination := signal.destination:
            transport = self._transports.get(destination.signal)
            sender = Sender(name, destination, capacity=backlog, transport=transport)
        return Lane(name, batching, encoders, self._envelope, sender, self.wake)

    def _run(self) -> None:
        next_tick, next_work = 0.0, math.inf
        requests: list[threading.Lock | None] = []
        while not self._stopped:
            now = time.monotonic()
            if now >= next_tick or (requests and next_tick == math.inf):
                next_tick = now + _TICK if self._tick() else math.inf
            if requests or now >= next_work:
                next_work = self._work(flushing=any(requests))
                _release(requests)
            requests = self._wait(min(next_tick, next_work))
        _release(requests + self._wait(0))

    def _work(self, *, flushing: bool) -> float:
        """Give each lane its turn. Returns the time at which one needs another."""
        self._slice_end = time.monotonic() + _SLICE_TIME
        earliest = math.inf
        for lane in self._lanes:
            with guard:
                earliest = min(earliest, lane.work(self._breathe, flushing=flushing) or math.inf)
        return earliest

    def _wait(self, until: float) -> list[threading.Lock | None]:
        """Sleep until a time or a request, and return the requests."""
        timeout = None if until == math.inf else max(until - time.monotonic(), 0)
        try:
            first = self._requests.get(timeout=timeout)
        except queue.Empty:
            return []
        return [first, *(self._requests.get() for _ in range(self._requests.qsize()))]

    def _breathe(self) -> None:
        """Offer the GIL after each slice of work, which Python would only do after 5 ms."""
        # A busy worker then keeps the GIL for those 5 ms, so a lane that is behind cannot offer.
        if time.monotonic() >= self._slice_end and not any(lane.is_behind for lane in self._lanes):
            time.sleep(0)
            self._slice_end = time.monotonic() + _SLICE_TIME


def _release(requests: list[threading.Lock | None]) -> None:
    for flush in filter(None, requests):
        flush.release()
