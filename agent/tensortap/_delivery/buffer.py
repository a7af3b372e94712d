"""Bounded buffers of records, which the background thread turns into batches."""

from __future__ import annotations

import itertools
import marshal
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat, starmap
from typing import Generic, TypeAlias, TypeVar, cast

from tensortap._base.guard import count, guard, warn_once
from tensortap._delivery.batch import Batch
from tensortap._delivery.encode import Envelope
from tensortap._delivery.sender import Sender
from tensortap._delivery.spool.journal import Journal

_SIZE = 512  # records


class Pack:
    """One thread's consecutive records. A queue holds the pack once for each of them.

    That thread and its signal handlers `add` while the encoder may `take`, and neither waits for
    the other: each record is always in `_records`, or in `_compressed` if that says None.
    """

    __slots__ = ("_added", "_compressed", "_plain_size", "_records", "_taken", "is_full")

    def __init__(self) -> None:
        self.is_full = False
        self._records: list[bytes | None] = []
        self._compressed = b""
        self._added = itertools.count(1)
        self._plain_size = self._taken = 0

    def add(self, record: bytes) -> None:
        self._records.append(record)
        if next(self._added) == _SIZE:
            self.is_full = True
            plain = marshal.dumps(self._records[:_SIZE])
            self._compressed, self._plain_size = zlib.compress(plain, 1), len(plain)
            self._records[:_SIZE] = [None] * _SIZE

    def take(self) -> bytes:
        """Return the oldest record that has not been taken."""
        while (record := self._records[self._taken]) is None:
            # Each time that its buffer has to grow, zlib would lose the GIL to a busy worker.
            plain = zlib.decompress(self._compressed, bufsize=self._plain_size + 1)
            self._records[:_SIZE] = marshal.loads(plain)
        self._records[self._taken] = b""
        self._taken += 1
        return record


class Packer(threading.local):
    def __init__(self) -> None:
        self._pack = Pack()

    def add(self, record: bytes) -> Pack:
        """Return what stands for `record` in the queue."""
        if (pack := self._pack).is_full:
            pack = self._pack = Pack()
        pack.add(record)
        return pack


Record = TypeVar("Record")
# Returns pieces of whole records. Those that are bytes are encoded already.
Encode: TypeAlias = Callable[[Sequence[Record | bytes]], list[bytes]]

# With the resource, a batch stays under gRPC's usual limit of 4 MiB.
MAX_BATCH_BYTES = 3 << 20
_SLICE = 256  # records encoded between two offers to give up the GIL
_WAKE_AT = 2048
# For records that come encoded. A loop of empty events makes fewer before the encoder gets the GIL.
_PACK_AT = 8192
_EARLY_BYTES = 8 << 20  # Encoding copies the long values that records share.


@dataclass(frozen=True, slots=True)
class Batching:
    capacity: int  # records waiting to be encoded
    size: int  # records in a batch
    delay: float  # the most seconds that a record waits for its batch to fill


