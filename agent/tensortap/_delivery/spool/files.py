"""A batch as a file, named PRIORITY-NUMBER.SIGNAL so that names sort in the order of delivery.

A file is `MAGIC` and then frames: a CRC-32 of the rest, a length, a count of records, and content.
The first frame holds an export request, and any others hold records to add to it. So a file can
grow by whole records, and whoever reads it makes the same request of it.
"""

import contextlib
import enum
import errno
import os
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from tensortap._base.guard import count, warn_once
from tensortap_proto.wire import Batch, extended

VERSION = 1
MAGIC = b"tensortap spool %d\n" % VERSION

_CHECKSUM, _SIZES = struct.Struct("<I"), struct.Struct("<II")
_NAME = re.compile(r"([0-2])-[0-9]{12}\.(traces|logs|metrics|heartbeat)")
_BLOCK = 4096
_LARGEST = 256 << 20
_PASSING = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class Priority(enum.IntEnum):
    """How much a batch matters. The lowest number is delivered first and dropped last."""

    ERRORS = 0
    LOGS = 1
    BULK = 2


class BatchFile(NamedTuple):
    """A batch's file, and what its name says."""

    path: Path
    priority: Priority
    signal: str


def name(priority: Priority, number: int, signal: str) -> str:
    return f"{priority:d}-{number:012d}.{signal}"


def listed(directory: Path) -> list[BatchFile]:
    """In the order of delivery. Raises OSError."""
    matches = filter(None, map(_NAME.fullmatch, sorted(os.listdir(directory))))
    return [BatchFile(directory / each[0], Priority(int(each[1])), each[2]) for each in matches]


def footprint(size: int) -> int:
    """What a file takes of the disk, so that tiny batches are bounded too."""
    return -(-size // _BLOCK) * _BLOCK


def frame(content: bytes, records: int) -> bytes:
    sizes = _SIZES.pack(len(content), records)
    return b"".join([_CHECKSUM.pack(zlib.crc32(content, zlib.crc32(sizes))), sizes, content])


def create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def append(descriptor: int, content: bytes) -> None:
    while content:  # A full disk takes a part, and only then fails.
        content = content[os.write(descriptor, content) :]


def write(path: Path, content: bytes, *, fsync: bool) -> None:
    """Raises OSError, and then leaves no file."""
    descriptor = create(path)
    try:
        append(descriptor, content)
        if fsync:
            os.fsync(descriptor)
            sync_directory(path.parent)
    except OSError:
        remove(path)
        raise
    finally:
        os.close(descriptor)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> bool:
    """Return whether the file is gone."""
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        return True
    return False


def read(path: Path) -> Batch | None:
    """Return what is whole of a file, if anything. Raises OSError only if that may pass."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            content = file.read(min(os.fstat(file.fileno()).st_size, _LARGEST))
        batch, is_whole = parse(content)
    except OSError as error:
        if error.errno in _PASSING:
            raise
        batch, is_whole = None, False
    if not is_whole:
        count("spool.damaged_files")
        message = f"tensortap skipped the damaged part of {path}"
        warn_once("spool.damaged_files", message, forward=False)
    return batch


def parse(content: bytes) -> tuple[Batch | None, bool]:
    """Return the batch of the frames before any damage, and whether there was none."""
    if not content.startswith(MAGIC):
        return None, not content
    frames, records, end = [], 0, len(MAGIC)
    while (start := end + _CHECKSUM.size + _SIZES.size) <= len(content):
        size, more = _SIZES.unpack_from(content, end + _CHECKSUM.size)
        covered = memoryview(content)[end + _CHECKSUM.size : start + size]
        if start + size > len(content) or (zlib.crc32(covered),) != _CHECKSUM.unpack_from(
            content, end
        ):
            break
        frames.append(content[start : start + size])
        records, end = records + more, start + size
    is_whole = end == len(content)
    if not frames or not (records or is_whole):
        return None, False
    try:
        payload = extended(frames[0], b"".join(frames[1:])) if frames[1:] else frames[0]
    except ValueError:
        return None, False
    return Batch(payload, records), is_whole
