"""Sends encoded batches in order, from a thread of its own, retrying by the OTLP rules.

It knows only bytes, so it serves whoever has export requests to forward.
"""

import random
import threading
import time

from tensortap._base.guard import count, guard, warn_once
from tensortap._delivery.client import Client, Delivery
from tensortap._delivery.destination import Destination
from tensortap._delivery.queue import Entry, SendQueue
from tensortap._delivery.spool.files import Rank
from tensortap._delivery.spool.journal import Spool
from tensortap._delivery.transport import LONGEST_REQUESTED_DELAY, Transport, TryAgain

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
_HURRIED_BACKOFF = 0.2  # while a flush waits


class Sender(SendQueue):
    """A backlog with a thread that empties it."""

    def __init__(
        self,
        name: str,
        destination: Destination,
        *,
        capacity: int = 0,
        spool: Spool | None = None,
        rank: Rank = Rank.BULK,
        transport: Transport | None = None,
    ) -> None:
        super().__init__(name, destination, capacity, spool, rank)
        self.line = Client(destination, transport)
        self._jitter = random.Random()
        self._thread = threading.Thread(target=self._run, name=f"tensortap-{name}", daemon=True)
        self._hurry_until = 0.0

    def start(self) -> None:
        self._thread.start()

    def hurry(self, deadline: float) -> int:
        """Shorten the backoff until `deadline`. Returns a mark for `wait`."""
        with self._changed:
            self._hurry_until = max(self._hurry_until, deadline)
            self._changed.notify_all()
            return self._queued

    def stop(self, deadline: float) -> None:
        """Send no more. What is spooled stays there."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self.line.attempts.stop(deadline)
        self._thread.join(max(deadline - time.monotonic(), 0))

    def _run(self) -> None:
        while entry := self._next_entry():
            with guard:
                self._deliver(entry)
                continue
            self._lose(entry.records, "refused", "an error in the agent")
            self._dequeue(entry)
        self.line.hang_up()

    def _next_entry(self) -> Entry | None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._entries)
            return None if self._stopped else self._first()

    def _deliver(self, entry: Entry) -> None:
        backoff, delivery = _FIRST_BACKOFF, None
        while True:
            try:
                delivery = delivery or self._load(entry)
            except OSError as error:
                again = TryAgain(f"cannot read the spool: {error}")
            else:
                if (outcome := self.line.deliver(delivery)) is None:
                    break
                again = outcome
            if self._stopped:
                return
            self._back_off(again, backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
        self.is_failing = False
        if delivery.refused:
            why = f"{self._address} answered {delivery.reason!r}"
            self._lose(min(delivery.refused, entry.records), "refused", why)
        self._dequeue(entry)

    def _load(self, entry: Entry) -> Delivery:
        batch = entry.read()
        if (missing := entry.records - (batch.records if batch else 0)) > 0:
            self._lose(missing, "damaged", "their spool file was damaged or removed")
        return Delivery([batch] if batch else [])

    def _back_off(self, outcome: TryAgain, backoff: float) -> None:
        failed = time.monotonic()
        count(f"{self._name}.retries")
        was_failing, self.is_failing = self.is_failing, True
        self.persist()
        if not was_failing:
            self._call_back()
        if backoff > 4 * _FIRST_BACKOFF:  # A stale connection or a brief restart is no news.
            message = f"tensortap cannot reach {self._address} and keeps trying: {outcome.reason}"
            warn_once(("unreachable", self._address), message, forward=False)
        requested = min(outcome.after, LONGEST_REQUESTED_DELAY) * self._jitter.uniform(1, 1.2)
        delay = backoff * self._jitter.uniform(0.5, 1)
        with self._changed:
            while not self._stopped:
                now = time.monotonic()
                own = min(delay, _HURRIED_BACKOFF) if now < self._hurry_until else delay
                remaining = failed + max(own, requested) - now
                if remaining <= 0:
                    return
                self._changed.wait(remaining)
