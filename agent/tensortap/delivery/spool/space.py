"""A process's own batches on disk, within a bound."""

import errno
import itertools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tensortap._guard import count, warn_once
from tensortap.delivery.batch import Batch
from tensortap.delivery.spool import files
from tensortap.delivery.spool.directory import Directory, Root
from tensortap.delivery.spool.files import Rank

DEFAULT_BYTES = 256_000_000

_SHARE_OF_OTHERS = 0.9  # The rest is for errors.
_LEFT_FREE = 64 << 20  # or a twentieth of a small disk


class Stored(NamedTuple):
    path: Path
    size: int  # on the disk


class Spool:
    """Any thread may write. When it is full, older batches of the same or a higher rank give way.

    A `durable` spool is for batches that were acknowledged to someone else: it syncs each, and
    refuses new ones instead of dropping any. Raises OSError if its directory cannot be made.
    """

    def __init__(
        self, root: Root, route: str, *, limit: int = DEFAULT_BYTES, durable: bool = False
    ) -> None:
        self.root, self.route, self.limit = root, route, limit
        self.directory = Directory.create(root, route, keep=durable)
        self.used = 0  # bytes
        self.is_broken = False  # whether the latest write failed
        self._durable = durable
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._yielders: list[tuple[Rank, Callable[[], bool]]] = []
        self._closed = False

    def add_yielder(self, rank: Rank, drop_oldest: Callable[[], bool]) -> None:
        """`drop_oldest` discards one batch of this rank, and returns whether it had any."""
        self._yielders.append((rank, drop_oldest))
        self._yielders.sort(key=lambda yielder: -yielder[0])

    def has_room(self, rank: Rank, size: int = 0) -> bool:
        return self.used + size <= self._limit_of(rank)

    def write(self, batch: Batch, rank: Rank, signal: str) -> Stored | None:
        """Return None if there is no room, or the disk fails."""
        content = files.MAGIC + files.frame(batch.payload, batch.records)
        size = files.footprint(len(content))
        while not self._closed and size <= self._limit_of(rank):
            if self._reserve(rank, size):
                stored = Stored(self.new_path(rank, signal), size)
                try:
                    if rank != Rank.ERRORS:
                        self._spare_the_disk(size)
                    files.write(stored.path, content, fsync=self._durable)
                except OSError as error:
                    self._charge(-size)
                    self.note_failure(error)
                    # What we give up is ours to take again, unless another writer fills the disk.
                    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                    if is_full and self._make_way(rank + 1):
                        continue
                    return None
                self.is_broken = False
                return stored
            if not self._make_way(rank):
                break
        return None

    def write_goodbye(self, heartbeat: bytes) -> None:
        """It sorts first, since the collector waits for it only briefly after an outage."""
        path = self.directory.path / files.name(Rank.ERRORS, 0, "heartbeat")
        try:
            files.write(path, files.MAGIC + files.frame(heartbeat, 0), fsync=self._durable)
        except OSError as error:
            self.note_failure(error)

    def new_path(self, rank: Rank, signal: str) -> Path:
        """This takes no lock."""
        return self.directory.path / files.name(rank, next(self._numbers), signal)

    def admit(self, stored: Stored) -> None:
        """Count a file of errors that was written at a `new_path`."""
        needed = stored.size + self.limit // 16  # for the files that are still growing
        while not self.has_room(Rank.ERRORS, needed) and self._make_way(Rank.ERRORS):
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

    def _limit_of(self, rank: Rank) -> float:
        return self.limit if rank == Rank.ERRORS else self.limit * _SHARE_OF_OTHERS

    def _reserve(self, rank: Rank, size: int) -> bool:
        with self._lock:
            if fits := self.has_room(rank, size):
                self.used += size
            return fits

    def _charge(self, size: int) -> None:
        with self._lock:
            self.used += size

    def _make_way(self, lowest: int) -> bool:
        yielders = () if self._durable else self._yielders
        return any(drop_oldest() for rank, drop_oldest in yielders if rank >= lowest)

    def _spare_the_disk(self, size: int) -> None:
        disk = os.statvfs(self.directory.path)
        total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        if total and free - size < min(_LEFT_FREE, total // 20):
            raise OSError(errno.ENOSPC, "the disk is nearly full")


def warn_unusable(root: Root, error: OSError) -> None:
    count("spool.write_errors")
    message = f"tensortap cannot write to its spool in {root.path}: {error}"
    warn_once("spool.write_errors", message, forward=False)
