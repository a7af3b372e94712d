"""Wires four buffers to their queues and senders, and runs the background thread that encodes.

Each buffer has its own sender, so that neither a slow batch of spans nor one signal's dead endpoint
holds up an error. Only senders wait for the network.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensortap._base.guard import guard
from tensortap._base.records import Attributes
from tensortap._delivery.buffer import Batching, Buffer, Encode, ErrorBuffer, Record
from tensortap._delivery.encode import Envelope, Limits, LogEncoder, SpanEncoder
from tensortap._delivery.queue import SendQueue
from tensortap._delivery.sender import Sender
from tensortap._delivery.settings import Settings, SignalSettings
from tensortap._delivery.spool.directory import owner_of, route_of
from tensortap._delivery.spool.files import Priority
from tensortap._delivery.spool.journal import Journal, Spool, warn_unusable
from tensortap._delivery.transport import Transport
from tensortap_proto.attributes import SERVICE_INSTANCE_ID

_TICK = 0.5  # Each wake-up finds cold caches and takes the GIL from the worker.
_SLICE_TIME = 0.0005
_BACKLOG_BYTES = {Priority.BULK: 6 << 20, Priority.LOGS: 3 << 19, Priority.ERRORS: 2 << 20}
# About 2 MB of spans or logs, and more than a worker makes before the encoder gets the GIL.
_UNENCODED = 4096
_LEAST_SPOOLING_TIME = 0.1  # at shutdown, even with no time left
_URGENT = Batching(capacity=8192, size=256, delay=0)
_TIGHT = Limits(count=128, length=256)  # for a record that would not fit into a batch


class Pipeline:
    """Takes spans and log records from any thread, and gets them to their receivers or the spool.

    `transports`, by signal, take the place of the network.
    """

    def __init__(
        self, settings: Settings, resource: Attributes, transports: Mapping[str, Transport]
    ) -> None:
        self._transports = transports
        self.instance_id = str(resource.get(SERVICE_INSTANCE_ID))
        self._envelope = Envelope(resource)
        self._resource = resource
        # None only wakes the thread; a lock is released once everything is encoded. Unlike a
        # condition, this queue may be used in a signal handler.
        self._requests: queue.SimpleQueue[threading.Lock | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tensortap", daemon=True)
        self._stopped = self._abandoned = False
        self._slice_end = 0.0
        self._persisting = False
        self.spool = _open_spool(settings)

        traces, logs = settings.traces, settings.logs
        usual = SpanEncoder(traces.limits, settings.span_event_limits, self._yield_gil)
        self.heads_key = usual.key
        span_encoders = [usual.encode, SpanEncoder(_TIGHT, _TIGHT, self._yield_gil).encode]
        log_encoders = [LogEncoder(logs.limits).encode, LogEncoder(_TIGHT).encode]
        self._buffers: list[Buffer[Any]] = []
        self._senders: list[Sender] = []
        # Errors are encoded on the worker's threads, which have no need to yield the GIL.
        at_once = [
            SpanEncoder(traces.limits, settings.span_event_limits, lambda: None).encode,
            SpanEncoder(_TIGHT, _TIGHT, lambda: None).encode,
        ]
        error_encoders = [LogEncoder(logs.limits).encode, LogEncoder(_TIGHT).encode]
        self.error_logs = self._error_buffer("error_logs", logs, error_encoders)
        self.failed_spans = self._error_buffer("failed_spans", traces, at_once)
        self.logs = self._buffer("logs", logs, logs.batching, log_encoders, Priority.LOGS)
        self.spans = self._buffer("spans", traces, traces.batching, span_encoders, Priority.BULK)
        self._error_buffers: list[ErrorBuffer[Any]] = [self.error_logs, self.failed_spans]
        self._journals = [buffer.journal for buffer in self._error_buffers if buffer.journal]
        self._queues = [sender.queue for sender in self._senders]

    @property
    def resource(self) -> bytes:
        """An encoded Resource."""
        return self._envelope.resource

    def update_resource(self, changes: Mapping[str, str | None]) -> None:
        """For the batches that are made from now on. None removes an attribute."""
        changed = {**self._resource, **changes}
        self._resource = {key: value for key, value in changed.items() if value is not None}
        self._envelope.set_resource(self._resource)
        for journal in self._journals:
            journal.set_request(self._envelope.wrap([], 0))

    @property
    def lost(self) -> int:
        """How many records have been dropped."""
        return sum(each.lost for each in self._buffers) + sum(each.lost for each in self._queues)

    @property
    def has_sent(self) -> bool:
        """Whether any batch has been made."""
        return any(each.queued for each in self._queues)

    @property
    def is_reachable(self) -> bool:
        """False while the latest attempt of any sender has failed."""
        return not any(each.is_failing for each in self._queues)

    @property
    def can_spool(self) -> bool:
        return self.spool is not None and not self.spool.is_broken

    def errors_are_crowded(self) -> bool:
        """Whether errors are piling up, as they do while the receiver is away."""
        queues = (self.error_logs.memory.queue, self.failed_spans.memory.queue)
        return any(each.is_crowded for each in queues if each)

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
        """Return whether everything so far was acknowledged in time. A dropped record never is."""
        return self.send_all(deadline) and not self.lost

    def send_all(self, deadline: float, *, patient: bool = True) -> bool:
        """Return whether nothing recorded so far still waits. What does goes to the spool.

        Unless `patient`, it gives up as soon as an attempt fails.
        """
        if self._encode_all(deadline):
            marks = [(sender, sender.hurry(deadline)) for sender in self._senders]
            if all(sender.queue.wait(mark, deadline, patient=patient) for sender, mark in marks):
                return True
        self._persisting = True
        self.wake()
        return False

    def persist(self, deadline: float) -> bool:
        """Put all that waits into the spool, as far as it takes it. Returns False if too late."""
        if not self._encode_all(deadline):
            return False
        self._persisting = True
        return self._take_turn(deadline)

    def stop(self, deadline: float, *, spool_only: bool = False) -> None:
        """Spool what is left. The background thread does that, since a disk may hang.

        With `spool_only`, this does not even wait for the senders' threads to end.
        """
        spooled_by = max(deadline, time.monotonic() + _LEAST_SPOOLING_TIME)
        for sender in self._senders:
            sender.stop(0)
        self._stopped = True
        self._close_journals()
        self.wake()
        self._thread.join(max(spooled_by - time.monotonic(), 0))
        for sender in () if spool_only else self._senders:
            sender.stop(deadline)
        for buffer in self._buffers:
            buffer.close()
        for each in self._queues:
            each.close()

    def abandon(self) -> None:
        """In a forked child, leave everything to the parent. Under gevent its threads live on."""
        self._stopped = self._abandoned = True
        self._close_journals()
        for sender in self._senders:
            sender.abandon()

    def _close_journals(self) -> None:
        for journal in self._journals:
            journal.close()

    def _encode_all(self, deadline: float) -> bool:
        marks = [(journal, journal.cut()) for journal in self._journals]
        while self._take_turn(deadline):
            if all(journal.is_taken(mark) for journal, mark in marks):
                return True
            if time.monotonic() >= deadline:
                break
            time.sleep(0.001)  # Another thread is adding to a file that holds an earlier error.
        return False

    def _take_turn(self, deadline: float) -> bool:
        """Have the background thread encode everything, and return whether it did in time."""
        encoded = threading.Lock()
        encoded.acquire()
        self._requests.put(encoded)
        if self._stopped or not encoded.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return False
        return not self._stopped

    def _buffer(
        self,
        name: str,
        signal: SignalSettings,
        batching: Batching,
        encoders: Sequence[Encode[Record]],
        priority: Priority,
    ) -> Buffer[Record]:
        waiting = None
        if to := signal.destination:
            capacity = _BACKLOG_BYTES[priority]
            waiting = SendQueue(name, to, capacity=capacity, spool=self.spool, priority=priority)
            self._senders.append(Sender(waiting, self._transports.get(to.signal)))
        buffer: Buffer[Record] = Buffer(
            name, batching, encoders, self._envelope, waiting, self.wake, unencoded=_UNENCODED
        )
        self._buffers.append(buffer)
        return buffer

    def _error_buffer(
        self, name: str, signal: SignalSettings, encoders: Sequence[Encode[Record]]
    ) -> ErrorBuffer[Record]:
        journal = None
        if self.spool and (to := signal.destination):
            journal = Journal(self.spool, to.signal, self._envelope.wrap([], 0), self.wake)
        buffer: Buffer[Record] = self._buffer(name, signal, _URGENT, encoders, Priority.ERRORS)
        return ErrorBuffer(buffer, journal, encoders, self.wake)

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
        if self.spool and not self._abandoned:
            self._persisting = True
            self._work(flushing=True)
        _release(requests + self._wait(0))

    def _work(self, *, flushing: bool) -> float:
        """Give each buffer its turn. Returns the time at which one needs another."""
        self._slice_end = time.monotonic() + _SLICE_TIME
        earliest = math.inf
        if persisting := self._persisting:
            self._persisting = False
        for errors in self._error_buffers:
            with guard:
                errors.work(flushing=flushing)
        for buffer in self._buffers:
            with guard:
                earliest = min(
                    earliest, buffer.work(self._yield_gil, flushing=flushing) or math.inf
                )
        for each in self._queues if persisting else ():
            with guard:
                each.persist()
        return earliest

    def _wait(self, until: float) -> list[threading.Lock | None]:
        """Sleep until a time or a request, and return the requests."""
        timeout = None if until == math.inf else max(until - time.monotonic(), 0)
        try:
            first = self._requests.get(timeout=timeout)
        except queue.Empty:
            return []
        return [first, *(self._requests.get() for _ in range(self._requests.qsize()))]

    def _yield_gil(self) -> None:
        """Offer the GIL after each slice of work, which Python would only do after 5 ms."""
        # A busy worker then keeps the GIL for those 5 ms, so a buffer that is behind cannot offer.
        if time.monotonic() < self._slice_end or self._stopped:
            return
        if threading.get_ident() != self._thread.ident:  # A worker encodes in a burst.
            return
        if not any(buffer.is_behind for buffer in self._buffers):
            time.sleep(0)
            self._slice_end = time.monotonic() + _SLICE_TIME


def _open_spool(settings: Settings) -> Spool | None:
    """Return None if there is to be none, or the disk allows none."""
    root, to = settings.spool_root, settings.destinations
    if root is None or not to:
        return None
    try:
        return Spool(root, route_of(to), owner=owner_of(to), limit=settings.spool_bytes)
    except OSError as error:
        warn_unusable(root, error)
        return None


def _release(requests: list[threading.Lock | None]) -> None:
    for flush in filter(None, requests):
        flush.release()
