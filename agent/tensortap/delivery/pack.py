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

    __slots__ = ("_added", "_compressed", "_records", "_taken", "is_full")

    def __init__(self) -> None:
        self.is_full = False
        self._records: list[bytes | None] = []
        self._compressed = b""
        self._added = itertools.count(1)
        self._taken = 0

    def add(self, record: bytes) -> None:
        self._records.append(record)
        if next(self._added) == _SIZE:
            self.is_full = True
            self._compressed = zlib.compress(marshal.dumps(self._records[:_SIZE]), 1)
            self._records[:_SIZE] = [None] * _SIZE

    def take(self) -> bytes:
        """Return the oldest record that has not been taken."""
        while (record := self._records[self._taken]) is None:
            self._records[:_SIZE] = marshal.loads(zlib.decompress(self._compressed))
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
