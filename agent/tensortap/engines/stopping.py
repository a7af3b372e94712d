"""Lets the agents of an engine's child processes say goodbye before their parent kills them.

An engine may follow SIGTERM with SIGKILL at once. No handler in a child then has time to run,
and every normal stop would look like a crash. Only the parent knows that the kill is meant.
"""

import contextlib
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensortap._api import shutdown
from tensortap._base.forks import start_in_child
from tensortap._base.guard import guard
from tensortap._core import agent
from tensortap._delivery.spool.crash import note_child_exit
from tensortap.engines.engine import Feature

_PATIENCE = 2.5  # a little more than an agent's shutdown may take
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid

_listener: socket.socket | None = None
_spool: Path | None = None  # kept, since a parent may stop its own agent before its children's


def listen(feature: Feature) -> bool:
    """Wait for `dismiss` here and in forked children. Return whether this system allows that."""
    global _spool
    if sys.platform != "linux":
        feature.is_unavailable("it needs Linux")
        return False
    with feature:
        if agent.running and (root := agent.running.settings.spool_root):
            _spool = root.path
        if _listener is None:
            _listen()
    return True


def dismiss(pids: Iterable[int]) -> None:
    """Have the agents of these processes and their descendants shut down, and wait for that."""
    with dismissing(pids):
        pass


@contextlib.contextmanager
def dismissing(pids: Iterable[int]) -> Iterator[None]:
    """The same, but it waits only on leaving."""
    import psutil  # The engines depend on it.

    family = list(pids)
    for pid in tuple(family):
        with contextlib.suppress(psutil.Error):
            family += (child.pid for child in psutil.Process(pid).children(recursive=True))
    deadline, asked = time.monotonic() + _PATIENCE, []
    with contextlib.ExitStack() as connections:
        for pid in family:
            connection = connections.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            if connection.connect_ex(_address(pid)) == 0:
                asked.append((pid, connection))
        yield
        for pid, connection in asked:
            if not _has_ended(connection, deadline) and _spool:
                note_child_exit(_spool, pid, 0)  # Native code may hold its GIL until the kill.


def _has_ended(connection: socket.socket, deadline: float) -> bool:
    """Whether the agent has stopped, or its process has died of something else."""
    try:
        connection.settimeout(max(deadline - time.monotonic(), 0))
        connection.recv(1)
    except OSError as error:
        return not isinstance(error, TimeoutError | BlockingIOError)
    return True


def _address(pid: int) -> str:
    """Abstract, so that no file outlives the process. Containers may share a network, not pids."""
    return f"\0tensortap-{os.stat('/proc/self/ns/pid').st_ino}-{pid}"


def _listen() -> None:
    global _listener
    _listener = socket.socket(socket.AF_UNIX)
    _listener.bind(_address(os.getpid()))
    _listener.listen()
    threading.Thread(target=_serve, args=[_listener], name="tensortap-stop", daemon=True).start()


def _serve(listener: socket.socket) -> None:
    global _listener
    with guard:
        while _listener:
            with listener.accept()[0] as connection:
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                pid, uid, _ = _CREDENTIALS.unpack(peer)
                if pid and uid == os.geteuid():  # one that could kill this process anyway
                    shutdown()
                    _listener = None
                    listener.close()


def _listen_in_child() -> None:
    if _listener:
        _listener.close()
        _listen()


start_in_child(_listen_in_child)
