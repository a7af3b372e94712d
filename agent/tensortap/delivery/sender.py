"""Sends encoded batches in order, from a thread of its own, retrying by the OTLP rules.

It knows only bytes, so it serves whoever has export requests to forward.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tensortap._guard import count, guard, warn_once
from tensortap.delivery.destination import Destination
from tensortap.delivery.transport import (
    Accepted,
    Outcome,
    Refused,
    Transport,
    TryAgain,
    transport_to,
)

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
_LONGEST_REQUESTED_DELAY = 60.0
_HURRIED_BACKOFF = 0.2  # while a flush waits
_BATCH_OVERHEAD = 200  # bytes, so that tiny batches are bounded too


@dataclass(frozen=True, slots=True)
class Batch:
    """An export request. Each attempt sends the same bytes, so the collector can drop repeats."""

    payload: bytes
    records: int


class Sender:
    """`name` prefixes its counters. It holds at most `capacity` bytes, and drops what is newer."""

    def __init__(
        self,
        name: str,
        destination: Destination,
        *,
        capacity: int,
        transport: Transport | None = None,
    ) -> None:
        self.lost = 0  # records
        self._name = name
        self._address = destination.address
        self._transport = transport or transport_to(destination)
        self._capacity = capacity
        self._jitter = random.Random()
        self._thread = threading.Thread(target=self._run, name=f"tensortap-{name}", daemon=True)

        self._changed = threading.Condition()
        self._batches: deque[Batch] = deque()
        self._bytes = 0
        self._queued = self._settled = 0  # batches so far
        self._hurry_until = 0.0
        self._pauses = 0
        self._sending = self._stopped = False
        self._on_idle: Callable[[], None] | None = None

    @property
    def has_sent(self) -> bool:
        """Whether it has ever been given a batch."""
        return self._queued > 0

    @property
    def is_crowded(self) -> bool:
        return self._bytes > self._capacity // 4

    def call_when_idle(self, callback: Callable[[], None]) -> bool:
        """Call back once, when no batch is left. Returns False, and does not, if none is now."""
        with self._changed:
            self._on_idle = callback if self._batches else None
            return bool(self._batches)

    def start(self) -> None:
        self._thread.start()

    def put(self, batch: Batch) -> None:
        size = len(batch.payload) + _BATCH_OVERHEAD
        with self._changed:
            if not self._stopped and self._bytes + size <= self._capacity:
                self._batches.append(batch)
                self._bytes += size
                self._queued += 1
                self._changed.notify_all()
                return
        self._lose(batch.records, "backlog_full", f"{self._address} is not keeping up")

    def hurry(self, deadline: float) -> int:
        """Shorten the backoff until `deadline`. Returns a mark for `wait`."""
        with self._changed:
            self._hurry_until = max(self._hurry_until, deadline)
            self._changed.notify_all()
            return self._queued

    def wait(self, mark: int, deadline: float) -> bool:
        """Wait until every batch before `mark` has been acknowledged or given up."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._settled >= mark or self._stopped, deadline - time.monotonic()
            )
            return self._settled >= mark

    def pause(self) -> None:
        """Start no further attempt until `resume`."""
        with self._changed:
            self._pauses += 1

    def settle(self, deadline: float) -> None:
        """While paused, let the attempt in progress finish by `deadline`, or else end it."""
        if not self._wait_for_attempt(deadline - time.monotonic()):
            self._end_attempt(deadline + 1)

    def resume(self) -> None:
        with self._changed:
            self._pauses = max(self._pauses - 1, 0)
            self._changed.notify_all()

    def stop(self, deadline: float) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self._end_attempt(deadline)
        self._thread.join(max(deadline - time.monotonic(), 0))
        with self._changed:
            left = sum(batch.records for batch in self._batches)
        if left:
            self._lose(left, "undelivered", f"{self._address} had not answered by shutdown")

    def _wait_for_attempt(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._sending, timeout)

    def _end_attempt(self, deadline: float) -> None:
        # Repeated, because an attempt that was just starting connects again.
        self._transport.disconnect()
        while not self._wait_for_attempt(0.01) and time.monotonic() < deadline:
            self._transport.disconnect()

    def _run(self) -> None:
        backoff = _FIRST_BACKOFF
        while batch := self._next_batch():
            outcome: Outcome = Refused("an error in the agent")
            with guard:
                outcome = self._transport.send(batch.payload)
            with self._changed:
                self._sending = False
                self._changed.notify_all()
            if isinstance(outcome, TryAgain):
                self._back_off(outcome, backoff)
                backoff = min(2 * backoff, _LONGEST_BACKOFF)
            else:
                self._finish(batch, outcome)
                backoff = _FIRST_BACKOFF
        self._transport.disconnect()

    def _next_batch(self) -> Batch | None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or (self._batches and not self._pauses))
            if self._stopped:
                return None
            self._sending = True
            return self._batches[0]

    def _back_off(self, outcome: TryAgain, backoff: float) -> None:
        if self._stopped:
            return
        count(f"{self._name}.retries")
        if backoff > 4 * _FIRST_BACKOFF:  # A stale connection or a brief restart is no news.
            message = f"tensortap cannot reach {self._address} and keeps trying: {outcome.reason}"
            warn_once(("unreachable", self._address), message, forward=False)
        failed = time.monotonic()
        requested = min(outcome.after, _LONGEST_REQUESTED_DELAY) * self._jitter.uniform(1, 1.2)
        delay = backoff * self._jitter.uniform(0.5, 1)
        with self._changed:
            while not self._stopped:
                now = time.monotonic()
                own = min(delay, _HURRIED_BACKOFF) if now < self._hurry_until else delay
                remaining = failed + max(own, requested) - now
                if remaining <= 0:
                    return
                self._changed.wait(remaining)

    def _finish(self, batch: Batch, outcome: Accepted | Refused) -> None:
        refused = batch.records if isinstance(outcome, Refused) else outcome.rejected
        if refused:
            why = f"{self._address} answered {outcome.reason!r}"
            self._lose(min(refused, batch.records), "refused", why)
        with self._changed:
            self._batches.popleft()
            self._bytes -= len(batch.payload) + _BATCH_OVERHEAD
            self._settled += 1
            self._changed.notify_all()
            if self._on_idle and not self._batches:
                self._on_idle()
                self._on_idle = None

    def _lose(self, records: int, cause: str, why: str) -> None:
        with self._changed:
            self.lost += records
        counter = f"{self._name}.{cause}"
        count(counter, records)
        message = f"tensortap dropped {records} records ({counter}): {why}"
        warn_once(counter, message, forward=False)
