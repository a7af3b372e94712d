"""The layout of `crash.steps`, a worker's last steps in memory that outlives it.

The file is mapped, so a step costs no system call, and the kernel keeps what was written however
the process ends. It belongs to the spool's stored format: another layout needs another `MAGIC`.

After the header come a slot for each step, marks of memory over the worker's life, and a ring of
request ids, in which steps with the same requests share an entry.
"""

import contextlib
import ctypes
import mmap
import os
import struct
import weakref
from pathlib import Path
from typing import NamedTuple

from tensortap._delivery.spool.directory import filesystem_of
from tensortap_proto.stored_pb2 import LastStep, LastSteps

MAGIC = b"tensortap steps1"
STEPS, MARKS = 64, 32
OPEN, ENDED, FAILED, UNSEEN = 1, 2, 3, 4  # a slot's state, which is 0 while it is being filled
UNKNOWN = -1
SEPARATOR = "\0"  # between ids
DIMENSIONS = 6

# A slot is its state, and these parts.
BEGINNING = struct.Struct("<QqQIIQQ64s")  # see `_Slot`
LOAD = struct.Struct("<8sqqqqf")
SHAPE = struct.Struct(f"<B{DIMENSIONS}q")
END = struct.Struct("<qQQ")
BEGINNING_AT = 1
LOAD_AT = BEGINNING_AT + BEGINNING.size
SHAPE_AT = LOAD_AT + LOAD.size
END_AT = SHAPE_AT + SHAPE.size
SLOT = 256

HEAD = struct.Struct("<Q")  # how many bytes of ids have ever been written
MARK = struct.Struct("<qQQQ")  # a time, host and GPU bytes, and the largest step so far
HEAD_AT, SLOTS_AT = len(MAGIC), 64
MARKS_AT = SLOTS_AT + STEPS * SLOT
IDS_AT = MARKS_AT + MARKS * MARK.size
IDS = 128 << 10
SIZE = IDS_AT + IDS

_SHOWN_STEPS = 16  # and as many more that are still open
_SHOWN_IDS = 8  # of each step
_STATES = {
    OPEN: LastStep.OPEN,
    ENDED: LastStep.ENDED,
    FAILED: LastStep.FAILED,
    UNSEEN: LastStep.UNKNOWN,
}
# These overwrite a reserved block in place. On one that copies, a full disk would be a SIGBUS.
_IN_PLACE = frozenset({"ext4", "xfs", "tmpfs", "overlay"})


class _Slot(NamedTuple):
    id: int
    start_ns: int
    ids_start: int
    ids_length: int
    requests: int
    earlier_steps: int  # of its model, that succeeded
    largest_earlier: int
    model: bytes


class Read(NamedTuple):
    steps: LastSteps
    open_requests: list[str]  # all those of the steps that had not ended


def mapped(path: Path) -> memoryview | None:
    """Make and map the file. None where the disk is full, or could fail a later write."""
    try:
        disk = os.statvfs(path.parent)
        # An overlay hides what lies under it, but Btrfs counts no inodes and ZFS has large blocks.
        if filesystem_of(path.parent) not in _IN_PLACE or not disk.f_files or disk.f_bsize > 65536:
            return None
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        return None
    try:
        if os.write(descriptor, bytes(SIZE)) == SIZE:  # This reserves every block.
            return _map(descriptor)
    except OSError:
        pass
    finally:
        os.close(descriptor)
    with contextlib.suppress(OSError):
        path.unlink()
    return None


def _map(descriptor: int) -> memoryview:
    """Not by `mmap`, which keeps a descriptor: a daemon closes that, and reuses its number."""
    libc, pointer, size, number = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = (pointer, size, number, number, number, ctypes.c_long)
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_ssize_t, (pointer, size)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if (address := libc.mmap(None, SIZE, access, mmap.MAP_SHARED, descriptor, 0)) == -1:
        raise OSError("mmap failed")
    pages = (ctypes.c_char * SIZE).from_address(address)
    weakref.finalize(pages, libc.munmap, address, SIZE).atexit = False
    return memoryview(pages).cast("B")


def as_copy(ring: bytes) -> bytes:
    """A copy is seconds old when its process dies, so its open steps may have ended well."""
    copy = bytearray(ring)
    for at in range(SLOTS_AT, min(MARKS_AT, len(copy)), SLOT):
        if copy[at] == OPEN:
            copy[at] = UNSEEN
    return bytes(copy)


def read(ring: bytes) -> Read:
    """Oldest first. A damaged ring gives less, and never an error."""
    found = Read(LastSteps(), [])
    if len(ring) != SIZE or not ring.startswith(MAGIC):
        return found
    places = [at for at in range(SLOTS_AT, MARKS_AT, SLOT) if ring[at] in _STATES]
    slots = {at: _Slot(*BEGINNING.unpack_from(ring, at + BEGINNING_AT)) for at in places}
    before: set[str] = set()
    places.sort(key=slots.__getitem__)
    still_open = [at for at in places if ring[at] == OPEN]
    for at in still_open:
        found.open_requests.extend(_ids(ring, slots[at]))
    shown = {*still_open[:_SHOWN_STEPS], *places[-_SHOWN_STEPS:]}
    for at in filter(shown.__contains__, places):
        ids, step = _ids(ring, slots[at]), _step(ring, at, slots[at])
        # Those that have just joined are the likeliest to have changed anything.
        step.request_ids.extend(sorted(ids, key=before.__contains__)[:_SHOWN_IDS])
        before = set(ids)
        found.steps.steps.append(step)
    for time_ns, host, gpu, largest in MARK.iter_unpack(ring[MARKS_AT:IDS_AT]):
        if time_ns > 0:
            found.steps.marks.add(
                time_unix_micro=time_ns // 1000, host_bytes=host, gpu_bytes=gpu, largest=largest
            )
    return found


def _step(ring: bytes, at: int, slot: _Slot) -> LastStep:
    phase, load, sequences, context, queued, kv_cache = LOAD.unpack_from(ring, at + LOAD_AT)
    rank, *shape = SHAPE.unpack_from(ring, at + SHAPE_AT)
    step = LastStep(
        state=_STATES[ring[at]],
        model=_text(slot.model),
        start_unix_micro=slot.start_ns // 1000,
        phase=_text(phase),
        shape=shape[:rank],
        load=None if load < 0 else load,
        sequences=sequences if sequences > 0 else None,
        context=context if context > 0 else None,
        queued=None if queued < 0 else queued,
        kv_cache_usage=kv_cache if 0 <= kv_cache <= 1 else None,
        requests=slot.requests,
        earlier_steps=slot.earlier_steps,
        largest_earlier=slot.largest_earlier,
    )
    if ring[at] in (ENDED, FAILED):
        end_ns, step.host_bytes, step.gpu_bytes = END.unpack_from(ring, at + END_AT)
        if end_ns >= slot.start_ns:
            step.micros = (end_ns - slot.start_ns) // 1000
    return step


def _ids(ring: bytes, slot: _Slot) -> list[str]:
    if HEAD.unpack_from(ring, HEAD_AT)[0] - slot.ids_start > IDS:  # Later ones have replaced them.
        return []
    at = IDS_AT + slot.ids_start % IDS
    ids = _text(ring[at : at + slot.ids_length]).split(SEPARATOR)
    return list(dict.fromkeys(filter(None, ids)))


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="ignore")
