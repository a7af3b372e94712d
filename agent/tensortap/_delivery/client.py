"""Sends batches to one OTLP receiver from one thread, and never during a fork.

gRPC hangs or aborts a child that is forked in the middle of a request, or while a channel closes.
This is for the whole process, since an agent also sends while it starts and stops.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard

_FORK_PATIENCE = 0.0  # for attempts to finish by themselves
_ENDING_TIME = 1.0  # after that

_changed = threading.Condition()
_forking: set[int] = set()  # threads
_busy: list["ForkBarrier"] = []  # once for each thread that is in its transport


class ForkBarrier:
    """One thread's. `disconnect` ends the attempt in progress, from any thread."""

    def __init__(self, disconnect: Callable[[], None]) -> None:
        self._disconnect = disconnect
        self._stopped = False

    @contextmanager
    def one(self) -> Iterator[bool]:
        """Wait out any fork, and give whether the block may send, which it may until `stop`."""
        with _changed:
            _changed.wait_for(lambda: not _forking)
            allowed = not self._stopped
            _busy.append(self)
        try:
            yield allowed
        finally:
            self._leave()

    def stop(self, deadline: float) -> None:
        """End the attempt in progress. An idle connection is for its own thread to close."""
        self._stopped = True
        self._end(deadline)

    def _end(self, deadline: float) -> None:
        # Repeated, because an attempt that was just starting connects again.
        while self._join():
            try:
                self._disconnect()
            finally:
                self._leave()
            with _changed:
                _changed.wait_for(lambda: self not in _busy, 0.01)
            if time.monotonic() >= deadline:
                return

    def _join(self) -> bool:
        """Only during an attempt, for which any fork is still waiting."""
        with _changed:
            if is_busy := self in _busy:
                _busy.append(self)
            return is_busy

    def _leave(self) -> None:
        with _changed:
            if self in _busy:  # In a child that this thread forked, it is not.
                _busy.remove(self)
            _changed.notify_all()


def _before_fork() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.wait_for(lambda: not _busy, _FORK_PATIENCE)
        late = set(_busy)
    deadline = time.monotonic() + _ENDING_TIME
    for attempts in late:
        with guard:
            attempts._end(deadline)


def _after_fork_in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _busy.clear()


reset_in_child(_after_fork_in_child)
