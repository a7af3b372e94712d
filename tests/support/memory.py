"""Whether the agent has let go of an object."""

import gc
import time


def is_freed(reference, *, collect=True):
    """An agent's thread may be looking at it for a moment, such as to build a heartbeat."""
    deadline = time.monotonic() + 10
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
        if collect:
            gc.collect()
    return reference() is None
