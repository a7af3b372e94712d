"""Notices damage to the private Redis's append-only files.

Redis loads a file that was cut short as far as it goes, and cannot know how long it was. So the
collector notes the files' sizes while Redis runs, and compares them before it starts.
"""

import contextlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from tensortap_collector import formats

log = logging.getLogger(__name__)

_FILES = "appendonlydir"
_NOTE = "sizes.json"
_BLOCK = 1 << 16


def sizes(folder: Path) -> dict[str, int]:
    """Of the files that Redis appends to. It checks the others itself."""
    found = {}
    for path in (folder / _FILES).glob("*.incr.aof"):
        with contextlib.suppress(FileNotFoundError):  # A rewrite has just replaced it.
            found[path.name] = path.stat().st_size
    return found


def note(folder: Path, found: Mapping[str, int]) -> None:
    with contextlib.suppress(OSError):  # The last note stays, and files only grow.
        (draft := folder / f"{_NOTE}.new").write_text(json.dumps(found))
        draft.replace(folder / _NOTE)


def inspect(folder: Path) -> None:
    """Clears away what a crash has left, and logs what was lost. Redis must not be running."""
    for leftover in folder.glob("temp-*"):  # of a rewrite, which may be what filled the disk
        leftover.unlink()
    try:
        noted = json.loads((folder / _NOTE).read_bytes())
    except (FileNotFoundError, ValueError):
        noted = {}
    for name, size in sizes(folder).items():
        path = folder / _FILES / name
        kept = _drop_trailing_zeros(path, size)
        if (lost := noted.get(name, 0) - kept) > 0:
            log.error(
                "Redis's append-only file %s is damaged: it was cut short by %s, from %s. The"
                " batches and statuses that it took last are lost, and counts are too low by them.",
                path,
                formats.size(lost),
                formats.size(noted[name]),
            )
        elif kept < size:
            log.warning(
                "Redis's append-only file %s ended in %s of zeros, as after a power cut. They have"
                " been removed.",
                path,
                formats.size(size - kept),
            )


def _drop_trailing_zeros(path: Path, size: int) -> int:
    """A file can grow before its data is written. A command ends in a newline, never in a zero."""
    with path.open("r+b") as file:
        end, tail = size, b""
        while end and not tail:
            start = file.seek(max(end - _BLOCK, 0))
            tail = file.read(end - start).rstrip(b"\0")
            end = start + len(tail)
        if end < size:
            file.truncate(end)
    return end
