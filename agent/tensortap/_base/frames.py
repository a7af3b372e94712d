"""Every thread's innermost frame, read in a way that cannot deadlock the interpreter."""

import gc
import operator
import sys
from types import FrameType


def current_frames() -> dict[int, FrameType]:
    """As `sys._current_frames`, within which no garbage collection may begin.

    Python 3.11 holds its lock on the list of threads there. A finaliser can give up the GIL to a
    thread that then waits for that lock (CPython's gh-106883).
    """
    read = sys._current_frames  # noqa: TID251
    if not gc.isenabled():
        return read()
    # In one call, so that no other thread finds the collector off.
    _, frames, _ = map(operator.call, (gc.disable, read, gc.enable))
    return frames  # type: ignore[return-value]
