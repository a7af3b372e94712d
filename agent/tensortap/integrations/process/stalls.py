"""The hooks that time garbage collection, and compilation by Dynamo and Triton."""

import contextlib
import functools
import gc
import operator
import sys
import threading
import time
from collections.abc import Callable
from itertools import repeat
from typing import Any

from tensortap._base.guard import guard
from tensortap._base.patch import Patches
from tensortap._core.stalls import monitor


class GarbageCollection:
    """Adds a callback to `gc.callbacks`."""

    name = "gc"

    def __init__(self) -> None:
        self._callback = _timing_callback(monitor.collections.append)

    def install(self) -> None:
        if self._callback not in gc.callbacks:
            gc.callbacks.append(self._callback)

    def uninstall(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)


def _timing_callback(record: Callable[[tuple[int, int, int]], None]) -> Callable[[str, Any], Any]:
    """A callback that records each collection's thread, end and CPU time, and runs no Python.

    Python code here would run the handlers of the signals that came during the collection, and the
    collector would swallow their exceptions, such as KeyboardInterrupt. Dynamo would try to
    compile it too. So the phase is looked up as a property, which advances an iterator.
    """
    began = [sys.maxsize]  # so that a collection that is under way has no length
    cpu_times = iter(time.thread_time_ns, None)
    ends = iter(time.monotonic_ns, None)
    lengths = map(operator.sub, cpu_times, map(began.__getitem__, repeat(0)))
    collections = zip(iter(threading.get_native_id, None), ends, lengths, strict=False)

    class Phases:
        start = property(functools.partial(next, map(began.__setitem__, repeat(0), cpu_times)))
        stop = property(functools.partial(next, map(record, collections)))

    return functools.partial(getattr, Phases())


class Compilation:
    """Wraps the compilers that the program has imported, and looks for more as steps begin.

    It leaves their lists of hooks alone: `torch.compiler.reset` clears Dynamo's, and Triton has
    room for one, which vLLM uses.
    """

    name = "compilation"

    def __init__(self) -> None:
        self._patches = Patches()
        self._lock = threading.Lock()
        self._missing: dict[str, Callable[[Any], None]] = {}
        self._is_installed = False
        self._dynamo_thread: int | None = None

    def install(self) -> None:
        self._lock = threading.Lock()  # A forked child may have inherited it held.
        if not self._is_installed:
            self._is_installed = True
            self._missing = {
                "torch._dynamo.callback": self._hook_dynamo,
                "triton.runtime.jit": self._hook_triton,
            }
            monitor.find_compilers = self._find
            self._find()

    def uninstall(self) -> None:
        self._is_installed, self._missing = False, {}
        self._patches.remove()

    def _find(self) -> None:
        for name in self._missing:
            module = sys.modules.get(name)
            if module is None or getattr(module.__spec__, "_initializing", False):
                continue
            if self._lock.acquire(blocking=False):
                try:
                    hook = self._missing.get(name)
                    self._missing = {key: one for key, one in self._missing.items() if key != name}
                    with guard, contextlib.suppress(AttributeError):  # The names are private.
                        if hook:
                            hook(module)
                finally:
                    self._lock.release()

    def _hook_dynamo(self, module: Any) -> None:
        self._patches.add(module.callback_handler, "run_end_callbacks", self._dynamo_ends)
        self._patches.add(module.callback_handler, "run_start_callbacks", self._dynamo_starts)

    def _hook_triton(self, module: Any) -> None:
        self._patches.add(module.JITFunction, "_do_compile", _compile)

    def _dynamo_starts(self, earlier: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        self._dynamo_thread = monitor.begin_compiling()
        return earlier(*arguments, **named)

    def _dynamo_ends(self, earlier: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        thread, self._dynamo_thread = self._dynamo_thread, None
        monitor.end_compiling(thread)
        return earlier(*arguments, **named)


def _compile(earlier: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    thread = monitor.begin_compiling()
    try:
        return earlier(*arguments, **named)
    finally:
        monitor.end_compiling(thread)
