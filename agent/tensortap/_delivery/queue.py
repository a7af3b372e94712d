"""The batches that a receiver has not acknowledged yet: in order, in memory or in the spool."""

import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tensortap._base.guard import report_dropped
from tensortap._delivery.batch import Batch
from tensortap._delivery.destination import Destination
from tensortap._delivery.spool import files
from tensortap._delivery.spool.files import Rank
from tensortap._delivery.spool.journal import Spool, Stored

_BATCH_OVERHEAD = 200  # bytes, so that tiny batches are bounded too


@dataclass(slots=True, eq=False)
class Entry:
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
    """`name` prefixes its counters.

    Batches stay in memory while the receiver keeps up, and go to the `spool` when it does not. Of
    those that the spool cannot take, it holds `capacity` bytes, compressed, and drops what is
    newer. The first batch, which is on its way, is held besides, and the next may have any size.
    """

    def __init__(
        self, name: str, destination: Destination, capacity: int, spool: Spool | None, rank: Rank
    ) -> None:
        self.lost = 0  # records
        self.is_failing = False  # whether the latest attempt has to be repeated
        self._name, self._address, self._signal = name, destination.address, destination.signal
        self._capacity, self._spool, self._rank = capacity, spool, rank
        # Up to here batches stay as they are, so a worker whose receiver keeps up pays nothing.
        self._plain_bytes = 0 if rank == Rank.ERRORS else capacity // (2 if spool else 4)

        self._changed = threading.Condition()
        self._moving = threading.Lock()  # held to change where or how an entry is kept
        self._entries: OrderedDict[int, Entry] = OrderedDict()
        self._in_memory: dict[int, Entry] = {}
        self._plain: dict[int, Entry] = {}  # those in memory that are not compressed
        self._memory_bytes = self._disk_bytes = 0
        self._queued = 0  # batches so far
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

    @property
    def room(self) -> float:
        """1 while at most half of its memory is in use, and from there down to 0."""
        return min(max(2 - 2 * self._piled_bytes() / self._capacity, 0), 1)

    def call_when_idle(self, callback: Callable[[], None]) -> bool:
        """Call back once, when no batch is left or it begins to fail.

        Returns False, and does not, if no batch is left now.
        """
        with self._changed:
            self._on_idle = callback if self._entries else None
            return bool(self._entries)

    def put(self, batch: Batch) -> None:
        """Queue a batch, or count it as dropped."""
        entry = Entry(batch.records, batch)
        is_behind = not self._fits(entry, self._plain_bytes)
        if is_behind or self.is_failing or self._rank == Rank.ERRORS:
            self.persist()
            if self.store(batch):
                return
        if is_behind:
            self._compress()
            entry.held = _compressed(batch)
        with self._changed:
            # One batch of long texts may be larger than the capacity, even compressed.
            if not self._piled_bytes() or self._fits(entry, self._capacity):
                self._enqueue(entry)
                return
        self._lose(batch.records, "backlog_full", f"{self._address} is not keeping up")

    def store(self, batch: Batch) -> bool:
        """Queue a batch only if the spool takes it, and return whether it did. For any thread."""
        stored = self._spool.write(batch, self._rank, self._signal) if self._spool else None
        if stored:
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
        with self._moving:
            with self._changed:
                entries = list(self._in_memory.values())
            for entry in entries:
                batch = entry.read()
                assert batch is not None
                if not (stored := self._spool.write(batch, self._rank, self._signal)):
                    return
                if not self._move(entry, stored):
                    self._spool.discard(stored)

    def wait(self, mark: int, deadline: float) -> bool:
        """Wait until every batch before `mark` has been acknowledged or given up."""

        def is_settled() -> bool:
            return next(iter(self._entries), mark + 1) > mark

        with self._changed:
            self._changed.wait_for(
                lambda: is_settled() or self._stopped, deadline - time.monotonic()
            )
            return is_settled()

    def close(self) -> None:
        """Once nothing more is sent, count what is only in memory."""
        with self._changed:
            left = sum(entry.records for entry in self._in_memory.values())
        if left:
            self._lose(left, "undelivered", f"{self._address} had not answered by shutdown")

    def _first(self) -> Entry | None:
        return next(iter(self._entries.values()), None)

    def _piled_bytes(self) -> int:
        with self._changed:
            first = self._first()
            on_its_way = first.size if first and first.number in self._in_memory else 0
            return self._memory_bytes - on_its_way

    def _fits(self, entry: Entry, limit: int) -> bool:
        return not self._entries or self._piled_bytes() + entry.size <= limit

    def _compress(self) -> None:
        with self._moving:
            with self._changed:
                # The sender has the first in hand, so a compressed copy would only add to it.
                first = self._first()
                entries = [entry for entry in self._plain.values() if entry is not first]
            for entry in entries:
                assert isinstance(entry.held, Batch)
                self._move(entry, _compressed(entry.held))

    def _move(self, entry: Entry, held: bytes | Stored) -> bool:
        """Return False if the batch was acknowledged meanwhile."""
        with self._changed:
            if entry.number not in self._entries:
                return False
            self._memory_bytes -= entry.size
            self._plain.pop(entry.number, None)
            entry.held = held
            if isinstance(held, Stored):
                del self._in_memory[entry.number]
                self._disk_bytes += entry.size
            else:
                self._memory_bytes += entry.size
            return True

    def _enqueue(self, entry: Entry) -> None:
        with self._changed:
            entry.number = self._queued = self._queued + 1
            self._entries[entry.number] = entry
            if isinstance(entry.held, Stored):
                self._disk_bytes += entry.size
            else:
                self._in_memory[entry.number] = entry
                self._memory_bytes += entry.size
            if isinstance(entry.held, Batch):
                self._plain[entry.number] = entry
            self._changed.notify_all()

    def _dequeue(self, entry: Entry) -> None:
        with self._changed:
            self._plain.pop(entry.number, None)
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
        why = f"{self._address} has been away for too long"
        report_dropped(f"{self._name}.spool_full", entry.records, why)
        return True

    def _lose(self, records: int, cause: str, why: str) -> None:
        with self._changed:
            self.lost += records
        report_dropped(f"{self._name}.{cause}", records, why)


def _compressed(batch: Batch) -> bytes:
    return zlib.compress(batch.payload, 1)
