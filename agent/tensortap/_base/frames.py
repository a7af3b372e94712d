"""The other threads' innermost frames, read in a way that neither deadlocks nor leaks."""

import gc
import operator
import sys
from types import FrameType
from typing import Any


def current_frames() -> dict[int, FrameType]:
    """As `sys._current_frames`, without the calling thread.

    Its frames would hold the result that holds them. That cycle would keep every thread's
    variables, such as a step's tensors, alive until a garbage collection.
    """
    # Not by the thread's id, which under gevent is a greenlet's.
    return {thread: one for thread, one in _read().items() if one.f_code is not _read.__code__}


def _read() -> Any:
    """No garbage collection may begin in `sys._current_frames`, and no variable hold its result.

    Python 3.11 holds its lock on the list of threads there. A finaliser can give up the GIL to a
    thread that then waits for that lock (CPython's gh-106883).
    """
    read = sys._current_frames  # noqa: TID251
    if not gc.isenabled():
        return read()
    # In one call, so that no other thread finds the collector off.
    return list(map(operator.call, (gc.disable, read, gc.enable)))[1]
