"""Tells a failed allocation by its text, and reads the allocator's figures from that.

The text has them as they were at the failure, and reading it calls no CUDA. It also serves for an
error that another process or a log line has passed on.
"""

import re

from tensortap_proto.stored_pb2 import OutOfMemory

_ON_GPU = re.compile(
    r"(?:CUDA|HIP)(?: error:| failure 2:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED"
)
_ON_HOST = re.compile(
    r"^(?:[\w.]+\._Array)?MemoryError\b|std::bad_alloc|\[Errno 12\] Cannot allocate memory"
    r"|DefaultCPUAllocator: (?:can't allocate|not enough) memory",
    re.MULTILINE,
)
# ONNX Runtime's arena says the same on any device.
_IN_ARENA = re.compile(
    r"Failed to allocate memory for requested buffer of size"
    r"|Available memory of \d+ is smaller than requested bytes"
)
_SIZE = r"(\d{1,19}(?:\.\d{0,9})?) ?([KMGTPE]iB)?"
_FIGURES = {
    "requested_bytes": rf"(?:(?:[Tt]ried|Unable) to allocate|buffer of size|bytes of) {_SIZE}",
    "capacity_bytes": rf"total capaci?ty of {_SIZE}",
    "free_bytes": rf"(?:of which|Available memory of) {_SIZE}",
    "allocated_bytes": rf"{_SIZE} is allocated by PyTorch",
    "unused_bytes": rf"{_SIZE} is reserved by PyTorch but unallocated",
}
_MAX_TEXT = 4000


def in_error(summary: str, stack: str) -> OutOfMemory | None:
    """The failed allocation that an error describes, or None if it is of another kind.

    `stack` has the messages of what the error wraps. Its indented lines are source code.
    """
    said = [line for line in stack.splitlines() if not line.startswith(" ")]
    text = "\n".join([summary[:_MAX_TEXT], *(line[:_MAX_TEXT] for line in said)])
    lowered = text.lower()
    if "memory" not in lowered and "alloc" not in lowered:  # Most errors are spared the patterns.
        return None
    if _ON_GPU.search(text):
        found = OutOfMemory(source=OutOfMemory.GPU)
    elif _IN_ARENA.search(text):
        found = OutOfMemory(source=OutOfMemory.ARENA)
    elif _ON_HOST.search(text):
        found = OutOfMemory(source=OutOfMemory.HOST)
    else:
        return None
    for name, pattern in _FIGURES.items():
        if size := re.search(pattern, text):
            unit = 1024 ** ("KMGTPE".index(size[2][0]) + 1) if size[2] else 1
            setattr(found, name, min(round(float(size[1]) * unit), 2**63))
    return found
