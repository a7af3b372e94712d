"""A destination's backlog on the collector's disk: one SQLite file, which one collector holds."""

import contextlib
import errno
import logging
import secrets
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tensortap_collector.store import QueuedBatch

log = logging.getLogger(__name__)

FAILURES = (OSError, sqlite3.Error)

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_FORGOTTEN_SECONDS = 7 * 24 * 3600
# The exclusive lock lasts until the connection closes, and so says that a file has an owner.
_SETUP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA auto_vacuum = FULL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = OFF;
PRAGMA journal_size_limit = 0;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS batches (
    queue TEXT, id BLOB, items INTEGER, refused_at REAL, checksum BLOB, data BLOB,
    UNIQUE (queue, id)
);
CREATE INDEX IF NOT EXISTS turns ON batches (queue, refused_at);
COMMIT;
"""


@dataclass(frozen=True, slots=True)
class Space:
    """Where backlogs are kept, and how much they may take."""

    folder: Path
    max_bytes: int  # for each destination
    keep_free: int = 0  # of the file system, but at most a quarter of it
    is_optional: bool = False  # whether export goes on without the folder

    def remove_forgotten(self, destinations: Sequence[str]) -> None:
        """Delete other destinations' files, and damaged ones, a week after their last write."""
        named = tuple(map(_prefix, destinations))
        paths = []
        with contextlib.suppress(OSError):  # Opening a backlog says what is wrong with the folder.
            paths = list(self.folder.glob("v1-*.sqlite*"))
        for path in paths:
            with contextlib.suppress(OSError):
                is_old = time.time() - path.stat().st_mtime > _FORGOTTEN_SECONDS
                if is_old and (path.suffix == ".damaged" or not path.name.startswith(named)):
                    path.unlink()


