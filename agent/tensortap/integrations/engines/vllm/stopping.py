"""Lets the agents of vLLM's child processes say goodbye before their parent kills them.

By default vLLM follows SIGTERM with SIGKILL at once, so no handler in a child has time to run,
and every normal stop would look like a crash. Only the parent knows that the kill is meant.
"""

import contextlib
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tensortap import _api
from tensortap._base.forks import reset_in_child
from tensortap.integrations.engines.vllm.patching import Feature
from tensortap.integrations.launch.imports import after_import

_KILLERS = ("vllm.v1.utils", "vllm.entrypoints.launchers.dp_supervisor")
_PATIENCE = 2.5  # a little more than an agent's shutdown may take
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid

_feature = Feature("clean_stop")
_listener: socket.socket | None = None


def attach() -> None:
    if sys.platform != "linux":
        _feature.is_unavailable("it needs Linux")
        return
    with _feature:
        if _listener is None:
            _listen()
    for name in _KILLERS:
        after_import(name, _wrap_kill)
    after_import("vllm.v1.executor.multiproc_executor", _wrap_executor)


def check_executor(worker: Any) -> None:
    with _feature:
        parallel = worker.vllm_config.parallel_config
        backends = ("distributed_executor_backend", "data_parallel_backend")
        if any(getattr(parallel, name, None) == "ray" for name in backends):
            _feature.is_unavailable("Ray kills its actors unannounced, so a stop reads as a crash")


def _wrap_kill(module: ModuleType) -> None:
    _feature.wrap(module, "kill_process_tree", before=lambda pid: dismiss([pid]))


def _wrap_executor(module: Any) -> None:
    """A rank that waits for a failed peer never sees the request to stop, and is killed too."""
    with _feature:
        executor, name = module.MultiprocExecutor, "_ensure_worker_termination"
        _feature.wrap(executor, name, before=lambda workers: dismiss(one.pid for one in workers))
        setattr(executor, name, staticmethod(getattr(executor, name)))


def dismiss(pids: Iterable[int]) -> None:
    """Have the agents of these processes and their descendants shut down, and wait for that."""
    import psutil  # vLLM depends on it.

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
                asked.append(connection)
        for connection in asked:
            with contextlib.suppress(OSError):
                connection.settimeout(max(deadline - time.monotonic(), 0))
                connection.recv(1)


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
    with _feature:
        while _listener:
            with listener.accept()[0] as connection:
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                pid, uid, _ = _CREDENTIALS.unpack(peer)
                if pid and uid == os.geteuid():  # one that could kill this process anyway
                    _api.shutdown()
                    _listener = None
                    listener.close()


def _listen_in_child() -> None:
    if _listener:
        _listener.close()
        _listen()


reset_in_child(_listen_in_child)
