"""Bounded buffers of records, which the background thread turns into batches."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat, starmap
from typing import Generic, TypeAlias, TypeVar

from tensortap._base.guard import count, guard, warn_once
from tensortap._base.records import weight
from tensortap._delivery.encode import Envelope
from tensortap._delivery.queue import SendQueue
from tensortap._delivery.spool.journal import Journal
from tensortap_proto.otlp import MAX_REQUEST_BYTES
from tensortap_proto.wire import Batch

Record = TypeVar("Record")
# Returns pieces of whole records. Those that are bytes are encoded already.
Encode: TypeAlias = Callable[[Sequence[Record | bytes]], list[bytes]]

_MAX_BATCH_BYTES = MAX_REQUEST_BYTES - (64 << 10)  # The rest is for the resource.
_SLICE, _SLICE_BYTES = 256, 256 << 10  # encoded between two offers to give up the GIL
_WAKE_AT, _WAKE_AT_BYTES = 2048, 1 << 20
# Long text takes about 20 ms a megabyte to redact, and an exit has to get through all that waits.
_UNENCODED_BYTES = 8 << 20
_CAPACITY_BYTES = 32 << 20
_RESERVE = 256  # records beyond the capacity, for `put_in_reserve`


@dataclass(frozen=True, slots=True)
class Batching:
    """How records are gathered into batches."""

    capacity: int  # records waiting to be encoded
    size: int  # records in a batch
    delay: float  # the most seconds that a record waits for its batch to fill


class Buffer(Generic[Record]):
    """Records waiting for their batch, bounded in number and in bytes.

    `put` is for any thread; the rest is for the background thread. `encoders` are tried in turn on
    a record that is too large for a batch. When `unencoded` records or 8 MiB are waiting, `put`
    encodes the next itself, which saves memory and keeps a burst from outrunning the encoder.
    """

    def __init__(
        self,
        name: str,
        batching: Batching,
        encoders: Sequence[Encode[Record]],
        envelope: Envelope,
        queue: SendQueue | None,
        wake: Callable[[], None],
        *,
        unencoded: int,
    ) -> None:
        self.queue = queue
        self.lost = 0  # records
        self._name = name
        self._batching = batching
        self._encoders = encoders
        self._envelope = envelope
        self._wake = wake

        self._waiting: deque[Record | bytes] = deque()
        # Of the waiting records, but for short ones, such as those that came encoded. Each side
        # writes only its own total, and a race between two writers only misses one record.
        self._bytes_in = self._bytes_out = 0
        self._capacity = batching.capacity if queue else 0
        self._unencoded = unencoded
        self._plain_room = min(self._capacity, unencoded)
        self._behind_at = min(_WAKE_AT, batching.capacity // 4)
        # How many records are worth encoding before they are due.
        self._plenty = min(_WAKE_AT, batching.size, batching.capacity // 2 + 1)
        self._wake_at = 0  # `put` wakes the thread when it finds this many records waiting
        self._overflowed = False
        self._due: float | None = None  # None while the buffer is empty, so that it needs no timer
        self._encoded: list[bytes] = []
        self._encoded_bytes = self._encoded_records = 0

    def put(self, record: Record) -> None:
        """Queue a record. This takes no lock, so that signal handlers may call it."""
        waiting = len(self._waiting)
        if waiting >= self._capacity:
            self._turn_away()
            return
        if type(record) is bytes:
            self._waiting.append(record)
        else:
            size, held = weight(record), self._bytes_in - self._bytes_out
            if held >= _CAPACITY_BYTES:
                self._turn_away()
                return
            if waiting < self._unencoded and held + size < _UNENCODED_BYTES:
                self._waiting.append(record)
            else:
                self._waiting.append(early := self._encode_early(record))
                size = weight(early)
            self._bytes_in += size
            if held + size >= _WAKE_AT_BYTES and self._wake_at < self._capacity:
                self._wake_at = 0
        if waiting >= self._wake_at:
            self._wake_at = self._capacity  # Once is enough.
            self._wake()

    def put_short(self, record: Record) -> None:
        """As `put`, for a record with so little text that the bound on their number will do."""
        waiting = len(self._waiting)
        if waiting >= self._plain_room:
            self.put(record)
            return
        self._waiting.append(record)
        if waiting >= self._wake_at:
            self._wake_at = self._capacity
            self._wake()

    def put_in_reserve(self, record: Record) -> None:
        """Queue a short record that stands for many, even if others have filled the buffer."""
        if not self._capacity or len(self._waiting) >= self._capacity + _RESERVE:
            self._turn_away()
            return
        self._waiting.append(record)
        self._bytes_in += weight(record)
        self._wake()

    @property
    def is_behind(self) -> bool:
        is_heavy = self._bytes_in - self._bytes_out > _UNENCODED_BYTES // 2
        return is_heavy or len(self._waiting) > self._behind_at

    def work(self, yield_gil: Callable[[], None], *, flushing: bool) -> float | None:
        """Encode and hand over what is due. Returns the time of the next call, if any."""
        # Before looking at the records, so that each is either seen here or wakes the thread.
        self._wake_at = 0
        if not (self._waiting or self._encoded):
            self._due, self._bytes_out = None, self._bytes_in
            return None
        now, delay = time.monotonic(), self._batching.delay
        if delay:
            self._wake_at = self._plenty - 1
        if self._due is None:
            self._due = now + delay
        due = flushing or now >= self._due
        is_heavy = self._bytes_in - self._bytes_out >= _WAKE_AT_BYTES
        if due or is_heavy or len(self._waiting) >= self._plenty:
            self._encode_waiting(yield_gil)
        if self._overflowed:
            self._overflowed = False
            message = f"tensortap is dropping {self._name}: they come faster than it can encode"
            warn_once(f"{self._name}.queue_full", message, forward=False)
        if due:
            # While the sender is busy the batch grows, so a storm makes few, large requests.
            # In an outage it goes to the disk on time.
            queue = self.queue
            if (
                not flushing
                and queue
                and queue.call_when_idle(self._wake)
                and not (delay and queue.is_spooling)
            ):
                return None
            self._seal()
            self._due = now + delay
        return self._due if delay else None

    def close(self) -> None:
        """Count what is left, and take no more."""
        self._capacity = self._plain_room = 0
        if left := len(self._waiting) + self._encoded_records:
            self._lose(left, "undelivered")

    def _encode_early(self, record: Record) -> Record | bytes:
        """Encode a record on the thread that made it."""
        try:
            return _encode_within_a_batch(record, self._encoders) or record
        except Exception:  # Unlike a `with`, this is free while nothing goes wrong.
            with guard:
                raise
        return record

    def _turn_away(self) -> None:
        if self.queue is None:
            count(f"{self._name}.exporter_off")
        else:
            self._lose(1, "queue_full" if self._capacity else "undelivered")
            self._overflowed = True

    def _lose(self, records: int, cause: str) -> None:
        self.lost += records
        count(f"{self._name}.{cause}", records)

    def _encode_waiting(self, yield_gil: Callable[[], None]) -> None:
        bytes_in, remaining = self._bytes_in, len(self._waiting)
        mean = (bytes_in - self._bytes_out) // max(remaining, 1)
        most = min(_SLICE, _SLICE_BYTES // (mean + 1) + 1)
        while remaining:
            size = min(remaining, most, self._batching.size - self._encoded_records)
            self._encode(list(starmap(self._waiting.popleft, repeat((), size))))
            remaining -= size
            self._bytes_out += size * mean
            yield_gil()
        self._bytes_out = bytes_in

    def _encode(self, records: list[Record | bytes]) -> None:
        with guard:
            encoded = self._encoders[0](records)
            if (size := sum(map(len, encoded))) <= _MAX_BATCH_BYTES:
                self._add(encoded, size, len(records))
                return
        for record in records:
            with guard:
                if alone := _encode_within_a_batch(record, self._encoders):
                    self._add([alone], len(alone), 1)
                    continue
            self._lose(1, "unencodable")

    def _add(self, encoded: list[bytes], size: int, records: int) -> None:
        if self._encoded_bytes + size > _MAX_BATCH_BYTES:
            self._seal()
        self._encoded += encoded
        self._encoded_bytes += size
        self._encoded_records += records
        if self._encoded_records >= self._batching.size:
            self._seal()

    def _seal(self) -> None:
        encoded, size, records = self._encoded, self._encoded_bytes, self._encoded_records
        self._encoded, self._encoded_bytes, self._encoded_records = [], 0, 0
        if encoded and self.queue:
            payload = self._envelope.wrap(encoded, size)
            encoded.clear()  # Before the queue makes a third copy, to compress or to spool it.
            self.queue.put(Batch(payload, records))


class ErrorBuffer(Generic[Record]):
    """Writes each error to the `journal` at once. What that cannot take waits in `memory`."""

    def __init__(
        self,
        memory: Buffer[Record],
        journal: Journal | None,
        encoders: Sequence[Encode[Record]],
        wake: Callable[[], None],
    ) -> None:
        self.memory, self.journal = memory, journal
        self._encoders, self._wake = encoders, wake

    def put(self, record: Record) -> None:
        """This takes no lock, so that signal handlers may call it."""
        if journal := self.journal:
            with guard:
                encoded = _encode_within_a_batch(record, self._encoders)
                if encoded and journal.append(encoded):
                    return
        self.memory.put(record)

    def work(self, *, flushing: bool) -> None:
        journal, queue = self.journal, self.memory.queue
        if journal is None or queue is None or journal.is_empty:
            return
        # While the sender is busy the file grows, so a storm makes few, large requests.
        if flushing or not queue.call_when_idle(self._wake):
            journal.cut()
        journal.take(queue.put_file)
        if not journal.is_empty:
            queue.call_when_idle(self._wake)


def _encode_within_a_batch(
    record: Record | bytes, encoders: Sequence[Encode[Record]]
) -> bytes | None:
    for encode in encoders:
        (encoded,) = encode((record,))
        if len(encoded) <= _MAX_BATCH_BYTES:
            return encoded
    return None
