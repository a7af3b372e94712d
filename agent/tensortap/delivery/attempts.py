"""One thread's attempts to send, which other threads can pause and stop.

gRPC hangs or aborts a child that is forked in the middle of a request.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Attempts:
    """`disconnect` ends the attempt in progress, from any thread."""

    def __init__(self, disconnect: Callable[[], None]) -> None:
        self._disconnect = disconnect
        self._changed = threading.Condition()
        self._pauses = 0
        self._sending = self._stopped = False

    @contextmanager
    def one(self) -> Iterator[bool]:
        """Wait out any pause, and give whether the block may send, which it may until `stop`."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or not self._pauses)
            allowed = self._sending = not self._stopped
        try:
            yield allowed
        finally:
            with self._changed:
                self._sending = False
                self._changed.notify_all()

    def pause(self) -> None:
        """Start no further attempt until `resume`."""
        with self._changed:
            self._pauses += 1

    def settle(self, deadline: float) -> None:
        """While paused, let the attempt in progress finish by `deadline`, or else end it."""
        if not self._wait(deadline - time.monotonic()):
            self._end(deadline + 1)

    def resume(self) -> None:
        with self._changed:
            self._pauses = max(self._pauses - 1, 0)
            self._changed.notify_all()

    def stop(self, deadline: float) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self._end(deadline)

    def _wait(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._sending, timeout)

    def _end(self, deadline: float) -> None:
        # Repeated, because an attempt that was just starting connects again.
        self._disconnect()
        while not self._wait(0.01) and time.monotonic() < deadline:
            self._disconnect()
