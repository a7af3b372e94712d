"""What Linux knows of a thread's time off the CPU, and of its cgroup's throttling."""

import contextlib
import functools
import os
import resource
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensortap._base.clock import now_ns
from tensortap._base.forks import reset_in_child

_THROTTLED = {"throttled_usec": 1000, "throttled_time": 1}  # of cgroup v2 and v1, to nanoseconds

_MAX_KEPT_FILES = 16

_last = threading.local()
_kept: set[int] = set()
reset_in_child(lambda: vars(_last).clear())


class ThreadTimes(NamedTuple):
    """A thread's totals at one moment."""

    thread: int  # its native id
    time_ns: int
    cpu_ns: int
    queued_ns: int  # ready to run, but with no CPU. This includes being throttled.
    sleeps: int


def own_times() -> ThreadTimes:
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    switches = usage.ru_nvcsw + usage.ru_nivcsw
    known = getattr(_last, "known", None)
    if known is None or known[0] != switches:  # A thread that kept its CPU has not queued.
        if (file := getattr(_last, "file", None)) is None:
            file = _last.file = _Schedstat(threading.get_native_id(), keep=True)
        known = _last.known = switches, file.thread, file.read()[1]
    return ThreadTimes(known[1], now_ns(), time.thread_time_ns(), known[2], usage.ru_nvcsw)


def scheduled_ns(thread: int) -> tuple[int, int]:
    """For how long one of our threads has run, and has queued. Zeros if that is not known."""
    return _Schedstat(thread, keep=False).read()


class _Schedstat:
    """Reads a thread's `schedstat`. Opening costs more than reading, so a few threads keep it open.

    It calls libc itself: Python's functions give up the GIL, and might have to wait for it.
    """

    def __init__(self, thread: int, *, keep: bool) -> None:
        self.thread, self._file, self._text = thread, -1, _libc()[1]()
        if keep and len(_kept) < _MAX_KEPT_FILES and (file := self._open()) >= 0:
            self._file = file
            _kept.add(file)
            weakref.finalize(self, _close, file, os.fstat(file)).atexit = False

    def read(self) -> tuple[int, int]:
        libc, _, start = _libc()
        file = self._file if self._file >= 0 else self._open()
        size = libc.pread(file, self._text, len(self._text), start)
        if file != self._file:
            libc.close(file)
        try:
            ran_ns, queued_ns, _ = map(int, self._text.raw[: max(size, 0)].split())
        except ValueError:
            if self._file < 0:
                return 0, 0
            self._file = -1  # The program has closed it.
            return self.read()
        return ran_ns, queued_ns

    def _open(self) -> int:
        return int(_libc()[0].open(b"/proc/self/task/%d/schedstat" % self.thread, os.O_CLOEXEC))


def _close(file: int, opened: os.stat_result) -> None:
    _kept.discard(file)
    with contextlib.suppress(OSError):
        if os.path.samestat(os.fstat(file), opened):  # Its number may be another file's by now.
            os.close(file)


@functools.cache
def _libc() -> tuple[Any, Any, Any]:
    """The library, a type of buffer, and the offset 0."""
    import ctypes

    return ctypes.PyDLL(None), ctypes.c_char * 96, ctypes.c_long(0)


def cpu_ns(thread: int) -> int:
    """Exact even while the thread runs, unlike `scheduled_ns`. 0 once it has ended."""
    try:  # This is how Linux numbers the clock. `pthread_getcpuclockid` may crash on a dead thread.
        return time.clock_gettime_ns(~thread << 3 | 6)
    except OSError:
        return 0


class Throttling:
    """The CPU limits of this process's cgroup and of those above it, in cgroup v1 or v2."""

    def __init__(self, process: Path = Path("/proc/self")) -> None:
        self._files: list[Path] = []
        with contextlib.suppress(OSError, ValueError):
            self._files = [one for one in _stat_files(process) if _throttled_ns(one) is not None]

    def total_ns(self) -> int:
        """Summed over CPUs, so no one thread has been throttled for longer."""
        return sum(_throttled_ns(file) or 0 for file in self._files)


def _stat_files(process: Path) -> Iterator[Path]:
    groups = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, point, *_, kind, _, options = line.split(" ")
        limits_cpu = kind == "cgroup2" or "cpu" in options.split(",")
        # In a container, the mount's root is often the process's own group.
        if limits_cpu and kind in groups and groups[kind].is_relative_to(root):
            inner = groups.pop(kind).relative_to(root)
            yield from (Path(point, one, "cpu.stat") for one in (inner, *inner.parents))


def _throttled_ns(file: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        for name, value in map(str.split, file.read_text().splitlines()):
            if name in _THROTTLED:
                return int(value) * _THROTTLED[name]
    return None
