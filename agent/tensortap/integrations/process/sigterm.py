"""Stops the agent at SIGTERM, and then lets that signal end the process as it would have.

The agent's handler is an ordinary one, which `signal.getsignal` shows. It stands in for the
default action only. An application's own handler always runs, and decides how the process ends.

A handler that is set after `init` replaces the agent's. Nothing is lost if it exits, restores the
handler that it found, or sets SIG_DFL and calls `os.kill`. Before SIG_DFL and `raise_signal` it
must call `shutdown`. A program that sets its handler only if `getsignal` gives SIG_DFL must do so
before `init`. Native code that keeps the GIL delays the signal until it returns.

A container's first process ignores a SIGTERM that it does not handle, with or without the agent.
Start such a program with `tensortap run` or an init process.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import weakref
from _thread import interrupt_main
from collections.abc import Callable
from signal import SIG_DFL, SIGTERM
from types import FrameType
from typing import Any, NoReturn

from tensortap._base.forks import around_fork
from tensortap._base.guard import guard
from tensortap._base.patch import Patch
from tensortap._core import agent as agents
from tensortap.integrations.process.exit import OVERTIME, Stop, end_within, start_thread
from tensortap.integrations.process.wakeup import Listener

SIGTERM_TIME = 2.0
_ARRIVAL_TIME = 0.25  # for the main thread to reach the handler, unless it is in native code
_LONGEST_PAUSE = 0.15  # of the main thread while nothing is spooled, since it may hold a lock
_POLL = 0.002

Handler = Callable[[int, FrameType | None], Any]

# Entered around the agent's stop, by a process whose end takes others with it.
around_stop: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

# Unlike Python's own, these work on any thread, and see the handlers of native libraries.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Sigterm:
    """The `sigterm` integration. `is_stopping` tells whether its caller is stopping the agent."""

    name = "sigterm"

    def __init__(self, stop: Stop, *, is_stopping: Callable[[], bool]) -> None:
        self._stop, self._is_stopping = stop, is_stopping
        self._pid: int | None = None  # of the process in which it is installed
        self._kill = Patch(os, "kill", self._on_kill)
        self._listener: Listener | None = None
        self._ending = _Ending(stop)
        self._forking = threading.local()
        around_fork(before=self._before_fork, in_parent=self._after_fork, in_child=self._in_child)

    def install(self) -> None:
        if os.getpid() == 1:  # The default action does nothing to a container's first process.
            return
        is_inherited, self._pid = self._pid not in (None, os.getpid()), os.getpid()
        self._kill.apply()
        if self._listener is None and sys.platform == "linux":
            self._listener = Listener(
                is_ours=self._is_standing_in,
                on_sigterm=self._ending.begin,
                on_default=self._stand_in,
            )
        found = signal.getsignal(SIGTERM)
        if not callable(found) or self._is_standing_in():
            self._stand_in()
        elif not (is_inherited or isinstance(found, ChainedHandler)):
            with contextlib.suppress(ValueError):
                signal.signal(SIGTERM, ChainedHandler(found, self._stand_in))

    def uninstall(self) -> None:
        """On another thread than the main one the handler stays, and acts as the default does."""
        if self._ending.has_begun:
            if threading.current_thread() is threading.main_thread():
                _die()  # It was let run on, and must not exit with a status of its own.
            return
        self._pid = None
        self._kill.remove()
        with contextlib.suppress(ValueError):
            found = signal.getsignal(SIGTERM)
            if self._is_standing_in():
                signal.signal(SIGTERM, SIG_DFL)
            elif isinstance(found, ChainedHandler):
                signal.signal(SIGTERM, found.__wrapped__)
        if listener := self._listener:
            self._listener = None
            listener.stop()

    def stop_agent_and_terminate(self, number: int, frame: FrameType | None) -> None:
        """The handler that stands in for the default action."""
        if not self._is_standing_in() and not self._ending.has_begun:
            return  # A handler that chains to the one before it would have skipped the default.
        if self._pid != os.getpid():
            _die()
        self._ending.begin()
        # A pause would keep anyone from finishing that stop, which ends in `uninstall`.
        if not self._is_stopping():
            self._ending.pause_main_thread()

    def _stand_in(self) -> None:
        """Take the place of the default action, if that is in force."""
        if self._pid != os.getpid():
            return
        found = signal.getsignal(SIGTERM)
        if found is SIG_DFL and not _get_action(SIGTERM):
            with contextlib.suppress(ValueError):  # Only the main thread may set handlers.
                handler = self.stop_agent_and_terminate  # a new object, which only `signal` holds
                signal.signal(SIGTERM, handler)
                # A pool's worker often begins by asking for the default action, which frees it.
                weakref.finalize(handler, self._stand_in).atexit = False
        if self._listener and self._is_standing_in():
            self._listener.listen()

    def _is_standing_in(self) -> bool:
        return getattr(signal.getsignal(SIGTERM), "__self__", None) is self

    def _on_kill(self, earlier: Callable[[int, int], None], pid: int, number: int, /) -> None:
        """A handler often ends by setting the default action and signalling its own process."""
        if number == SIGTERM and pid == os.getpid():
            with guard:
                self._stand_in()
        earlier(pid, number)

    def _before_fork(self) -> None:
        # Python forgets a signal that reaches a child before the child is ready.
        self._forking.blocked = self._is_standing_in() and (
            SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
        )

    def _after_fork(self) -> None:
        if getattr(self._forking, "blocked", False):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])

    def _in_child(self) -> None:
        if listener := self._listener:
            self._listener = None
            listener.abandon()
        self._ending = _Ending(self._stop)
        self._after_fork()


class ChainedHandler:
    """Calls the handler that the application had set before `init`.

    A server such as uvicorn ends its graceful stop by putting back the default action, which it
    found at its start, and raising the signal again. That frees the object that is installed, and
    `on_replaced` then has its chance to stand in.
    """

    def __init__(self, handler: Handler, on_replaced: Callable[[], None]) -> None:
        self.__wrapped__, self._on_replaced = handler, on_replaced

    def __repr__(self) -> str:
        return f"<tensortap's SIGTERM handler, which calls {self.__wrapped__!r}>"

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        with guard:
            if signal.getsignal(SIGTERM) is self:
                self._install_copy()  # This call would keep `self` alive.
        return self.__wrapped__(number, frame)

    def _install_copy(self) -> None:
        copy = ChainedHandler(self.__wrapped__, self._on_replaced)
        weakref.finalize(copy, self._on_replaced).atexit = False
        signal.signal(SIGTERM, copy)


class _Ending:
    """Stops the agent on a thread of its own, and then ends the process.

    The main thread is paused in the handler meanwhile, so that the application does no more than
    it would have. But the signal may have found it holding a lock that the agent needs. So if
    spooling makes no headway, it runs on for a moment, is paused again, and spooling is repeated.
    """

    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self._once = threading.Lock()
        self._is_paused = self._is_spooled = False
        self._resumptions = 0

    @property
    def has_begun(self) -> bool:
        return self._once.locked()

    def begin(self) -> None:
        if self._once.acquire(blocking=False):
            end_within(SIGTERM_TIME, _die)
            if not start_thread(self._run):
                _die()

    def pause_main_thread(self) -> None:
        if self._is_paused:  # A second signal has interrupted the pause.
            return
        self._is_paused = True
        try:
            if _wait_for(lambda: self._is_spooled, _LONGEST_PAUSE):
                time.sleep(SIGTERM_TIME + OVERTIME)
                _die()
        except AssertionError:  # gevent's event loop refuses to sleep. It runs our thread instead.
            return
        except BaseException:  # noqa: BLE001 - another handler's exception must not save the process
            _die()
        self._resumptions += 1
        self._is_paused = False
        start_thread(_signal_again)

    def _run(self) -> None:
        deadline = time.monotonic() + SIGTERM_TIME
        try:
            with guard:
                self._spool(deadline - SIGTERM_TIME / 4)
            self._is_spooled = True
            with guard, around_stop():
                self._stop(deadline - time.monotonic())
        finally:
            _die()

    def _spool(self, deadline: float) -> None:
        while (agent := agents.running) and time.monotonic() < deadline:
            _wait_for(lambda: self._is_paused, _ARRIVAL_TIME)
            before = self._resumptions
            agent.spool(deadline)
            if self._resumptions == before:
                return


def _signal_again() -> None:
    time.sleep(_POLL / 4)  # The handler must have returned.
    interrupt_main(SIGTERM)


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls, since a signal handler can take no lock."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL)
    return True


def _die() -> NoReturn:
    _set_action(SIGTERM, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
    signal.raise_signal(SIGTERM)
    raise SystemExit(128 + SIGTERM)
