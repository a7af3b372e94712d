"""The thread that empties a queue of batches towards one receiver."""

import threading
import time

from tensortap._base.guard import count, guard, warn_once
from tensortap._delivery.queue import Entry, SendQueue
from tensortap._delivery.transport import Client, Transport
from tensortap_proto.otlp import Backoff, Cause, Delivery, TryAgain
from tensortap_proto.wire import Batch

_HURRIED_BACKOFF = 0.2  # while a flush waits
_SILENT_FAILURES = 3  # A brief restart is no news.


class Sender:
    """Sends a queue's batches in order, and retries each by OTLP's rules.

    When the first keeps failing, others are tried too, so that one batch cannot block the rest.
    It knows only bytes, so it serves whoever has export requests to forward.
    """

    def __init__(self, queue: SendQueue, transport: Transport | None = None) -> None:
        self.queue = queue
        self._client = Client(queue.destination, transport)
        self._address = queue.destination.address
        self._backoff = Backoff()
        self._deliveries: dict[Entry, Delivery] = {}  # of the batches that were begun
        self._accepted = 0  # records
        name = f"tensortap-{queue.name}"
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._nudged = threading.Event()
        self._hurry_until = 0.0
        self._stopped = False

    def start(self) -> None:
        self._thread.start()

    def hurry(self, deadline: float) -> int:
        """Shorten the backoff until `deadline`. Returns a mark for the queue's `wait`."""
        self._hurry_until = max(self._hurry_until, deadline)
        self._nudged.set()
        return self.queue.queued

    def stop(self, deadline: float) -> None:
        """Send no more, and wait until `deadline` for the thread. What is spooled stays there."""
        self._stopped = True
        self._nudged.set()
        self.queue.stop()
        self._client.close()
        self._thread.join(max(deadline - time.monotonic(), 0))

    def abandon(self) -> None:
        """In a forked child, where any lock may be held for ever."""
        self._stopped = True

    def _run(self) -> None:
        while (entry := self.queue.first()) and not self._stopped:
            with guard:
                self._take_turn(entry)
                continue
            self.queue.lose(entry.records, "refused", "an error in the agent")
            self._forget(entry)
        self._client.disconnect()

    def _take_turn(self, first: Entry) -> None:
        again = self._attempt(first)
        if again is None or self._stopped:
            return
        count(f"{self.queue.name}.retries")
        self.queue.note_failure()
        if again.may_be_the_payload and (stuck := self._deliveries[first]).is_stuck:
            accepted = self._accepted
            self._attempt_another()
            if self._accepted > accepted:
                stuck.note_overtaken()
        self._pause(again)

    def _attempt_another(self) -> None:
        for dropped in [entry for entry in self._deliveries if entry not in self.queue]:
            del self._deliveries[dropped]
        other = self.queue.any_but_first()
        if other and self._attempt(other):
            delivery = self._deliveries.get(other)
            # Unless parts of it would then be sent twice, the next turn picks another.
            if delivery and not (delivery.accepted or delivery.lost):
                del self._deliveries[other]

    def _attempt(self, entry: Entry) -> TryAgain | None:
        """Send what is left of a batch. None means that it has left the queue."""
        if (delivery := self._deliveries.get(entry)) is None:
            try:
                batch = self._load(entry)
            except OSError as error:
                return TryAgain(f"cannot read the spool: {error}")
            if batch is None:
                self._forget(entry)
                return None
            delivery = self._deliveries[entry] = Delivery(batch)
        before = delivery.accepted
        again = self._client.deliver(delivery)
        self._accepted += delivery.accepted - before
        if again is None or delivery.accepted > before:
            if self._backoff.failures > _SILENT_FAILURES:  # Or else the warning is the last word.
                message = f"tensortap now reaches {self._address}"
                warn_once(("reached", self._address), message, forward=False)
            self._backoff.reset()
        if again is None:
            self.queue.is_failing = False
            if delivery.lost:
                why = f"{self._address} answered {delivery.reason[:300]!r}"
                self.queue.lose(min(delivery.lost, entry.records), "refused", why)
            self._forget(entry)
        return again

    def _load(self, entry: Entry) -> Batch | None:
        batch = entry.read()
        if (missing := entry.records - (batch.records if batch else 0)) > 0:
            self.queue.lose(missing, "damaged", "their spool file was damaged or removed")
        return batch

    def _forget(self, entry: Entry) -> None:
        self._deliveries.pop(entry, None)
        self.queue.remove(entry)

    def _pause(self, again: TryAgain) -> None:
        failed, delay = time.monotonic(), self._backoff.next_delay(again)
        if self._backoff.failures > _SILENT_FAILURES:
            why = again.reason[:300]
            message = f"tensortap cannot reach {self._address} and keeps trying: {why}"
            warn_once(("unreachable", self._address), message, forward=False)
        hurried = delay if again.cause is Cause.THROTTLED else min(delay, _HURRIED_BACKOFF)
        while True:
            self._nudged.clear()
            now = time.monotonic()
            left = failed + (hurried if now < self._hurry_until else delay) - now
            if left <= 0 or self._stopped:
                return
            self._nudged.wait(left)
