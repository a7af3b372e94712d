"""The batches that a receiver has not acknowledged yet: in order, in memory or in the spool."""

import random
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tensortap._base.guard import report_dropped
from tensortap._delivery.destination import Destination
from tensortap._delivery.spool import files
from tensortap._delivery.spool.files import Priority
from tensortap._delivery.spool.journal import Spool, Stored
from tensortap_proto.wire import Batch

_BATCH_OVERHEAD = 200  # bytes, so that tiny batches are bounded too


@dataclass(slots=True, eq=False)
class Entry:
    """One queued batch."""

    records: int
    held: Batch | bytes | Stored  # Bytes are a compressed payload.
    number: int = 0

    @property
    def size(self) -> int:
        held = self.held
        if isinstance(held, Stored):
            return held.size
        return len(held.payload if isinstance(held, Batch) else held) + _BATCH_OVERHEAD

    def read(self) -> Batch | None:
        """Return None if its file is damaged or gone. Raises OSError if that may pass."""
        held = self.held
        if isinstance(held, bytes):
            return Batch(zlib.decompress(held), self.records)
        return held if isinstance(held, Batch) else files.read(held.path)


class SendQueue:
    """A bounded queue of batches for one `Sender`. Any thread may use it.

    Batches stay in memory while the receiver keeps up, and go to the `spool` when it does not. Of
    those that the spool cannot take, it holds `capacity` bytes, mostly compressed, and drops what
    is newer. The first batch, which is on its way, is held besides, and the next may have any size.
    `name` prefixes its counters.
    """

    def __init__(
        self,
        name: str,
        destination: Destination,
        *,
        capacity: int = 0,
        spool: Spool | None = None,
        priority: Priority = Priority.BULK,
    ) -> None:
        self.name, self.destination = name, destination
        self.lost = 0  # records
        self.queued = 0  # batches so far, which is also a mark for `wait`
        self.is_failing = False  # whether the latest attempt has to be repeated
        self._capacity, self._spool, self._priority = capacity, spool, priority
        # Up to here batches stay as they are, so a worker whose receiver keeps up pays nothing.
        self._plain_bytes = 0 if priority == Priority.ERRORS else capacity // 3

        self._changed = threading.Condition()
        self._persisting = threading.Lock()
        self._entries: OrderedDict[int, Entry] = OrderedDict()
        self._in_memory: dict[int, Entry] = {}
        self._memory_bytes = self._disk_bytes = 0
        self._stopped = False
        self._on_idle: Callable[[], None] | None = None
        if spool:
            spool.add_evictor(priority, self._drop_oldest)

    def __contains__(self, entry: Entry) -> bool:
        return entry.number in self._entries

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

    def put(self, batch: Batch) -> None:
        """Queue a batch, or count it as dropped."""
        entry = Entry(batch.records, batch)
        is_behind = not self._fits(entry, self._plain_bytes)
        if is_behind or self.is_failing or self._priority == Priority.ERRORS:
            self.persist()
            if self.store(batch):
                return
        if is_behind:
            entry.held = zlib.compress(batch.payload, 1)
        with self._changed:
            # One batch of long texts may be larger than the capacity, even compressed.
            if not self._piled_bytes() or self._fits(entry, self._capacity):
                self._enqueue(entry)
                return
        self.lose(batch.records, "backlog_full", f"{self.destination.address} is not keeping up")

    def store(self, batch: Batch) -> bool:
        """Queue a batch only if the spool takes it, and return whether it did."""
        if stored := self._write(batch):
            self._enqueue(Entry(batch.records, stored))
        return stored is not None

    def put_file(self, stored: Stored, records: int) -> None:
        """Queue a file of the journal."""
        assert self._spool is not None
        self._spool.admit(stored)
        self._enqueue(Entry(records, stored))

    def persist(self) -> None:
        """Move the batches in memory to the spool, as far as it takes them."""
        if self._spool is None:
            return
        with self._persisting:
            with self._changed:
                entries = list(self._in_memory.values())
            for entry in entries:
                batch = entry.read()
                assert batch is not None
                if not (stored := self._write(batch)):
                    return
                with self._changed:
                    if self._in_memory.pop(entry.number, None):
                        self._memory_bytes -= entry.size
                        entry.held = stored
                        self._disk_bytes += entry.size
                    else:  # It was acknowledged meanwhile.
                        self._spool.discard(stored)

    def first(self) -> Entry | None:
        """Wait for a batch, and return the oldest. Returns None once the queue has stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._entries)
            return None if self._stopped else self._oldest()

    def any_but_first(self) -> Entry | None:
        with self._changed:
            others = list(self._entries.values())[1:]
        return random.SystemRandom().choice(others) if others else None

    def remove(self, entry: Entry) -> None:
        """Forget a batch that was acknowledged or given up, unless it has been dropped."""
        with self._changed:
            if not self._entries.pop(entry.number, None):
                return
            if self._in_memory.pop(entry.number, None):
                self._memory_bytes -= entry.size
            elif self._spool and isinstance(entry.held, Stored):
                self._disk_bytes -= entry.size
                self._spool.discard(entry.held)
            self._changed.notify_all()
            if not self._entries:
                self._call_back()

    def lose(self, records: int, cause: str, why: str) -> None:
        """Count records that will never be delivered."""
        with self._changed:
            self.lost += records
        report_dropped(f"{self.name}.{cause}", records, why)

    def note_failure(self) -> None:
        """An attempt has failed, so batches go to the spool until `is_failing` is cleared."""
        with self._changed:
            was_failing, self.is_failing = self.is_failing, True
            self._changed.notify_all()
        self.persist()
        if not was_failing:
            self._call_back()

    def call_when_idle(self, callback: Callable[[], None]) -> bool:
        """Call back once, when no batch is left or it begins to fail.

        Returns False, and does not, if no batch is left now.
        """
        with self._changed:
            self._on_idle = callback if self._entries else None
            return bool(self._entries)

    def wait(self, mark: int, deadline: float, *, patient: bool = True) -> bool:
        """Wait until the first `mark` batches have been acknowledged or given up.

        Unless `patient`, a failed attempt ends the wait.
        """

        def is_settled() -> bool:
            return next(iter(self._entries), mark + 1) > mark

        with self._changed:
            self._changed.wait_for(
                lambda: is_settled() or self._stopped or (self.is_failing and not patient),
                deadline - time.monotonic(),
            )
            return is_settled()

    def stop(self) -> None:
        """End every wait. Batches can still be added and spooled."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def close(self) -> None:
        """Once nothing more is sent or spooled, count what is only in memory."""
        with self._changed:
            left = sum(entry.records for entry in self._in_memory.values())
        if left:
            why = f"{self.destination.address} had not answered by shutdown"
            self.lose(left, "undelivered", why)

    def _write(self, batch: Batch) -> Stored | None:
        spool = self._spool
        return spool.write(batch, self._priority, self.destination.signal) if spool else None

    def _oldest(self) -> Entry | None:
        return next(iter(self._entries.values()), None)

    def _piled_bytes(self) -> int:
        with self._changed:
            first = self._oldest()
            on_its_way = first.size if first and first.number in self._in_memory else 0
            return self._memory_bytes - on_its_way

    def _fits(self, entry: Entry, limit: int) -> bool:
        return not self._entries or self._piled_bytes() + entry.size <= limit

    def _enqueue(self, entry: Entry) -> None:
        with self._changed:
            entry.number = self.queued = self.queued + 1
            self._entries[entry.number] = entry
            if isinstance(entry.held, Stored):
                self._disk_bytes += entry.size
            else:
                self._in_memory[entry.number] = entry
                self._memory_bytes += entry.size
            self._changed.notify_all()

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
            self.remove(entry)
        why = f"{self.destination.address} has been away for too long"
        report_dropped(f"{self.name}.spool_full", entry.records, why)
        return True
