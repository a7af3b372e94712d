"""Starts the agent's threads so that they never take the application's signals."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

# A fault is raised on the thread that caused it, and faulthandler must still see it.
_FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")
_BLOCKED = signal.valid_signals() - {getattr(signal, name) for name in _FAULTS}


@contextmanager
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
