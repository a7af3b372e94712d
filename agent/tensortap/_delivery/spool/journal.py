"""A process's own batches on disk, within a bound, and the journal that errors go to at once.

A file is a batch: it grows until the sender is ready for it, and never after. So its request is
the same bytes for this process and for one that adopts it.
"""

import contextlib
import errno
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensortap._base.guard import count, reraise_interruption, warn_once
from tensortap._base.isolation import Descriptor
from tensortap._delivery.spool import files
from tensortap._delivery.spool.directory import Directory, Root
from tensortap._delivery.spool.files import Priority
from tensortap_proto.wire import Batch

DEFAULT_BYTES = 256_000_000

_SHARE_OF_OTHERS = 0.9  # The rest is for errors.
_LEFT_FREE = 64 << 20  # or a twentieth of a small disk
_MAX_RECORDS, _MAX_BYTES = 1024, 512 << 10  # in one file of the journal
_MAX_FILES = 256  # that the background thread has not taken yet


class Stored(NamedTuple):
    """A batch in the spool."""

    path: Path
    size: int  # on the disk


class Spool:
    """One process's batches on disk, within `limit` bytes. Any thread may write.

    When it is full, older batches of the same priority, or that matter less, are dropped.
    A `durable` spool is for batches that were acknowledged to someone else: it syncs each, and
    refuses new ones instead of dropping any. Raises OSError if its directory cannot be made.
    """

    def __init__(
        self,
        root: Root,
        route: str,
        *,
        owner: str = "",
        limit: int = DEFAULT_BYTES,
        durable: bool = False,
    ) -> None:
        self.root, self.route, self.limit = root, route, limit
        self.directory = Directory.create(root, route, owner, keep=durable)
        self.used = 0  # bytes
        self.is_broken = False  # whether the latest write failed
        self._durable = durable
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._evictors: list[tuple[Priority, Callable[[], bool]]] = []
        self._closed = False

    def add_evictor(self, priority: Priority, drop_oldest: Callable[[], bool]) -> None:
        """`drop_oldest` discards one batch of this priority, and returns whether it had any."""
        self._evictors.append((priority, drop_oldest))
        self._evictors.sort(key=lambda evictor: -evictor[0])

    def has_room(self, priority: Priority, size: int = 0) -> bool:
        return self.used + size <= self._limit_of(priority)

    def write(self, batch: Batch, priority: Priority, signal: str) -> Stored | None:
        """Return None if there is no room, or the disk fails."""
        content = files.MAGIC + files.frame(batch.payload, batch.records)
        size = files.footprint(len(content))
        while not self._closed and size <= self._limit_of(priority):
            if self._reserve(priority, size):
                stored = Stored(self.new_path(priority, signal), size)
                try:
                    if priority != Priority.ERRORS:
                        self._spare_the_disk(size)
                    files.write(stored.path, content, fsync=self._durable)
                except OSError as error:
                    self._charge(-size)
                    self.note_failure(error)
                    # What we give up is ours to take again, unless another writer fills the disk.
                    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                    if is_full and self._evict(priority + 1):
                        continue
                    return None
                self.is_broken = False
                return stored
            if not self._evict(priority):
                break
        return None

    def write_goodbye(self, heartbeat: bytes) -> None:
        """It sorts first, since the collector waits for it only briefly after an outage."""
        path = self.directory.path / files.name(Priority.ERRORS, 0, "heartbeat")
        try:
            files.write(path, files.MAGIC + files.frame(heartbeat, 0), fsync=self._durable)
        except OSError as error:
            self.note_failure(error)

    def new_path(self, priority: Priority, signal: str) -> Path:
        """This takes no lock."""
        return self.directory.path / files.name(priority, next(self._numbers), signal)

    def admit(self, stored: Stored) -> None:
        """Count a file of errors that was written at a `new_path`."""
        needed = stored.size + self.limit // 16  # for the files that are still growing
        while not self.has_room(Priority.ERRORS, needed) and self._evict(Priority.ERRORS):
            pass
        self._charge(stored.size)

    def discard(self, stored: Stored) -> None:
        files.remove(stored.path)
        self._charge(-stored.size)

    def note_failure(self, error: OSError) -> None:
        self.is_broken = True
        warn_unusable(self.root, error)

    def close(self) -> None:
        """Leave any batches to whoever adopts them."""
        self._closed = True
        try:
            is_empty = not files.listed(self.directory.path)
        except OSError:
            is_empty = False
        self.directory.release(remove=is_empty)

    def _limit_of(self, priority: Priority) -> float:
        return self.limit if priority == Priority.ERRORS else self.limit * _SHARE_OF_OTHERS

    def _reserve(self, priority: Priority, size: int) -> bool:
        with self._lock:
            if fits := self.has_room(priority, size):
                self.used += size
            return fits

    def _charge(self, size: int) -> None:
        with self._lock:
            self.used += size

    def _evict(self, lowest: int) -> bool:
        """Drop one batch with that priority number or a greater one, if there is any."""
        evictors = () if self._durable else self._evictors
        return any(drop_oldest() for priority, drop_oldest in evictors if priority >= lowest)

    def _spare_the_disk(self, size: int) -> None:
        disk = os.statvfs(self.directory.path)
        total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        if total and free - size < min(_LEFT_FREE, total // 20):
            raise OSError(errno.ENOSPC, "the disk is nearly full")


def warn_unusable(root: Root, error: OSError) -> None:
    count("spool.write_errors")
    message = f"tensortap cannot write to its spool in {root.path}: {error}"
    warn_once("spool.write_errors", message, forward=False)


@dataclass(slots=True, eq=False)
class _Page:
    """One open file of the journal."""

    number: int
    path: Path
    descriptor: Descriptor
    size: int = 0
    records: int = 0


class Journal:
    """Appends each error to a file of the spool, on the thread that reports it.

    `take` is for the background thread. A writer takes a page out of `_idle`, or begins one if all
    are in use. There is no lock, since a signal handler may log an error in the middle of another.
    """

    def __init__(
        self, spool: Spool, signal: str, empty_request: bytes, wake: Callable[[], None]
    ) -> None:
        self._spool, self._signal, self._wake = spool, signal, wake
        self.set_request(empty_request)
        self._full_at = min(_MAX_BYTES, spool.limit // 32)
        self._numbers = itertools.count(1)
        self._untaken: set[int] = set()
        self._idle: deque[_Page] = deque()
        self._done: deque[_Page] = deque()
        self._cut = 0  # Pages up to this number are wanted.
        self._closed = False

    def set_request(self, empty_request: bytes) -> None:
        """Set what each new file begins with."""
        self._opening = files.MAGIC + files.frame(empty_request, 0)

    def append(self, record: bytes) -> bool:
        """Return whether an encoded record is now in a file."""
        if self._closed:
            return False
        content = files.frame(record, 1)
        if (page := self._idle_page()) is None:
            if (page := self._begin()) is None:
                return False
            content = self._opening + content
        written = False
        try:
            files.append(page.descriptor.number, content)
            page.size, page.records, written = page.size + len(content), page.records + 1, True
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(page.descriptor.number, page.size)
            reraise_interruption(error)
            self._spool.note_failure(error)
        finally:
            is_full = page.size >= self._full_at or page.records >= _MAX_RECORDS
            is_done = is_full or not written or page.number <= self._cut
            (self._done if is_done else self._idle).append(page)
            if is_done or page.records == 1 or page.number <= self._cut:
                self._wake()
        return written

    @property
    def is_empty(self) -> bool:
        return not self._untaken

    def cut(self) -> int:
        """Want every record so far. Returns a mark for `is_taken`."""
        mark = self._cut = next(self._numbers)
        return mark

    def is_taken(self, mark: int) -> bool:
        return all(number > mark for number in tuple(self._untaken))

    def take(self, hand_over: Callable[[Stored, int], None]) -> None:
        """Close the pages that are full or wanted, and hand each over with its count of records."""
        with contextlib.suppress(IndexError):
            for _ in range(len(self._idle)):
                if self._idle[0].number > self._cut and len(self._idle) == 1:
                    break
                page = self._idle.popleft()
                (self._done if page.number <= self._cut else self._idle).append(page)
        while self._done:
            page = self._done.popleft()
            page.descriptor.close()
            if page.records:
                hand_over(Stored(page.path, files.footprint(page.size)), page.records)
            else:
                files.remove(page.path)
            self._untaken.discard(page.number)

    def close(self) -> None:
        """Take no more."""
        self._closed = True

    def _idle_page(self) -> _Page | None:
        try:
            page = self._idle.pop()
        except IndexError:
            return None
        is_ours = False
        try:
            is_ours = page.descriptor.is_ours
        finally:
            if not is_ours:
                self._done.append(page)
        return page if is_ours else None

    def _begin(self) -> _Page | None:
        if len(self._untaken) >= _MAX_FILES:
            return None
        path = self._spool.new_path(Priority.ERRORS, self._signal)
        try:
            page = _Page(next(self._numbers), path, Descriptor(files.create(path)))
        except OSError as error:
            reraise_interruption(error)
            self._spool.note_failure(error)
            return None
        self._untaken.add(page.number)
        return page
