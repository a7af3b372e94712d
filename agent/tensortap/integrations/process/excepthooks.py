"""Reports the exceptions that nothing caught: in the main thread, other threads and asyncio."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tensortap._base.guard import guard
from tensortap._base.patch import Patch
from tensortap._base.records import Severity
from tensortap._core import agent as _agent
from tensortap.logs import config
from tensortap.logs.emit import ONLY_COLLECTOR, crossing, emit, of_frame
from tensortap_proto import attributes as names

_HOOK_PATIENCE = 1.0
_NOT_ERRORS = (KeyboardInterrupt, SystemExit)

_patches: list[Patch] = []


def install() -> None:
    """Hook in before whatever hooks there are. Call this once the agent's own exit is arranged."""
    if _patches:
        return
    import asyncio

    _patches.append(Patch(sys, "excepthook", _in_main_thread))
    _patches.append(Patch(threading, "excepthook", _in_thread))
    # The class, so that loops made later and loops with a handler of their own are covered.
    for loop in (asyncio.BaseEventLoop, getattr(sys.modules.get("uvloop"), "Loop", None)):
        if loop is not None:
            _patches.append(Patch(loop, "call_exception_handler", _in_loop))
    for patch in _patches:
        patch.apply()
    atexit.register(_report_forgotten_tasks)
    _watch_process()
    _watch_forks()


def uninstall() -> None:
    """Restore the earlier hooks, except where someone has chained onto ours."""
    atexit.unregister(_report_forgotten_tasks)
    while _patches:
        _patches.pop().remove()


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


def _watch_process() -> None:
    """A child of multiprocessing never calls `sys.excepthook`: it prints its exception itself."""
    util = sys.modules.get("multiprocessing.util")
    if not _patches or util is None or util.process.parent_process() is None:
        return
    # Up to Python 3.12.3 the finalisers, which stop the agent, run before that. Later, after.
    util.Finalize(None, lambda: _report(sys.exception(), Severity.FATAL, "main"), exitpriority=100)
    if _printing not in _patches:
        _patches.append(_printing)
        _printing.apply()


def _in_print_exc(earlier: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    if sys._getframe(2).f_globals.get("__name__") == "multiprocessing.process":
        _report(sys.exception(), Severity.FATAL, "main")
    earlier(*arguments, **keywords)


_printing = Patch(traceback, "print_exc", _in_print_exc)


@functools.cache
def _watch_forks() -> None:
    def in_child() -> None:
        # Not at once: multiprocessing has yet to forget its parent's finalisers.
        if util := sys.modules.get("multiprocessing.util"):
            _watch_when_started(util)

    os.register_at_fork(after_in_child=in_child)


@functools.cache
def _watch_when_started(util: ModuleType) -> None:
    util.register_after_fork(_watch_process, lambda watch: watch())


def _report(error: object, severity: Severity, place: str) -> bool:
    with guard:
        if _agent.running is None or not isinstance(error, BaseException) or _is_exit(error):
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
    """An application's hook may end the process with `os._exit`, which skips our flush at exit."""
    if agent := _agent.running:
        with guard:
            agent.storm.release()
            agent.pipeline.flush(time.monotonic() + _HOOK_PATIENCE)
