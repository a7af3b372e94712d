"""Sends encoded batches in order, from a thread of its own, retrying by the OTLP rules.

It knows only bytes, so it serves whoever has export requests to forward.
"""

import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tensortap._guard import count, guard, warn_once
from tensortap.delivery.batch import Batch
from tensortap.delivery.destination import Destination
from tensortap.delivery.line import Delivery, Line
from tensortap.delivery.spool import files
from tensortap.delivery.spool.files import Rank
from tensortap.delivery.spool.space import Spool, Stored
from tensortap.delivery.transport import Transport, TryAgain

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5.0
_LONGEST_REQUESTED_DELAY = 60.0
_HURRIED_BACKOFF = 0.2  # while a flush waits
_BATCH_OVERHEAD = 200  # bytes, so that tiny batches are bounded too


@dataclass(slots=True, eq=False)
class _Entry:
    records: int
    held: Batch | Stored
    number: int = 0

    @property
    def size(self) -> int:
        held = self.held
        return held.size if isinstance(held, Stored) else len(held.payload) + _BATCH_OVERHEAD


class Sender:
    """`name` prefixes its counters.

    Batches stay in memory while the receiver keeps up, and go to the `spool` when it does not. Of
    those that the spool cannot take, it holds `capacity` bytes and drops what is newer.
    """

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
        self.lost = 0  # records
        self.is_failing = False  # whether the latest attempt has to be repeated
        self.line = Line(destination, transport)
        self._name, self._address, self._signal = name, destination.address, destination.signal
        self._capacity, self._spool, self._rank = capacity, spool, rank
        self._jitter = random.Random()
        self._thread = threading.Thread(target=self._run, name=f"tensortap-{name}", daemon=True)

        self._changed = threading.Condition()
        self._persisting = threading.Lock()
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._in_memory: dict[int, _Entry] = {}
        self._memory_bytes = self._disk_bytes = 0
        self._queued = 0  # batches so far
        self._hurry_until = 0.0
        self._stopped = False
        self._on_idle: Callable[[], None] | None = None
        if spool:
            spool.add_yielder(rank, self._drop_oldest)

    @property
    def has_sent(self) -> bool:
        """Whether it has ever been given a batch."""
        return self._queued > 0

    @property
    def waiting(self) -> int:
        """How many batches are not yet acknowledged."""
        return len(self._entries)

    @property
    def is_crowded(self) -> bool:
        is_spooling_much = self._spool is not None and self._disk_bytes > self._spool.limit // 8
        return is_spooling_much or self._memory_bytes > self._capacity // 4

    @property
    def is_spooling(self) -> bool:
        return self.is_failing and self._spool is not None and not self._spool.is_broken

    def call_when_idle(self, callback: Callable[[], None]) -> bool:
        """Call back once, when no batch is left or it begins to fail.

        Returns False, and does not, if no batch is left now.
        """
        with self._changed:
            self._on_idle = callback if self._entries else None
            return bool(self._entries)

    def start(self) -> None:
        self._thread.start()

    def put(self, batch: Batch) -> None:
        """Queue a batch, or count it as dropped."""
        entry = _Entry(batch.records, batch)
        is_behind = self._memory_bytes + entry.size > self._capacity // 2
        if is_behind or self.is_failing or self._rank == Rank.ERRORS:
            self.persist()
            if self.store(batch):
                return
        with self._changed:
            if self._memory_bytes + entry.size <= self._capacity:
                self._enqueue(entry)
                return
        self._lose(batch.records, "backlog_full", f"{self._address} is not keeping up")

    def store(self, batch: Batch) -> bool:
        """Queue a batch only if the spool takes it, and return whether it did. For any thread."""
        stored = self._spool.write(batch, self._rank, self._signal) if self._spool else None
        if stored:
            self._enqueue(_Entry(batch.records, stored))
        return stored is not None

    def put_file(self, stored: Stored, records: int) -> None:
        """Queue a file of the journal."""
        assert self._spool is not None
        self._spool.admit(stored)
        self._enqueue(_Entry(records, stored))

    def persist(self) -> None:
        """Move the batches in memory to the spool, as far as it takes them."""
        if self._spool is None:
            return
        with self._persisting:
            with self._changed:
                entries = list(self._in_memory.values())
            for entry in entries:
                assert isinstance(entry.held, Batch)
                if not (stored := self._spool.write(entry.held, self._rank, self._signal)):
                    return
                with self._changed:
                    if self._in_memory.pop(entry.number, None):
                        self._memory_bytes -= entry.size
                        self._disk_bytes += stored.size
                        entry.held = stored
                        continue
                self._spool.discard(stored)  # It was acknowledged meanwhile.

    def hurry(self, deadline: float) -> int:
        """Shorten the backoff until `deadline`. Returns a mark for `wait`."""
        with self._changed:
            self._hurry_until = max(self._hurry_until, deadline)
            self._changed.notify_all()
            return self._queued

    def wait(self, mark: int, deadline: float) -> bool:
        """Wait until every batch before `mark` has been acknowledged or given up."""

        def is_settled() -> bool:
            return next(iter(self._entries), mark + 1) > mark

        with self._changed:
            self._changed.wait_for(
                lambda: is_settled() or self._stopped, deadline - time.monotonic()
            )
            return is_settled()

    def stop(self, deadline: float) -> None:
        """Send no more. What is spooled stays there."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self.line.attempts.stop(deadline)
        self._thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        """After `stop`, count what is only in memory."""
        with self._changed:
            left = sum(entry.records for entry in self._in_memory.values())
        if left:
            self._lose(left, "undelivered", f"{self._address} had not answered by shutdown")

    def _enqueue(self, entry: _Entry) -> None:
        with self._changed:
            entry.number = self._queued = self._queued + 1
            self._entries[entry.number] = entry
            if isinstance(entry.held, Batch):
                self._in_memory[entry.number] = entry
                self._memory_bytes += entry.size
            else:
                self._disk_bytes += entry.size
            self._changed.notify_all()

    def _dequeue(self, entry: _Entry) -> None:
        with self._changed:
            if self._in_memory.pop(entry.number, None):
                self._memory_bytes -= entry.size
            elif self._spool and isinstance(entry.held, Stored):
                self._disk_bytes -= entry.size
                self._spool.discard(entry.held)
            del self._entries[entry.number]
            self._changed.notify_all()
            if not self._entries:
                self._call_back()

    def _call_back(self) -> None:
        with self._changed:
            callback, self._on_idle = self._on_idle, None
        if callback:
            callback()

    def _drop_oldest(self) -> bool:
        with self._changed:
            entries = iter(self._entries.values())
            next(entries, None)  # The first may be on its way.
            entry = next((each for each in entries if isinstance(each.held, Stored)), None)
            if entry is None:
                return False
            self.lost += entry.records  # Before a flush sees it settled.
            self._dequeue(entry)
        self._report(entry.records, "spool_full", f"{self._address} has been away for too long")
        return True

    def _run(self) -> None:
        while entry := self._next_entry():
            with guard:
                self._deliver(entry)
                continue
            self._lose(entry.records, "refused", "an error in the agent")
            self._dequeue(entry)
        self.line.hang_up()

    def _next_entry(self) -> _Entry | None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._entries)
            return None if self._stopped else next(iter(self._entries.values()))

    def _deliver(self, entry: _Entry) -> None:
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

    def _load(self, entry: _Entry) -> Delivery:
        held = entry.held
        batch = held if isinstance(held, Batch) else files.read(held.path)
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

    def _lose(self, records: int, cause: str, why: str) -> None:
        with self._changed:
            self.lost += records
        self._report(records, cause, why)

    def _report(self, records: int, cause: str, why: str) -> None:
        counter = f"{self._name}.{cause}"
        count(counter, records)
        message = f"tensortap dropped {records} records ({counter}): {why}"
        warn_once(counter, message, forward=False)
