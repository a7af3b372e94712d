"""Work that an engine's thread puts off, for the agent's thread to do in bulk.

Code that runs once between two steps finds cold caches, and costs several times what it does in a
loop. Whatever reads the results of such work, as an error or a flush does, calls `catch_up` first.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard

_MAX_WAITING = 1024  # Beyond it, the thread that adds work does a slice.
_SLICE = 32  # calls between two offers to give up the GIL, about half a millisecond's
_LOCK_PATIENCE = 0.25  # The lock's holder may wait for a lock of the caller's, as for logging's.


class Backlog:
    """Calls that are made later, in order and one at a time, on any thread. None is dropped."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._waiting: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._lock = threading.RLock()
        self._is_working = False  # A signal handler, or the work itself, may ask to catch up.
        self.tick_after(None)

    def tick_after(self, wake: Callable[[], None] | None) -> None:
        """`wake` asks for `tick` to be called. With None, nothing is put off."""
        self._wake, self._ticking = wake, False

    def put(self, work: Callable[..., object], *arguments: Any) -> None:
        self._waiting.append((work, arguments))
        if len(self._waiting) > _MAX_WAITING:
            self._work(_SLICE)
        if self._ticking:
            return
        if wake := self._wake:
            self._ticking = True
            wake()
        else:
            self.catch_up()

    def catch_up(self) -> None:
        """Return once all that has been put so far is done."""
        if self._waiting or self._is_working:
            self._work(len(self._waiting))

    def tick(self) -> bool:
        """Do what waits, and return whether more ticks are wanted."""
        self._ticking = False  # First, so that no thread's `put` is missed.
        if not (waiting := len(self._waiting)):
            return False
        self._ticking = True
        for done in range(0, waiting, _SLICE):
            if done:
                time.sleep(0)  # It lets the engine's thread have the GIL.
            self._work(_SLICE)
        return True

    def _work(self, most: int) -> None:
        if not self._lock.acquire(timeout=_LOCK_PATIENCE):
            return
        is_nested = self._is_working
        try:
            self._is_working = True
            for _ in range(0 if is_nested else min(most, len(self._waiting))):
                work, arguments = self._waiting.popleft()
                with guard:
                    work(*arguments)
        finally:
            self._is_working = is_nested
            self._lock.release()


backlog = Backlog()
reset_in_child(backlog.reset)
