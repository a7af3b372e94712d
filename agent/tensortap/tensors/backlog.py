"""Steps whose records are still on their way from a GPU."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from tensortap._base.forks import reset_in_child
from tensortap.tensors.probes.devices import Readback, gather
from tensortap.tensors.probes.record import Records


class Backlog:
    """Hands over each step's records, in order, on whichever thread finds them arrived.

    Nothing here calls CUDA. `lock` is held during a handover.
    """

    def __init__(self, forget: Callable[[], None] = lambda: None) -> None:
        """A forked child calls `forget`, since its parent will send what was handed over."""
        self._forget = forget
        self._waiting: deque[tuple[list[Readback], Callable[[Records], None]]] = deque()
        self.lock = threading.RLock()
        _backlogs.add(self)

    def add(self, readbacks: list[Readback], receive: Callable[[Records], None]) -> int:
        """Return how many steps are waiting."""
        self._waiting.append((readbacks, receive))
        return len(self._waiting)

    def poll(self) -> bool:
        """Return whether nothing is left."""
        with self.lock:
            while self._waiting and (records := gather(self._waiting[0][0])) is not None:
                self._waiting.popleft()[1](records)
            return not self._waiting

    def wait(self, deadline: float) -> bool:
        while not self.poll():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        return True

    def _after_fork(self) -> None:
        self._waiting.clear()
        self._forget()
        self.lock = threading.RLock()


def _after_fork() -> None:
    for backlog in _backlogs:
        backlog._after_fork()


_backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()
reset_in_child(_after_fork)