class Disk:
    """Batches by queue, oldest first. Calls block, must not overlap, and may raise `FAILURES`."""

    def __init__(self, space: Space, destination: str) -> None:
        self._space = space
        self._prefix = _prefix(destination)
        self.items: Counter[str] = Counter()  # by queue
        self.bytes = 0
        self.in_flight: set[tuple[str, bytes]] = set()  # being sent, and so never dropped
        space.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._use(self._find_orphan() or self._create())

    @property
    def name(self) -> str:
        """What Redis knows this file by."""
        return self._path.stem.removeprefix(self._prefix)

    def has_company(self) -> bool:
        return any(path != self._path for path in self._files())

    def adopt(self) -> None:
        """If this file is empty, exchange it for one that a collector has left behind."""
        if not self.items.total() and (orphan := self._find_orphan(but=self._path)):
            self.close()
            self._use(orphan)

    def add(self, queue: str, batches: Sequence[QueuedBatch], *, refused: bool = False) -> None:
        """Sync them to the disk, dropping the oldest of any queue to stay within the bound."""
        usage = shutil.disk_usage(self._space.folder)
        room = self.bytes + usage.free - min(self._space.keep_free, usage.total // 4)
        if room < sum(len(batch.compressed) for batch in batches):
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        refused_at = time.time() if refused else 0
        with self._transaction() as change:
            for batch in batches:
                key, data = (queue, batch.id), batch.compressed
                if not self._db.execute(
                    "UPDATE batches SET refused_at = ? WHERE queue = ? AND id = ?",
                    (refused_at, *key),
                ).rowcount:
                    row = (*key, batch.items, refused_at, xxhash.xxh3_64_digest(data), data)
                    self._db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)", row)
                    change[queue] += batch.items
            self._drop_oldest(min(room, self._space.max_bytes), change)

    def take(self, queue: str, *, count: int, max_bytes: int, refused: bool) -> list[QueuedBatch]:
        """The oldest that have not been refused, or else those that were refused longest ago."""
        found, damaged = [], []
        with self._transaction():
            rows = self._db.execute(
                "SELECT id, items, checksum, data FROM batches WHERE queue = ?"
                f" AND refused_at {'>' if refused else '='} 0 ORDER BY refused_at, rowid",
                (queue,),
            )
            for batch_id, items, checksum, data in rows:
                if (queue, batch_id) in self.in_flight:
                    continue
                if xxhash.xxh3_64_digest(data) != checksum:
                    damaged.append(batch_id)
                    continue
                found.append(QueuedBatch.of(batch_id, items, data))
                if (max_bytes := max_bytes - found[-1].size) <= 0 or len(found) == count:
                    break
            rows.close()
        if damaged:
            log.warning("Dropped %d damaged batches from %s", len(damaged), self._path)
            self.remove(queue, damaged)
        self.in_flight.update((queue, batch.id) for batch in found)
        return found

    def items_without(self, queue: str, ids: Sequence[bytes]) -> int:
        """How many items the queue would hold after `remove`."""
        select = "SELECT items FROM batches WHERE queue = ? AND id = ?"
        with self._transaction():
            rows = [row for each in ids for row in self._db.execute(select, (queue, each))]
        return self.items[queue] - sum(int(items) for (items,) in rows)

    def remove(self, queue: str, ids: Sequence[bytes]) -> None:
        left = self.items_without(queue, ids)
        with self._transaction() as change:
            delete = "DELETE FROM batches WHERE queue = ? AND id = ?"
            self._db.executemany(delete, [(queue, each) for each in ids])
            change[queue] = left - self.items[queue]

    def close(self) -> None:
        if not self.items.total():
            self._path.unlink(missing_ok=True)
        self._db.close()

    def _drop_oldest(self, max_bytes: int, change: Counter[str]) -> None:
        oldest = "SELECT rowid, queue, id, items FROM batches WHERE rowid > ? ORDER BY rowid"
        number = 0
        while self._used() > max_bytes and (
            row := self._db.execute(f"{oldest} LIMIT 1", (number,)).fetchone()
        ):
            number, queue, batch_id, items = row
            if (queue, batch_id) not in self.in_flight:
                self._db.execute("DELETE FROM batches WHERE rowid = ?", (number,))
                change[queue] -= items

    def _used(self) -> int:
        pages, free, size = (
            int(self._db.execute(f"PRAGMA {name}").fetchone()[0])
            for name in ("page_count", "freelist_count", "page_size")
        )
        return (pages - free) * size

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Counter[str]]:
        """Yields the change of each queue's items, which applies once it is committed."""
        change: Counter[str] = Counter()
        try:
            with self._db:
                yield change
            self.items, self.bytes = self.items + change, self._used()
        except sqlite3.Error as error:
            if _is_damage(error):
                # Under the same name, so that Redis counts what is missing at once.
                _set_aside(self._path)
                self._db.close()
                self._use(self._create(self.name))
            raise

    def _use(self, opened: tuple[Path, sqlite3.Connection, Counter[str]]) -> None:
        self._path, self._db, self.items = opened
        self.bytes = self._used()

    def _files(self) -> list[Path]:
        return sorted(self._space.folder.glob(f"{self._prefix}*.sqlite"))

    def _create(self, name: str = "") -> tuple[Path, sqlite3.Connection, Counter[str]]:
        path = self._space.folder / f"{self._prefix}{name or secrets.token_hex(8)}.sqlite"
        path.touch(0o600)
        return path, *_open(path)

    def _find_orphan(
        self, but: Path | None = None
    ) -> tuple[Path, sqlite3.Connection, Counter[str]] | None:
        for path in self._files():
            try:
                # An empty one is being created.
                if path != but and path.stat().st_size:
                    return path, *_open(path)
            except FAILURES as error:  # most often, another collector has it
                if isinstance(error, sqlite3.Error) and _is_damage(error):
                    _set_aside(path)
                    return self._create(path.stem.removeprefix(self._prefix))
        return None


class NoDisk(Disk):
    """For a collector with nowhere to write. It is always empty, and is given nothing."""

    def __init__(self) -> None:
        self.items, self.bytes, self.in_flight = Counter(), 0, set()

    @property
    def name(self) -> str:
        return "none"

    def has_company(self) -> bool:
        return False

    def close(self) -> None:
        pass


def _open(path: Path) -> tuple[sqlite3.Connection, Counter[str]]:
    uri = f"{path.absolute().as_uri()}?mode=rw"
    db = sqlite3.connect(uri, uri=True, timeout=0, check_same_thread=False)
    try:
        db.executescript(_SETUP)
        path.stat()  # Its last owner may have deleted it just before letting go.
        totals = db.execute("SELECT queue, sum(items) FROM batches GROUP BY queue")
        return db, Counter(dict(totals.fetchall()))
    except FAILURES:
        db.close()
        raise


def _prefix(destination: str) -> str:
    return f"v1-{xxhash.xxh3_64_hexdigest(destination.encode())}-"


def _is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE


def _set_aside(path: Path) -> None:
    log.warning("%s is damaged, and is kept as %s.damaged", path, path.name)
    path.rename(f"{path}.damaged")