class Buffer(Generic[Record]):
    """`put` is for any thread; the rest is for the background thread.

    `encoders` are tried in turn on a record that is too large for a batch. A record takes over
    ten times the memory of its compressed bytes, so with `unencoded` waiting, `put` packs the next.
    """

    def __init__(
        self,
        name: str,
        batching: Batching,
        encoders: Sequence[Encode[Record]],
        envelope: Envelope,
        sender: Sender | None,
        wake: Callable[[], None],
        *,
        unencoded: int,
    ) -> None:
        self.sender = sender
        self.lost = 0  # records
        self._name = name
        self._batching = batching
        self._encoders = encoders
        self._envelope = envelope
        self._wake = wake

        self._waiting: deque[Record | bytes | Pack] = deque()
        self._capacity = batching.capacity if sender else 0
        self._unencoded = min(unencoded, self._capacity)
        self._limit = self._capacity  # less while the sender's memory is running out
        self._early_bytes = 0
        self._packer: Packer | None = None  # until the queue is first long
        self._behind_at = min(_WAKE_AT, batching.capacity // 4)
        # How many records are worth encoding before they are due.
        self._plenty = min(_WAKE_AT, batching.size, batching.capacity // 2 + 1)
        self._wake_at = 0  # `put` wakes the thread when it finds this many records waiting
        self._overflowed = False
        self._due: float | None = None  # None while the lane is empty, so that it needs no timer
        self._encoded: list[bytes] = []
        self._encoded_bytes = self._encoded_records = 0

    def put(self, record: Record) -> None:
        """Queue a record. This takes no lock, so that signal handlers may call it."""
        waiting = len(self._waiting)
        if waiting < self._unencoded:
            self._waiting.append(record)
        elif waiting >= self._limit:
            self._turn_away()
            return
        elif isinstance(record, bytes):
            self._waiting.append(record if waiting < _PACK_AT else self._packed(record))
        else:
            self._waiting.append(self._early(record))
        if waiting >= self._wake_at:
            self._wake_at = self._capacity  # Once is enough.
            self._wake()

    @property
    def is_behind(self) -> bool:
        return len(self._waiting) > self._behind_at

    def work(self, breathe: Callable[[], None], *, flushing: bool) -> float | None:
        """Encode and hand over what is due. Returns the time of the next call, if any."""
        # Before looking at the queue, so that a record is either seen here or wakes the thread.
        self._wake_at = 0
        self._share_memory()
        if not (self._waiting or self._encoded):
            self._due = None
            return None
        now, delay = time.monotonic(), self._batching.delay
        if delay:
            self._wake_at = self._plenty - 1
        if self._due is None:
            self._due = now + delay
        due = flushing or now >= self._due
        if due or len(self._waiting) >= self._plenty:
            remaining, early_bytes = len(self._waiting), self._early_bytes
            while remaining:
                size = min(remaining, _SLICE, self._batching.size - self._encoded_records)
                self._encode(self._take(size))
                remaining -= size
                breathe()
            self._early_bytes -= early_bytes
        if self._overflowed:
            self._overflowed = False
            message = f"tensortap is dropping {self._name}: they come faster than it can encode"
            warn_once(f"{self._name}.queue_full", message, forward=False)
        if due:
            # While the sender is busy the batch grows, so a storm makes few, large requests.
            # In an outage it goes to the disk on time.
            sender = self.sender
            if (
                not flushing
                and sender
                and sender.call_when_idle(self._wake)
                and not (delay and sender.is_spooling)
            ):
                return None
            self._seal()
            self._due = now + delay
        return self._due if delay else None

    def close(self) -> None:
        """Count what is left, and take no more."""
        self._capacity = self._unencoded = self._limit = 0
        if left := len(self._waiting) + self._encoded_records:
            self._lose(left, "undelivered")

    def _early(self, record: Record) -> Record | Pack:
        """Encode a record on the thread that made it. A race only miscounts its bytes."""
        if self._early_bytes < _EARLY_BYTES:
            try:
                (encoded,) = self._encoders[0]((record,))
                self._early_bytes += len(encoded)
                if len(encoded) <= MAX_BATCH_BYTES:
                    return self._packed(encoded)
            except Exception:  # Unlike a `with`, this is free while nothing goes wrong.
                with guard:
                    raise
        return record

    def _packed(self, record: bytes) -> Pack:
        packer = self._packer = self._packer or Packer()
        return packer.add(record)

    def _take(self, size: int) -> list[Record | bytes]:
        taken = list(starmap(self._waiting.popleft, repeat((), size)))
        if self._packer is None:
            return cast("list[Record | bytes]", taken)
        return [each.take() if isinstance(each, Pack) else each for each in taken]

    def _share_memory(self) -> None:
        """A long queue is of no use before a backlog that has no room for its records."""
        if self.sender:
            spare = self._capacity - self._unencoded
            self._limit = self._unencoded + int(spare * self.sender.room)

    def _turn_away(self) -> None:
        if self.sender is None:
            count(f"{self._name}.exporter_off")
        else:
            self._lose(1, "queue_full" if self._capacity else "undelivered")
            self._overflowed = True

    def _lose(self, records: int, cause: str) -> None:
        self.lost += records
        count(f"{self._name}.{cause}", records)

    def _encode(self, records: list[Record | bytes]) -> None:
        with guard:
            encoded = self._encoders[0](records)
            size = sum(map(len, encoded))
            if self._encoded_bytes + size <= MAX_BATCH_BYTES:
                self._add(encoded, size, len(records))
                return
        for record in records:
            self._encode_alone(record)

    def _encode_alone(self, record: Record | bytes) -> None:
        with guard:
            for encode in self._encoders:
                encoded = encode([record])
                if (size := len(encoded[0])) <= MAX_BATCH_BYTES:
                    if self._encoded_bytes + size > MAX_BATCH_BYTES:
                        self._seal()
                    self._add(encoded, size, 1)
                    return
        self._lose(1, "unencodable")

    def _add(self, encoded: list[bytes], size: int, records: int) -> None:
        self._encoded += encoded
        self._encoded_bytes += size
        self._encoded_records += records
        if self._encoded_records >= self._batching.size:
            self._seal()

    def _seal(self) -> None:
        encoded, size, records = self._encoded, self._encoded_bytes, self._encoded_records
        self._encoded, self._encoded_bytes, self._encoded_records = [], 0, 0
        if encoded and self.sender:
            payload = self._envelope.wrap(encoded, size)
            encoded.clear()  # Before the sender makes a third copy, to compress or to spool it.
            self.sender.put(Batch(payload, records))
            self._share_memory()


class ErrorBuffer(Generic[Record]):
    """What the `journal` cannot take goes through `lane`, in memory."""

    def __init__(
        self,
        lane: Buffer[Record],
        journal: Journal | None,
        encoders: Sequence[Encode[Record]],
        wake: Callable[[], None],
    ) -> None:
        self.lane, self.journal = lane, journal
        self._encoders, self._wake = encoders, wake

    def put(self, record: Record) -> None:
        """This takes no lock, so that signal handlers may call it."""
        if journal := self.journal:
            with guard:
                for encode in self._encoders:
                    (encoded,) = encode([record])
                    if len(encoded) <= MAX_BATCH_BYTES:
                        if journal.append(encoded):
                            return
                        break
        self.lane.put(record)

    def work(self, *, flushing: bool) -> None:
        journal, sender = self.journal, self.lane.sender
        if journal is None or sender is None or journal.is_empty:
            return
        # While the sender is busy the file grows, so a storm makes few, large requests.
        if flushing or not sender.call_when_idle(self._wake):
            journal.cut()
        journal.take(sender.put_file)
        if not journal.is_empty:
            sender.call_when_idle(self._wake)
