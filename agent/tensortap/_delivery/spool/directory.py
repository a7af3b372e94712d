"""One process's directory in a spool, named vVERSION-ROUTE-ID, and the lock that makes it its own.

The lock is a POSIX record lock. The kernel releases it however the process ends, it holds between
containers that share a volume, and a forked child does not inherit it.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from tensortap._base.forks import reset_in_child
from tensortap._base.guard import warn_once
from tensortap._delivery.destination import Destination
from tensortap._delivery.spool import files

_LOCK = "lock"
_NAME = re.compile(r"v([0-9]{1,9})-(.+)")
_REST = re.compile(r"([0-9a-f]{12})-[0-9a-f]{24}(\.keep)?")

# By directory name. Such locks do not exclude their own process, and to close any descriptor of
# the file releases them, so nothing may open a lock that is in here.
_held: dict[str, "Directory"] = {}


@dataclass(frozen=True, slots=True)
class Root:
    """Where the processes' directories are. Only one that was `chosen` mixes receivers."""

    path: Path
    chosen: bool = True

    @classmethod
    def default(cls) -> Self:
        try:
            temporary = tempfile.gettempdir()
        except OSError:  # Nothing is writable, which the first use will report.
            temporary = "/tmp"
        return cls(Path(temporary, f"tensortap-spool-{os.geteuid()}"), chosen=False)

    def prepare(self) -> None:
        """Raises OSError."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not self.chosen:  # Anyone could have made this one first.
            found = self.path.lstat()
            is_own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
            if not is_own or found.st_mode & 0o022:
                raise PermissionError(errno.EPERM, "not this user's alone", str(self.path))


class Found(NamedTuple):
    path: Path
    route: str
    keep: bool


def route_of(destinations: Iterable[Destination]) -> str:
    """Name the receivers. Headers may name a tenant, but a new token must find the old data."""
    described = sorted(
        (
            to.signal,
            to.address,
            to.path,
            [pair for pair in to.headers if pair[0] != "authorization"],
        )
        for to in destinations
        if to.signal in ("traces", "logs")
    )
    return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def directories(root: Path) -> list[Found]:
    """Every process's, living or dead, oldest first. Raises OSError."""
    found = []
    with os.scandir(root) as entries:
        for entry in entries:
            named = _NAME.fullmatch(entry.name)
            if not (named and entry.is_dir(follow_symlinks=False)):
                continue
            if int(named[1]) > files.VERSION:
                message = (
                    f"tensortap leaves {entry.path} alone: it has spool format {named[1]}, and "
                    f"this version reads up to {files.VERSION}. Upgrade tensortap to deliver it."
                )
                warn_once("spool.newer", message)
            elif rest := _REST.fullmatch(named[2]):
                found.append(Found(Path(entry.path), rest[1], bool(rest[2])))
    return sorted(found, key=lambda each: each.path.name.rpartition("-")[2])


class Directory:
    """Locked until `release`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: tuple[int, os.stat_result] | None = None

    @classmethod
    def create(cls, root: Root, route: str, *, keep: bool = False) -> Self:
        """With `keep`, no bound or age ever drops its batches. Raises OSError."""
        root.prepare()
        name = f"v{files.VERSION}-{route}-{time.time_ns():016x}{os.urandom(4).hex()}"
        directory = cls(root.path / (f"{name}.keep" if keep else name))
        _held[directory.path.name] = directory
        try:
            directory._make()
            if keep:
                files.sync_directory(root.path)
        except OSError:
            directory.release()
            raise
        return directory

    @classmethod
    def claim(cls, path: Path) -> Self | None:
        """Return None unless its process is dead, and no other has claimed it."""
        directory = cls(path)
        if _held.setdefault(path.name, directory) is not directory:
            return None
        with contextlib.suppress(OSError):
            lock = os.open(path / _LOCK, os.O_RDWR | os.O_NOFOLLOW)
            directory._lock = lock, os.fstat(lock)
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_nlink:  # Or else its last holder has removed it.
                return directory
        directory.release()
        return None

    def renew(self, root: Root) -> None:
        """Look recent to cleaners of temporary files, and come back if one has struck."""
        with contextlib.suppress(OSError):
            if self._lock is None:
                return
            lock = self._descriptor()
            if lock is None or not (status := os.fstat(lock)).st_nlink:
                root.prepare()
                self._make()
                if lock is not None:
                    os.close(lock)
            elif time.time() - status.st_mtime > 3600:
                os.utime(lock)

    def release(self, *, remove: bool = False) -> None:
        if _held.get(self.path.name) is not self:
            return
        if remove and self._lock is not None:
            with contextlib.suppress(OSError):
                for name in set(os.listdir(self.path)) - {_LOCK}:
                    files.remove(self.path / name)
            shutil.rmtree(self.path, ignore_errors=True)  # The lock goes last.
        self._close()
        del _held[self.path.name]

    def _make(self) -> None:
        self.path.mkdir(0o700, exist_ok=True)
        # It gets its name once it is locked, so that no one takes this process for dead.
        unnamed = self.path / f"{_LOCK}.new"
        lock = None
        try:
            lock = files.create(unnamed)
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            unnamed.rename(self.path / _LOCK)
        except OSError:
            if lock is not None:
                os.close(lock)
            files.remove(unnamed)
            with contextlib.suppress(OSError):
                self.path.rmdir()
            raise
        self._lock = lock, os.fstat(lock)

    def _descriptor(self) -> int | None:
        """A daemon closes every descriptor, and the number may then be another file's."""
        with contextlib.suppress(OSError):
            if self._lock and os.path.samestat(os.fstat(self._lock[0]), self._lock[1]):
                return self._lock[0]
        return None

    def _close(self) -> None:
        lock, self._lock = self._descriptor(), None
        if lock is not None:
            with contextlib.suppress(OSError):
                os.close(lock)


def _forget_in_child() -> None:
    while _held:
        _held.popitem()[1]._close()


reset_in_child(_forget_in_child)
