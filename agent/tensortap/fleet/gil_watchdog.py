"""Starts `gil_reporter` in a process of its own once no thread has had the GIL for some seconds.

A thread keeps re-arming a POSIX timer, whose action is libc's `system` and so needs no GIL. While
the worker is sound there is no other process. The timer also fires as a stopped worker resumes.
Until its shell has forked, the worker ignores SIGINT and SIGQUIT. It then gets a SIGCHLD, and an
`os.wait()` may return that shell.

faulthandler would not do. A process has one of its timers, which the program may use, and it reads
stacks without the GIL, which can crash a worker whose threads start to run just then.

It needs Linux, a /proc that counts context switches, /bin/sh, glibc 2.29 or later and a
`sys.executable` that is Python. Like any orphan, an ended reporter stays a zombie in a container
whose first process reaps none.
"""

import contextlib
import ctypes
import os
import pickle
import re
import shlex
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tensortap_proto
from tensortap._base import clock, memory, redaction
from tensortap._base.frames import current_frames
from tensortap._base.guard import guard
from tensortap._base.isolation import Descriptor, signals_blocked
from tensortap._core.models import registry
from tensortap._delivery.destination import Destination
from tensortap.fleet import stacks
from tensortap_proto.fleet_pb2 import Hang, Heartbeat

# Files in memory, which the reporter opens through /proc. So no token reaches a disk.
PULSE, HANG = FILES = ("tensortap-pulse", "tensortap-hang")
_SIGEV_THREAD = 2
_MAX_HANG = 1 << 20
_SOONEST, _LATEST = 1.5, 15.0  # seconds. Any later, and the worker would seem to have vanished.
_HABIT, _HABIT_SECONDS = 3, 600  # So many holds in so long are how the program works.
_ROOM = 256 << 20  # bytes that the cgroup must have left, several times the reporter's
# The program's own start-up hooks stay out, since one may start an agent.
_FLAGS = ("-I", "-S", "-c")
_PROGRAM = (
    "import os, sys; os.closerange(3, 1 << 16); sys.path[:] = sys.argv[4:];"
    " from tensortap.fleet.gil_reporter import main; main(*map(int, sys.argv[1:4]))"
)


@dataclass(frozen=True, slots=True)
class ReporterConfig:
    """When the reporter calls a step stuck, and where it sends."""

    stuck_step: float
    floor: float
    logs: Destination | None
    heartbeats: tuple[Destination, ...]
    is_rank: bool
    spool: Path | None  # the worker's own directory


@dataclass(frozen=True, slots=True)
class Pulse:
    """The worker's state, for the reporter. It is rewritten for as long as Python threads run."""

    config: ReporterConfig
    delay: float  # seconds, after which the timer fires
    monotonic_ns: int
    clock_offset_ns: int
    heartbeat: bytes
    models: list[tuple[str, str | None, int]]  # with their versions and steps
    is_compiling: bool  # a thread that steps was in a compiler
    watchdog: int  # its thread's id in the kernel
    patterns: Sequence[re.Pattern[str]]  # the user's, for redaction
    is_habit: bool  # the program often holds the GIL for seconds


class _Event(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("kind", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_byte * 64),
    )


class _Timer:
    """Runs a shell command unless it is armed again in time. Raises OSError."""

    def __init__(self, command: str) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._library = libc if hasattr(libc, "timer_create") else ctypes.CDLL("librt.so.1")
        libc.strdup.restype = ctypes.c_void_p
        event = _Event(kind=_SIGEV_THREAD, function=ctypes.cast(libc.system, ctypes.c_void_p))
        event.argument = libc.strdup(os.fsencode(command))  # Never freed: it may be in use.
        self._id = ctypes.c_void_p()
        if self._library.timer_create(
            time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)
        ):
            raise OSError(ctypes.get_errno(), "timer_create failed")

    def arm(self, seconds: float) -> None:
        """0 disarms it."""
        once = (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9))
        self._library.timer_settime(self._id, 0, once, None)

    def delete(self) -> None:
        self._library.timer_delete(self._id)


class GilHolds:
    """Makes the timer wait longer in a program that keeps holding the GIL, as in each step."""

    def __init__(self, soonest: float) -> None:
        self._soonest = soonest
        self._latest: deque[tuple[float, float]] = deque(maxlen=_HABIT)  # ends and lengths
        self.delay, self.is_habit = soonest, False

    def note(self, now: float, gap: float) -> None:
        """`gap` is the time since the timer was last armed."""
        if gap > self._soonest:
            self._latest.append((now, gap))
        recent = [length for end, length in self._latest if now - end < _HABIT_SECONDS]
        self.is_habit = len(recent) == _HABIT
        self.delay = max(self._soonest, min(2 * min(recent), _LATEST) if self.is_habit else 0)


