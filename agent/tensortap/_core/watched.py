"""Lets any part of the agent ask for a heartbeat."""

import threading

# The running agent's heartbeat sets this to the event that wakes it.
wanted: threading.Event | None = None


def beat_soon() -> None:
    """Ask for a heartbeat now, such as for a new digest. Requests close together share one."""
    if event := wanted:
        event.set()
