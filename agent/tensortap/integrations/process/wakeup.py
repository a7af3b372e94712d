"""Notices SIGTERM while the main thread is in native code. Linux only.

Python runs a handler only when the main thread is between two instructions, which one that waits
for a hung GPU never is. But it writes each signal's number to its wake-up descriptor at once.
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import select
import signal
import socket
import struct
import threading
from collections.abc import Callable
from signal import SIGTERM

from tensortap._base.forks import reset_in_child
from tensortap._base.guard import guard
from tensortap._base.isolation import Descriptor, signals_blocked

_CHECKING_INTERVAL = 2.0
_REOPENING_TIME = 1.0  # for a daemon to finish closing its descriptors
_STOPPING_TIME = 0.25
_DISMISSED = b"\0"
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid

_libc = ctypes.PyDLL(None)


class Listener:
    """A thread that calls `on_sigterm` when SIGTERM arrives while the handler `is_ours`.

    It reads the signal a moment late, by when the application's own handler may have dealt with
    it and put ours back. So ours is marked in the kernel, where every `signal.signal` wipes the
    mark, and only a signal that finds the mark counts.

    It has the main thread call `on_default` when it finds that the default action is back, as it is
    once an event loop has removed its handlers.
    """

    def __init__(
        self,
        *,
        is_ours: Callable[[], bool],
        on_sigterm: Callable[[], None],
        on_default: Callable[[], None],
    ) -> None:
        self._is_ours, self._on_sigterm = is_ours, on_sigterm
        self._on_default = _as_pending_call(on_default)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensortap-sigterm", daemon=True)

    def listen(self) -> None:
        """Take the wake-up descriptor, unless an event loop has it. For the main thread."""
        with contextlib.suppress(OSError):  # Out of descriptors: only the handler is left.
            channel = _open_channel()
            if self._thread.ident is None:
                self._mark(channel)
                with signals_blocked():
                    self._thread.start()
            _take_wakeups()

    def stop(self) -> None:
        self._stopped.set()
        _give_back_wakeups()
        if self._thread.is_alive():
            if _channel and _channel.writer.is_ours:
                with contextlib.suppress(OSError):
                    os.write(_channel.writer.number, _DISMISSED)
            self._thread.join(_STOPPING_TIME)

    def abandon(self) -> None:
        """In a forked child, where under gevent the thread lives on."""
        self._stopped = threading.Event()
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self._listen_once(_channel or _open_channel())
            except OSError:
                if not self._stopped.is_set():
                    self._reopen()

    def _listen_once(self, channel: "_Channel") -> None:
        message = channel.receive(_CHECKING_INTERVAL)
        if self._stopped.is_set():
            return
        if not self._is_ours():
            if message is None and signal.getsignal(SIGTERM) is signal.SIG_DFL:
                _on_main_thread(self._on_default)
            return
        if message is None and not _is_marked():
            self._mark(channel)
        elif message == SIGTERM and _is_marked():
            self._on_sigterm()

    def _mark(self, channel: "_Channel") -> None:
        action = _read_action()
        _libc.sigaddset(_mask_in(action), SIGTERM)  # It is blocked during its handler in any case.
        _libc.sigaction(SIGTERM, action, None)
        while channel.receive(0) is not None:  # These came before the mark.
            pass

    def _reopen(self) -> None:
        """The program has closed the channel, as a daemon closes every descriptor."""
        _on_main_thread(_GIVE_BACK)
        if not self._stopped.wait(_REOPENING_TIME):
            with contextlib.suppress(OSError):
                _open_channel()
                _on_main_thread(_TAKE)


def _read_action() -> "ctypes.Array[ctypes.c_char]":
    action = ctypes.create_string_buffer(256)  # more than any `struct sigaction`
    _libc.sigaction(SIGTERM, None, action)
    return action


def _mask_in(action: "ctypes.Array[ctypes.c_char]") -> object:
    return ctypes.byref(action, ctypes.sizeof(ctypes.c_void_p))  # It follows the handler.


def _is_marked() -> bool:
    return bool(_libc.sigismember(_mask_in(_read_action()), SIGTERM) == 1)


class _Channel:
    """The pair of sockets behind the wake-up descriptor.

    Python cannot check that descriptor before it writes. If a daemon closes it, a high number is
    the last to be given to a file of the program's, and the listener withdraws it long before.
    """

    def __init__(self) -> None:
        lowest = min(os.sysconf("SC_OPEN_MAX"), 1024) * 15 // 16
        reader, writer = socket.socketpair()
        with reader, writer:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            reader.setblocking(False)
            writer.setblocking(False)
            self.reader, self.writer = (
                Descriptor(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, lowest))
                for end in (reader, writer)
            )

    @property
    def is_open(self) -> bool:
        return self.reader.is_ours and self.writer.is_ours

    def receive(self, timeout: float) -> int | None:
        """Return a signal's number, 0 for any other message, or None after `timeout` seconds.

        Raises OSError once the program has closed the pair.
        """
        waiting = select.poll()
        waiting.register(self.reader.number, select.POLLIN)
        is_ready = waiting.poll(timeout * 1000)
        if not self.is_open:
            raise ConnectionAbortedError
        if not is_ready:
            return None
        borrowed = socket.socket(fileno=self.reader.number)
        try:
            message, extras, _, _ = borrowed.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
        finally:
            borrowed.detach()
        if not message:
            raise ConnectionAbortedError
        # A child that native code forked shares the pair, and its signals are not ours.
        is_own = all(_CREDENTIALS.unpack(data)[0] == os.getpid() for _, _, data in extras)
        return message[0] if is_own else 0

    def close(self) -> None:
        self.reader.close()
        self.writer.close()


# Kept between agents: an event loop may have saved the descriptor, and put it back later.
_channel: _Channel | None = None
_taken = -1  # the number that was last made the wake-up descriptor


def _open_channel() -> _Channel:
    global _channel
    if _channel is None or not _channel.is_open:
        if _channel is not None:
            _channel.close()
        _channel = _Channel()
    return _channel


def _take_wakeups() -> None:
    global _taken
    if _channel is not None and _channel.writer.is_ours:
        _replace_wakeups(_channel.writer.number)
        _taken = _channel.writer.number


def _give_back_wakeups() -> None:
    if _taken != -1:
        _replace_wakeups(-1)


def _replace_wakeups(descriptor: int) -> None:
    """Leaves an event loop's alone. On another thread than the main one this does nothing."""
    with contextlib.suppress(OSError, ValueError):
        other = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        if other not in (-1, _taken):
            signal.set_wakeup_fd(other)


@functools.cache  # Python may make the call after its listener has gone.
def _as_pending_call(function: Callable[[], None]) -> object:
    def call(_: object) -> int:
        with guard:
            function()
        return 0

    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(call)


_GIVE_BACK, _TAKE = _as_pending_call(_give_back_wakeups), _as_pending_call(_take_wakeups)


def _on_main_thread(pending_call: object) -> None:
    ctypes.pythonapi["Py_AddPendingCall"](pending_call, None)


def _part_from_parent() -> None:
    global _channel, _taken
    _give_back_wakeups()
    if _channel is not None:
        _channel.close()
    _channel, _taken = None, -1


reset_in_child(_part_from_parent)
