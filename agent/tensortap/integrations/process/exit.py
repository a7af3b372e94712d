"""Stops the agent when the process exits: normally, by `os._exit` or by an `exec`."""

import _thread
import atexit
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

from tensortap._base.guard import guard
from tensortap._base.isolation import signals_blocked
from tensortap._core import agent as agents
from tensortap.integrations import Hook, Patching

# Stops the agent within so many seconds, and waits for no receiver that is unlikely to answer.
Stop: TypeAlias = Callable[[float], object]

EXIT_TIME = 1.0
OVERTIME = 0.25  # after which the process ends, whatever its shutdown waits for


class AtExit:
    """Shuts down at a normal exit.

    It registers when it is made, at import, and so runs after the exit handlers that the
    application registers later, even before `init`.
    """

    name = "atexit"

    def __init__(self, shutdown: Callable[[], object]) -> None:
        self._shutdown, self._installed = shutdown, False
        atexit.register(self._run)

    def install(self) -> None:
        self._installed = True

    def uninstall(self) -> None:
        self._installed = False

    def _run(self) -> None:
        if self._installed:
            self._shutdown()


class OsExit(Patching):
    """Stops the agent before `os._exit`, which skips `atexit`."""

    def __init__(self, stop: Stop) -> None:
        super().__init__("os_exit", lambda: [(os, "_exit", self._exit)])
        self._stop = stop

    def _exit(self, earlier: Callable[[int], NoReturn], status: int) -> NoReturn:
        try:
            end_within(EXIT_TIME, lambda: earlier(status))
            self._stop(EXIT_TIME)
        finally:
            earlier(status)


class Exec(Patching):
    """Delivers or spools what waits before an `exec`. The agent runs on, since that may fail."""

    def __init__(self) -> None:
        super().__init__("exec", self._list_hooks)

    def _list_hooks(self) -> Iterator[Hook]:
        for name in ("execv", "execve"):  # The other forms call these.
            yield os, name, _execute


def _execute(earlier: Callable[..., NoReturn], path: Any, *more: Any, **keywords: Any) -> None:
    from tensortap._delivery.spool import crash

    agent = agents.running
    can_run = isinstance(path, int) or os.access(path, os.X_OK)  # execvp tries each directory.
    if agent is None or agent.pid != os.getpid() or not can_run:
        earlier(path, *more, **keywords)
    with guard:
        deadline = time.monotonic() + EXIT_TIME
        if agent.services.should_only_spool() or not agent.flush(deadline - OVERTIME):
            agent.spool(deadline)
        crash.expect_end(True)
    try:
        earlier(path, *more, **keywords)
    finally:
        crash.expect_end(False)


def end_within(seconds: float, end: Callable[[], object]) -> None:
    """Call `end` on another thread once `seconds` and OVERTIME have passed.

    A program is often told to exit because it hangs, and our shutdown may hang on the same thing.
    """

    def run() -> None:
        time.sleep(seconds + OVERTIME)
        end()

    start_thread(run)


def start_thread(run: Callable[[], object]) -> bool:
    """Unlike `threading`, this takes no lock. Returns False if the process is out of threads."""
    with contextlib.suppress(RuntimeError), signals_blocked():
        _thread.start_new_thread(run, ())
        return True
    return False
