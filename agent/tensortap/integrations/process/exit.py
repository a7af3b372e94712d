"""Stops the agent when the process ends in a way that skips `atexit`: SIGTERM, `os._exit`, `exec`.

An application's SIGTERM handler is never wrapped. Ours stands in only for the default action, and
`signal.signal` and `signal.getsignal` show it as SIG_DFL. So a handler that chains to the previous
one does what it did before, and one that restores the default and signals itself, as uvicorn's
does, still delivers everything.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import os
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from tensortap._base.guard import guard
from tensortap._base.patch import Patch

_SIGTERM_TIME, _EXIT_TIME = 2.0, 1.0
_HOLDING_TIME = 0.25  # for the main thread to get out of the agent's code
_OVERTIME = 0.25  # after which the process ends, whatever its shutdown waits for
_SIGNALLED, _DISMISSED = bytes([signal.SIGTERM]), b"\0"
_CREDENTIALS = struct.Struct("iII")
_KNOWS_SENDER = hasattr(socket, "SO_PASSCRED")
# These run the application's code for any length of time, with no lock held.
_WRAPPERS = ("tensortap.profiler.decorators", "tensortap.integrations", "tensortap._base.patch")

_set_handler, _get_handler = _signal.signal, _signal.getsignal
# Unlike Python's own, these work on any thread, and see the handlers of native libraries.
_get_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _Watcher:
    """A thread that stops the agent at SIGTERM, and then ends the process by that signal.

    Python runs a handler only when the main thread is between two instructions, which one that
    waits for a hung GPU never is. So the thread is also woken through the wake-up descriptor.
    """

    def __init__(self, stop: Callable[[float], object]) -> None:
        self.stop, self.pid = stop, os.getpid()
        self.ending = self.main_is_held = False
        self.thread = threading.Thread(target=self._run, name="tensortap-sigterm", daemon=True)

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # A daemon closes every descriptor.
            while (message := _receive()) != _SIGNALLED or not self._is_for_us():
                if message == _DISMISSED:
                    return
            self.ending = True
            _end_within(_SIGTERM_TIME, _die)
            began = time.monotonic()
            while not self.main_is_held and time.monotonic() < began + _HOLDING_TIME:
                time.sleep(0.002)
            with guard:
                self.stop(began + _SIGTERM_TIME - time.monotonic())
            _die()

    def _is_for_us(self) -> bool:
        """An event loop may put our descriptor back after the application has set a handler."""
        return self.ending or _get_handler(signal.SIGTERM) is _on_sigterm


_watcher: _Watcher | None = None
_patches: list[Patch] = []
# Never closed, because only the main thread can take back a wake-up descriptor.
_sockets: tuple[socket.socket, socket.socket] | None = None
_forking = threading.local()


def install(
    *, stop: Callable[[float], object], before_exec: Callable[[float], Callable[[], None]]
) -> None:
    """Both take a timeout. `before_exec` returns what to call if the exec fails."""
    global _watcher, _sockets

    def exit_now(earlier: Callable[[int], NoReturn], status: int) -> NoReturn:
        try:
            _end_within(_EXIT_TIME, lambda: earlier(status))
            stop(_EXIT_TIME)
        finally:
            earlier(status)

    def execute(earlier: Callable[..., NoReturn], path: Any, *more: Any, **keywords: Any) -> None:
        if not (isinstance(path, int) or os.access(path, os.X_OK)):  # execvp tries each directory.
            earlier(path, *more, **keywords)
        carry_on = before_exec(_EXIT_TIME)
        try:
            earlier(path, *more, **keywords)
        finally:
            carry_on()

    if not _patches:
        _patches.append(Patch(os, "_exit", exit_now))
        _patches.extend(Patch(os, name, execute) for name in ("execv", "execve"))
        _patches.append(Patch(_signal, "signal", _set_for_application))
        _patches.append(Patch(_signal, "getsignal", lambda get, number: _disguised(get(number))))
        for patch in _patches:
            patch.apply()
        for wrapper in (os._exit, os.execv, os.execve):
            wrapper.__module__ = "os"  # Where pickle must look for it.
    # The default action does nothing to a container's first process.
    if _watcher is None and os.getpid() != 1:
        if _sockets is None:
            _sockets = socket.socketpair(type=socket.SOCK_DGRAM)
            _sockets[0].setblocking(True)
            _sockets[1].setblocking(False)
            if _KNOWS_SENDER:
                _sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        watcher = _Watcher(stop)
        watcher.thread.start()
        _watcher = watcher
    with contextlib.suppress(ValueError):  # Only the main thread may set handlers.
        _stand_in()


def uninstall() -> None:
    """On another thread than the main one the handler stays, and acts as the default does."""
    global _watcher
    watcher = _watcher
    if watcher is not None and watcher.ending:
        return
    _watcher = None
    while _patches:
        _patches.pop().remove()
    with contextlib.suppress(ValueError):
        _give_back_wakeups()
        if _get_handler(signal.SIGTERM) is _on_sigterm:
            _set_handler(signal.SIGTERM, _signal.SIG_DFL)
    if watcher is not None and _send(_DISMISSED):
        watcher.thread.join(_HOLDING_TIME)


def _end_within(seconds: float, end: Callable[[], object]) -> None:
    """A watchdog strikes when things hang, and a shutdown may wait for the same lock or disk."""

    def run() -> None:
        time.sleep(seconds + _OVERTIME)
        end()

    # Unlike threading's, this takes no lock. A process that is out of threads goes on without.
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(run, ())


def _stand_in() -> None:
    if _watcher is None:
        return
    handler = _get_handler(signal.SIGTERM)
    if handler is _on_sigterm or (handler == _signal.SIG_DFL and not _get_action(signal.SIGTERM)):
        _set_handler(signal.SIGTERM, _on_sigterm)
        if _sockets and _KNOWS_SENDER:
            own = _sockets[1].fileno()
            if (other := signal.set_wakeup_fd(own, warn_on_full_buffer=False)) not in (-1, own):
                with contextlib.suppress(OSError):  # An event loop's, which may be closed.
                    signal.set_wakeup_fd(other)


def _give_back_wakeups() -> None:
    if _sockets and (other := signal.set_wakeup_fd(-1)) not in (-1, _sockets[1].fileno()):
        with contextlib.suppress(OSError):
            signal.set_wakeup_fd(other)


def _set_for_application(earlier: Callable[..., Any], number: int, handler: Any) -> Any:
    if number != signal.SIGTERM:
        return earlier(number, handler)
    if _get_handler(number) is _on_sigterm:
        _give_back_wakeups()
    try:
        return _disguised(earlier(number, handler))
    finally:
        with contextlib.suppress(ValueError):
            _stand_in()


def _disguised(handler: object) -> object:
    return _signal.SIG_DFL if handler is _on_sigterm else handler


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    """Hold the main thread, so that the application does no more than it would have."""
    watcher = _watcher
    if watcher is None or watcher.pid != os.getpid():
        _die()
    watcher.ending = True
    if not _send(_SIGNALLED):
        _die()
    if watcher.main_is_held:
        return
    inside = _outermost_own_frame(frame)
    if inside is None:
        _hold(watcher)

    # It may hold a lock that the shutdown needs, so it runs on until it leaves the agent's code.
    def on_call_or_return(current: FrameType, event: str, argument: object) -> None:
        if event == "return" and current is inside:
            _hold(watcher)

    sys.setprofile(on_call_or_return)


def _outermost_own_frame(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if type(module) is str and module.startswith("tensortap."):
            found = found if module.startswith(_WRAPPERS) else frame
        frame = frame.f_back
    return found


def _hold(watcher: _Watcher) -> NoReturn:
    watcher.main_is_held = True
    try:
        time.sleep(_SIGTERM_TIME + _OVERTIME)
    finally:
        _die()


def _die() -> NoReturn:
    _set_action(signal.SIGTERM, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    signal.raise_signal(signal.SIGTERM)
    raise SystemExit(128 + signal.SIGTERM)


def _send(message: bytes) -> bool:
    with contextlib.suppress(OSError):
        return _sockets is not None and _sockets[1].send(message) > 0
    return False


def _receive() -> bytes | None:
    """A child that native code forked still has our descriptor, and its signals are not ours."""
    if _sockets is None:
        return _DISMISSED
    message, extras, _, _ = _sockets[0].recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
    if any(_CREDENTIALS.unpack(extra)[0] != os.getpid() for _, _, extra in extras):
        return None
    return message or _DISMISSED


def _before_fork() -> None:
    # Python forgets a signal that reaches a child before the child is ready.
    _forking.blocked = _get_handler(signal.SIGTERM) is _on_sigterm and (
        signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    )


def _after_fork() -> None:
    if getattr(_forking, "blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _after_fork_in_child() -> None:
    global _watcher, _sockets
    _give_back_wakeups()
    for each in _sockets or ():
        with contextlib.suppress(OSError):
            each.close()
    _watcher = _sockets = None
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
