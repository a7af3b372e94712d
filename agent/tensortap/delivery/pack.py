"""Keeps the encoded records of a long queue compressed, until the encoder comes to them."""

import itertools
import marshal
import threading
import zlib

_SIZE = 512  # records


class Pack:
    """One thread's consecutive records. A queue holds the pack once for each of them.

    That thread and its signal handlers `add` while the encoder may `take`, and neither waits for
    the other: each record is always in `_records`, or in `_compressed` if that says None.
    """

    __slots__ = ("_added", "_compressed", "_plain_size", "_records", "_taken", "is_full")

    def __init__(self) -> None:
        self.is_full = False
        self._records: list[bytes | None] = []
        self._compressed = b""
        self._added = itertools.count(1)
        self._plain_size = self._taken = 0

    def add(self, record: bytes) -> None:
        self._records.append(record)
        if next(self._added) == _SIZE:
            self.is_full = True
            plain = marshal.dumps(self._records[:_SIZE])
            self._compressed, self._plain_size = zlib.compress(plain, 1), len(plain)
            self._records[:_SIZE] = [None] * _SIZE

    def take(self) -> bytes:
        """Return the oldest record that has not been taken."""
        while (record := self._records[self._taken]) is None:
            # Each time that its buffer has to grow, zlib would lose the GIL to a busy worker.
            plain = zlib.decompress(self._compressed, bufsize=self._plain_size + 1)
            self._records[:_SIZE] = marshal.loads(plain)
        self._records[self._taken] = b""
        self._taken += 1
        return record


class Packer(threading.local):
    def __init__(self) -> None:
        self._pack = Pack()

    def add(self, record: bytes) -> Pack:
        """Return what stands for `record` in the queue."""
        if (pack := self._pack).is_full:
            pack = self._pack = Pack()
        pack.add(record)
        return pack
