"""Reports the exceptions that nothing caught: in threads, asyncio and multiprocessing.

A hook that is set after `init` has to call the one that it replaced. A uvloop that is imported
after `init` is covered only through the captured `asyncio` logger.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from tensortap._base.guard import guard
from tensortap._base.patch import Patch
from tensortap._base.records import Severity
from tensortap._core import agent as agents
from tensortap.integrations import Hook, Patching
from tensortap.integrations.process import is_spawned
from tensortap.integrations.process.exit import EXIT_TIME, Stop
from tensortap.logs import config
from tensortap.logs.emit import ONLY_COLLECTOR, crossing, emit, of_frame
from tensortap_proto import attributes as names

_NOT_ERRORS = (KeyboardInterrupt, SystemExit)


class Excepthook(Patching):
    """Reports the exception that ends the main thread."""

    def __init__(self) -> None:
        super().__init__("excepthook", lambda: [(sys, "excepthook", _in_main_thread)])


class Threading(Patching):
    """Reports the exception that ends any other thread."""

    def __init__(self) -> None:
        super().__init__("threading", lambda: [(threading, "excepthook", _in_thread)])


class Asyncio(Patching):
    """Reports what reaches an event loop's exception handler, and failed tasks left at exit."""

    def __init__(self) -> None:
        super().__init__("asyncio", self._list_hooks)

    def uninstall(self) -> None:
        atexit.unregister(_report_forgotten_tasks)
        super().uninstall()

    def _list_hooks(self) -> Iterator[Hook]:
        import asyncio

        atexit.register(_report_forgotten_tasks)
        # The class, so that loops made later and loops with a handler of their own are covered.
        for loop in (asyncio.BaseEventLoop, getattr(sys.modules.get("uvloop"), "Loop", None)):
            if loop is not None:
                yield loop, "call_exception_handler", _in_loop


class Multiprocessing:
    """In a child of `multiprocessing`, reports the exception that ends it, and stops the agent.

    Such a child prints its exception itself, with no `sys.excepthook`, and may skip `atexit`.
    """

    name = "multiprocessing"

    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self._printing = Patch(traceback, "print_exc", _in_print_exc)
        self._installed = self._follows_forks = False
        self._finalised_in: int | None = None  # the process whose finalisers have been added

    def install(self) -> None:
        self._installed = True
        if is_spawned():  # It may not have imported `multiprocessing` yet.
            self._printing.apply()
        if (util := sys.modules.get("multiprocessing.util")) is None:
            return
        if not self._follows_forks:
            # Later than any fork hook, a new child forgets the finalisers made so far.
            self._follows_forks = True
            util.register_after_fork(self, Multiprocessing._add_finalisers)
        if self._finalised_in != os.getpid():
            self._add_finalisers()
        elif util.process.parent_process() is not None:
            self._printing.apply()

    def uninstall(self) -> None:
        self._installed = False
        self._printing.remove()

    def _add_finalisers(self) -> None:
        util = sys.modules["multiprocessing.util"]
        if not self._installed or util.process.parent_process() is None:
            return
        self._finalised_in = os.getpid()
        self._printing.apply()
        util.Finalize(None, self._report_handled, exitpriority=100)
        util.Finalize(None, self._end, exitpriority=-100)

    def _report_handled(self) -> None:
        """Up to Python 3.12.3 the finalisers run before the exception is printed. Later, after."""
        if self._installed:
            _report(sys.exception(), Severity.FATAL, "main")

    def _end(self) -> None:
        if self._installed:
            self._stop(2 * EXIT_TIME)


def _in_main_thread(earlier: Callable[..., Any], kind: type, error: object, trace: object) -> None:
    if _report(error, Severity.FATAL, "main") and earlier is not sys.__excepthook__:
        _deliver()
    earlier(kind, error, trace)


def _in_thread(earlier: Callable[..., Any], details: threading.ExceptHookArgs) -> None:
    if _report(details.exc_value, Severity.ERROR, "thread") and (
        earlier is not threading.__excepthook__
    ):
        _deliver()
    earlier(details)


def _in_loop(earlier: Callable[..., Any], loop: object, context: dict[str, Any]) -> None:
    muted = crossing.muted
    if _report(context.get("exception"), Severity.ERROR, "asyncio"):
        crossing.muted = "asyncio"  # The default handler is about to log the same.
    try:
        earlier(loop, context)
    finally:
        crossing.muted = muted


def _report_forgotten_tasks() -> None:
    """asyncio complains of a task when it is freed, which may be after the agent has stopped."""
    with guard:
        module = sys.modules["asyncio.tasks"]
        # Not `all_tasks`, which leaves out those that are done. Python 3.12 renamed the set.
        for task in list(getattr(module, "_scheduled_tasks", getattr(module, "_all_tasks", ()))):
            if getattr(task, "_log_traceback", False):
                _report(task._exception, Severity.ERROR, "asyncio")


def _in_print_exc(earlier: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
    with guard:
        error = sys.exception()
        runs_the_child = sys.modules["multiprocessing.process"].BaseProcess._bootstrap.__code__
        if (
            error is not None
            and (trace := error.__traceback__)
            and trace.tb_frame.f_code is runs_the_child
        ):
            _report(error, Severity.FATAL, "main")
    earlier(*arguments, **keywords)


def _report(error: object, severity: Severity, place: str) -> bool:
    with guard:
        if agents.running is None or not isinstance(error, BaseException) or _is_exit(error):
            return False
        attributes = {names.ERROR_UNCAUGHT: place, names.THREAD: threading.current_thread().name}
        location = None
        for frame, line in traceback.walk_tb(error.__traceback__):
            location = of_frame(frame)._replace(line=line or 0)
        # Only to the collector: the earlier hook prints it.
        emit(config.category(None), ONLY_COLLECTOR, severity, None, attributes, location, error)
        return True
    return False


def _is_exit(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_exit, error.exceptions))
    return isinstance(error, _NOT_ERRORS)


def _deliver() -> None:
    """An application's hook may kill the process, which skips our flush at exit."""
    if agent := agents.running:
        with guard:
            agent.recorder.errors.limiter.release()
            agent.pipeline.flush(time.monotonic() + EXIT_TIME)
