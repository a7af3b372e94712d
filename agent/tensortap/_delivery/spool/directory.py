"""Where a spool is, each process's directory in it, and the lock that makes that its own.

A directory is named vVERSION-ROUTE-ID[-OWNER][.keep]: the format's version, a hash of the
receivers, a unique id, in the default spool a hash of the credentials, and .keep for a relay's. One
of a newer version is left untouched. Every version must open tests/data/formats/spool-1.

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
from tensortap._base.isolation import Descriptor
from tensortap._delivery.destination import Destination
from tensortap._delivery.spool import files

_LOCK = "lock"
_NAME = re.compile(r"v([0-9]{1,9})-(.+)")
_REST = re.compile(r"([0-9a-f]{12})-([0-9a-f]{24})(?:-([0-9a-f]{12}))?(\.keep)?")
_LASTING_TEMPORARY = Path("/var/tmp")
_MOUNTS = Path("/proc/self/mounts")
_REMOTE = re.compile(r"nfs4?|cifs|smb3|lustre|gpfs|beegfs|ceph|afs|panfs|wekafs|fuse\..+")

# By directory name. Such locks do not exclude their own process, and to close any descriptor of
# the file releases them, so nothing may open a lock that is in here.
_held: dict[str, "Directory"] = {}


class Found(NamedTuple):
    """A process's directory, and what its name says."""

    id: str  # begins with the time at which it was made
    path: Path
    route: str
    owner: str | None  # None if the name does not say, as in a chosen spool
    keep: bool


@dataclass(frozen=True, slots=True)
class Root:
    """The folder of the processes' directories. Only one that was `chosen` mixes receivers."""

    path: Path
    chosen: bool = True
    fallbacks: tuple[Path, ...] = ()  # other default places, where batches may have been left

    @classmethod
    def default(cls) -> Self:
        """The first usable place, of those that survive a reboot and then the temporary folder."""
        try:
            temporary = Path(tempfile.gettempdir())
        except OSError:  # Nothing is writable, which the first use will report.
            temporary = Path("/tmp")
        name = f"tensortap-spool-{os.geteuid()}"
        places = list(dict.fromkeys([*_state_spool(), _LASTING_TEMPORARY / name, temporary / name]))
        path = next(filter(_is_usable, places), temporary / name)
        return cls(path, chosen=False, fallbacks=tuple(each for each in places if each != path))

    def prepare(self) -> None:
        """Make the folder. Raises OSError."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not (self.chosen or _is_private(self.path)):
            raise PermissionError(errno.EPERM, "not this user's alone", str(self.path))

    def directories(self) -> list[Found]:
        """Every process's that can be read, living or dead, oldest first."""
        found = []
        for path in (self.path, *self.fallbacks):
            with contextlib.suppress(OSError):
                if self.chosen or _is_private(path):
                    found += _directories_in(path)
        return sorted(found)


def _state_spool() -> list[Path]:
    """The spool in this user's state directory, unless there is none on a local disk."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    with contextlib.suppress(OSError):
        if not state.is_absolute():
            home = Path(os.path.expanduser("~"))
            # Under sudo or in a container, HOME may be another user's or not exist.
            if not home.is_absolute() or home.stat().st_uid != os.geteuid():
                return []
            state = home / ".local" / "state"
        if not _is_remote(state):
            return [state / "tensortap" / "spool"]
    return []


def _is_remote(path: Path) -> bool:
    """Errors are written on the worker's threads, and a cluster shares its home directories."""
    kind = filesystem_of(path)
    return kind != "fuse.fuse-overlayfs" and bool(_REMOTE.fullmatch(kind))


def filesystem_of(path: Path) -> str:
    """Such as ext4, or empty if it is unknown."""
    try:
        mounts = [line.split() for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines()]
    except OSError:
        return ""
    kinds = {fields[1].replace("\\040", " "): fields[2] for fields in mounts if len(fields) > 2}
    real = Path(os.path.realpath(path))
    return next((kinds[str(each)] for each in (real, *real.parents) if str(each) in kinds), "")


def _is_usable(path: Path) -> bool:
    """This makes nothing, since settings are also read by those who will not spool."""
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    is_writable = os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
    return is_writable and (nearest != path or _is_private(path))


def _is_private(path: Path) -> bool:
    """Anyone could have made a default folder first."""
    try:
        found = path.lstat()
    except OSError:
        return False
    is_own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    return is_own and not found.st_mode & 0o022


def route_of(destinations: Iterable[Destination]) -> str:
    """Name the receivers, with the headers that may name a tenant."""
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
    return digest(described)


def owner_of(destinations: Iterable[Destination]) -> str:
    """Name the credentials. A token's file stands for it, so that the token can be replaced."""
    credentials = {
        str(to.token_file or dict(to.headers).get("authorization", "")) for to in destinations
    }
    return digest(sorted(credentials))


def digest(described: object) -> str:
    """A short name for a route or an owner."""
    return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def _directories_in(root: Path) -> list[Found]:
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
                found.append(Found(rest[2], Path(entry.path), rest[1], rest[3], bool(rest[4])))
    return found


class Directory:
    """A process's directory, which this process has locked until `release`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: Descriptor | None = None
        self._is_claimed = False

    @classmethod
    def create(cls, root: Root, route: str, owner: str = "", *, keep: bool = False) -> Self:
        """With `keep`, no bound or age ever drops its batches. Raises OSError."""
        root.prepare()
        name = f"v{files.VERSION}-{route}-{time.time_ns():016x}{os.urandom(4).hex()}"
        if owner and not root.chosen:
            name += f"-{owner}"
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
            directory._lock = Descriptor(lock)
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_nlink:  # Or else its last holder has removed it.
                directory._is_claimed = True
                return directory
        directory.release()
        return None

    @classmethod
    def is_abandoned(cls, path: Path) -> bool:
        """Whether a directory could be claimed, or has been by this one."""
        directory = cls(path)
        if (holder := _held.setdefault(path.name, directory)) is not directory:
            return holder._is_claimed
        try:
            with open(os.open(path / _LOCK, os.O_RDWR | os.O_NOFOLLOW), "rb") as lock:
                os.lockf(lock.fileno(), os.F_TEST, 0)  # It takes nothing, so it misleads no other.
            return True
        except OSError:
            return False
        finally:
            directory.release()

    def renew(self, root: Root) -> None:
        """Look recent to cleaners of temporary files, and come back if the lock was lost."""
        with contextlib.suppress(OSError):
            if (lock := self._lock) is None:
                return
            if not (lock.is_ours and (status := os.fstat(lock.number)).st_nlink):
                root.prepare()
                self._make()
                lock.close()
            elif time.time() - status.st_mtime > 3600:
                os.utime(lock.number)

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
        self._lock = Descriptor(lock)

    def _close(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.close()


def _forget_in_child() -> None:
    while _held:
        _held.popitem()[1]._close()


reset_in_child(_forget_in_child)
