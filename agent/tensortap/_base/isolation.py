"""Keeps the agent's threads from the program's signals, and its writes from the program's files."""

import contextlib
import os
import signal
from collections.abc import Iterator

# A fault is raised on the thread that caused it, and faulthandler must still see it.
_FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")
_BLOCKED = signal.valid_signals() - {getattr(signal, name) for name in _FAULTS}


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Block signals on this thread. A thread that it starts meanwhile keeps them blocked.

    The kernel gives a signal to any thread that does not block it. So a program that blocks one,
    in order to `sigwait` for it, would otherwise be killed through a thread of ours.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class Descriptor:
    """A descriptor, and the identity of the file or socket that it was opened on.

    A daemon closes every descriptor, and the number then goes to one of the program's own files.
    So whatever stays open between calls is checked before it is written to or closed.
    """

    __slots__ = ("_opened", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self._opened: os.stat_result | None = os.fstat(number)

    @property
    def is_ours(self) -> bool:
        opened = self._opened
        try:
            return opened is not None and os.path.samestat(os.fstat(self.number), opened)
        except OSError as error:
            if error.errno is None:  # A signal handler's TimeoutError.
                raise
            return False

    def close(self) -> None:
        is_ours, self._opened = self.is_ours, None
        if is_ours:
            with contextlib.suppress(OSError):
                os.close(self.number)
