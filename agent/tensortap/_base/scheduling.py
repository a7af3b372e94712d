"""What Linux knows of a thread's time off the CPU, and of its cgroup's throttling."""

import contextlib
import functools
import os
import resource
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tensortap._base.clock import now_ns
from tensortap._base.forks import reset_in_child

_THROTTLED = {"throttled_usec": 1000, "throttled_time": 1}  # of cgroup v2 and v1, to nanoseconds

_last = threading.local()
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
        thread = threading.get_native_id()
        known = _last.known = switches, thread, scheduled_ns(thread)[1]
    return ThreadTimes(known[1], now_ns(), time.thread_time_ns(), known[2], usage.ru_nvcsw)


def scheduled_ns(thread: int) -> tuple[int, int]:
    """For how long one of our threads has run, and has queued. Zeros if that is not known."""
    # Python's own functions would give up the GIL three times, and might wait for it each time.
    libc, buffer = _libc()
    if (file := libc.open(b"/proc/self/task/%d/schedstat" % thread, os.O_CLOEXEC)) < 0:
        return 0, 0
    try:
        text = buffer()
        libc.read(file, text, len(text) - 1)
    finally:
        libc.close(file)
    fields = text.value.split()
    return (int(fields[0]), int(fields[1])) if len(fields) > 1 else (0, 0)


@functools.cache
def _libc() -> tuple[Any, Any]:
    import ctypes

    return ctypes.PyDLL(None), ctypes.c_char * 96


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