class GilWatchdog:
    """The thread that re-arms the timer and writes the `Pulse`."""

    def __init__(self, config: ReporterConfig, resource: bytes) -> None:
        self._config = config
        soonest = max(0.6 * min(config.floor, config.stuck_step), _SOONEST)
        self._holds, self._pause = GilHolds(soonest), min(soonest / 3, 1)
        self._timer: _Timer | None = None
        self._heartbeat = Heartbeat(resource=resource).SerializeToString()
        self._files: dict[str, Descriptor] = {}
        self._writing, self._arming = threading.Lock(), threading.RLock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensortap-watchdog", daemon=True)

    @staticmethod
    def can_run() -> bool:
        # In a frozen or embedding program, `sys.executable` would start that program again.
        is_python = Path(sys.executable or "").name.startswith("python")
        is_fit = sys.platform == "linux" and is_python and hasattr(os, "memfd_create")
        return is_fit and not _system_forks()

    def start(self) -> None:
        """It may have started already."""
        if self._thread.ident is None and not self._stopped.is_set():
            with contextlib.suppress(RuntimeError), signals_blocked():  # Another thread was first.
                self._thread.start()

    def note(self, heartbeat: Heartbeat) -> None:
        """Keep a heartbeat that is about to be sent, for those that the reporter sends."""
        kept = Heartbeat()
        kept.CopyFrom(heartbeat)
        for model in kept.models:  # They would look fresh for as long as they were repeated.
            for name in ("weights", "layers", "canary", "step_times"):
                model.ClearField(name)
        self._heartbeat = kept.SerializeToString()
        self._write_pulse()

    def take_hang(self) -> Hang | None:
        """What the reporter has found while the GIL was held. It is given once."""
        with contextlib.suppress(OSError):
            if (file := self._files.get(HANG)) and os.fstat(file.number).st_size and file.is_ours:
                found = os.pread(file.number, _MAX_HANG, 0)
                os.ftruncate(file.number, 0)
                return Hang.FromString(found)
        return None

    def stop(self, deadline: float) -> None:
        self._stopped.set()
        self._delete_timer()  # The interpreter may end before the thread has run again.
        if self._thread.is_alive():
            self._thread.join(max(deadline - time.monotonic(), 0))

    def abandon(self) -> None:
        """In a forked child, which has neither the thread nor the timer."""
        self._timer, self._arming, self._stopped = None, threading.RLock(), threading.Event()
        self._stopped.set()
        self._close()

    def _run(self) -> None:
        if threading.get_native_id() == os.getpid():  # A greenlet stands still in every step.
            return
        with guard, contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._close)
            self._files = {name: Descriptor(os.memfd_create(name)) for name in FILES}
            self._timer = _Timer(self._command())
            cleanup.callback(self._delete_timer)
            armed = time.monotonic()
            while all(file.is_ours for file in self._files.values()):  # A daemon closes them.
                earlier, armed = armed, time.monotonic()
                self._holds.note(armed, armed - earlier)
                self._write_pulse()
                seconds = self._holds.delay if has_room() else 0
                with self._arming:
                    if self._timer and not self._stopped.is_set():
                        self._timer.arm(seconds)
                if self._stopped.wait(self._pause):
                    return

    def _delete_timer(self) -> None:
        with self._arming:
            timer, self._timer = self._timer, None
            if timer:
                timer.delete()

    def _command(self) -> str:
        roots = (Path(__file__).parents[2], Path(tensortap_proto.__file__).parents[1])
        paths = [os.path.abspath(str(one)) for one in (*sys.path, *roots)]
        numbers = (os.getpid(), *(self._files[name].number for name in FILES))
        words = [sys.executable, *_FLAGS, _PROGRAM, *map(str, numbers), *paths]
        # In the background, since `system` has the whole process ignore SIGINT while it waits.
        return f"{shlex.join(words)} </dev/null >/dev/null 2>&1 &"

    def _write_pulse(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            if not ((file := self._files.get(PULSE)) and file.is_ours):
                return
            watches = registry.watches()
            pulse = Pulse(
                self._config,
                self._holds.delay,
                time.monotonic_ns(),
                clock.offset_ns,
                self._heartbeat,
                [(*watch.model, watch.steps) for watch in watches],
                _is_compiling({watch.thread for watch in watches}),
                self._thread.native_id or 0,
                redaction.patterns,
                self._holds.is_habit,
            )
            os.pwrite(file.number, pickle.dumps(pulse), 0)

    def _close(self) -> None:
        files, self._files = self._files, {}
        for file in files.values():
            file.close()


def has_room() -> bool:
    """Near its cgroup's limit a worker stalls, and one more process could get it killed."""
    cgroup = memory.own_cgroup()
    return not (cgroup and cgroup.limit) or cgroup.limit - (cgroup.anonymous or 0) > _ROOM


def _is_compiling(threads: set[int | None]) -> bool:
    """Compilers hold the GIL for long, and the reporter may not be allowed to see the stacks."""
    frames = current_frames()
    return any(stacks.is_compiling(frames[thread]) for thread in frames if thread in threads)


def _system_forks() -> bool:
    """An old glibc's `system` forks, which stalls a large worker and copies its pinned memory."""
    try:
        found = re.match(r"glibc 2\.(\d+)", os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (OSError, ValueError):
        return False
    return found is not None and int(found[1]) < 29
