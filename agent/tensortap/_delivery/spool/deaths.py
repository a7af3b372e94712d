"""Finds in the spool how another process of this one's server has just died.

A dead process's directory shows that until somebody reports it. From then on a note beside the
directories does, which the reporter leaves.
"""

import contextlib
import json
import time
from pathlib import Path
from typing import NamedTuple

from tensortap._delivery.spool import crash
from tensortap._delivery.spool.directory import Directory, Root, digest
from tensortap_proto import attributes as names
from tensortap_proto import replicas

RECENT = 30.0  # seconds, for which a death explains the others' errors
_KEPT = 3600.0
_NOTE = "death-"


class Death(NamedTuple):
    """The end of one process of a server."""

    directory: str  # of the process, by name
    title: str = ""
    fingerprint: tuple[str, ...] = ()  # of its crash; empty if it reported an exception itself


def of_directory(directory: Path) -> tuple[str, Death] | None:
    """Return a dead process's server and its crash, if it had both and was no mere child."""
    worker, resource = crash.read_worker(directory)
    if worker is None or resource.get(names.ROLE) == replicas.CHILD:
        return None
    replica = resource.get(names.REPLICA)
    if not (replica and (described := crash.describe(directory, worker))):
        return None
    message, attributes = described
    death = Death(directory.name, message.partition("\n")[0], attributes[names.FINGERPRINT])
    return replicas.server_of(replica), death


def leave_note(spool: Path, server: str, death: Death) -> None:
    crash.write(_note(spool, server), json.dumps(death).encode())


def expire_notes(root: Root) -> None:
    for path in root.path.glob(f"{_NOTE}*"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT:
                path.unlink()


class Deaths:
    """Finds new deaths in `server`. An earlier one may be of a server that had the same name."""

    def __init__(self, root: Root, server: str) -> None:
        self._root, self._server = root, server
        self._old = {path.name for path in self._dead()}
        self._noticed: dict[str, float] = {}
        if noted := self._noted():
            self._old.add(noted.directory)

    def recent(self) -> Death | None:
        for path in self._dead():
            if path.name in self._old or (path / crash.REPORT).exists():
                continue
            found = of_directory(path)
            now = time.monotonic()
            if not found or found[0] != self._server:
                self._old.add(path.name)
            elif now - self._noticed.setdefault(path.name, now) < RECENT:
                return found[1]
        noted = self._noted()  # last, since a directory may give way to its note meanwhile
        return noted if noted and noted.directory not in self._old else None

    def _dead(self) -> list[Path]:
        return [one.path for one in self._root.directories() if Directory.is_abandoned(one.path)]

    def _noted(self) -> Death | None:
        path = _note(self._root.path, self._server)
        with contextlib.suppress(OSError, ValueError, TypeError):
            if time.time() - path.stat().st_mtime < RECENT:
                directory, title, fingerprint = json.loads(path.read_bytes())
                return Death(str(directory), str(title), tuple(map(str, fingerprint)))
        return None


def _note(spool: Path, server: str) -> Path:
    return spool / f"{_NOTE}{digest(server)}"
