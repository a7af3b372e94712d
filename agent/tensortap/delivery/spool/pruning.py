"""Bounds what dead processes have left, when no one can deliver it."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensortap.delivery.spool import files
from tensortap.delivery.spool.directory import Directory, Found
from tensortap.delivery.spool.files import BatchFile

_LONGEST_KEPT = 7 * 24 * 3600


def expire(everyone: Iterable[Found]) -> int:
    """Remove the directories that have been dead for a week. Returns the records that they held."""
    dropped = 0
    for found in everyone:
        with contextlib.suppress(OSError):
            if found.keep or time.time() - found.path.stat().st_mtime < _LONGEST_KEPT:
                continue
            with _claimed(found.path) as is_dead:
                if is_dead:
                    dropped += sum(map(_drop, files.listed(found.path)))
                    shutil.rmtree(found.path)
    return dropped


def trim(ours: Iterable[Found], limit: int) -> int:
    """Drop the oldest of the highest rank first. Returns the records dropped."""
    sizes: dict[BatchFile, int] = {}
    for found in ours:
        if found.keep:
            continue
        with contextlib.suppress(OSError), _claimed(found.path) as is_dead:
            listed = files.listed(found.path) if is_dead else []
            sizes |= {file: files.footprint(file.path.lstat().st_size) for file in listed}
    dropped, left = 0, sum(sizes.values())
    in_order = sorted(sizes, key=lambda file: -file.rank)
    for path, group in itertools.groupby(in_order, lambda file: file.path.parent):
        if left <= limit:
            break
        with contextlib.suppress(OSError), _claimed(path) as is_dead:
            for file in group:
                if left > limit:
                    # One that another process has claimed is on its way.
                    dropped += _drop(file) if is_dead and file.path.exists() else 0
                    left -= sizes[file]
    return dropped


def _drop(file: BatchFile) -> int:
    batch = files.read(file.path)
    return batch.records if files.remove(file.path) and batch else 0


@contextlib.contextmanager
def _claimed(path: Path) -> Iterator[bool]:
    directory = Directory.claim(path)
    try:
        yield directory is not None
    finally:
        if directory:
            directory.release()
