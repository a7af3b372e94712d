"""Writes each error to the spool before its call returns, so that it outlives the process.

A file is a batch: it grows until the sender is ready for it, and never after. So its request is
the same bytes for this process and for one that adopts it.
"""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensortap.delivery.spool import files
from tensortap.delivery.spool.files import Rank
from tensortap.delivery.spool.space import Spool, Stored

_MAX_RECORDS = 1024
_MAX_BYTES = 512 << 10
_MAX_FILES = 256  # that the background thread has not taken yet


@dataclass(slots=True, eq=False)
class _Page:
    number: int
    path: Path
    descriptor: int
    size: int = 0
    records: int = 0


class Journal:
    """`append` is for any thread, and `take` for the background thread.

    A writer takes a page out of `_idle`, or begins one if all are in use. There is no lock, since
    a signal handler may log an error in the middle of another.
    """

    def __init__(
        self, spool: Spool, signal: str, empty_request: bytes, wake: Callable[[], None]
    ) -> None:
        self._spool, self._signal, self._wake = spool, signal, wake
        self._opening = files.MAGIC + files.frame(empty_request, 0)
        self._full_at = min(_MAX_BYTES, spool.limit // 32)
        self._numbers = itertools.count(1)
        self._untaken: set[int] = set()
        self._idle: deque[_Page] = deque()
        self._done: deque[_Page] = deque()
        self._cut = 0  # Pages up to this number are wanted.
        self._closed = False

    def append(self, record: bytes) -> bool:
        """Return whether an encoded record is now in a file."""
        if self._closed:
            return False
        content = files.frame(record, 1)
        try:
            page = self._idle.pop()
        except IndexError:
            if (begun := self._begin()) is None:
                return False
            page, content = begun, self._opening + content
        written = False
        try:
            files.append(page.descriptor, content)
            page.size, page.records, written = page.size + len(content), page.records + 1, True
        except OSError as error:
            self._spool.note_failure(error)
            with contextlib.suppress(OSError):
                os.ftruncate(page.descriptor, page.size)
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
            with contextlib.suppress(OSError):
                os.close(page.descriptor)
            if page.records:
                hand_over(Stored(page.path, files.footprint(page.size)), page.records)
            else:
                files.remove(page.path)
            self._untaken.discard(page.number)

    def close(self) -> None:
        """Take no more."""
        self._closed = True

    def _begin(self) -> _Page | None:
        if len(self._untaken) >= _MAX_FILES:
            return None
        path = self._spool.new_path(Rank.ERRORS, self._signal)
        try:
            page = _Page(next(self._numbers), path, files.create(path))
        except OSError as error:
            self._spool.note_failure(error)
            return None
        self._untaken.add(page.number)
        return page
