"""Decides whether a replica is at fault, for an engine's health check.

The process that answers the check may not be the one that knows, and a hung rank answers no
question. So each process that can know keeps a file up to date in a directory that the replica
shares. It holds the fault or nothing, and its age shows a process that has stopped running.

So a front end learns only of the ranks on its own host. Behind one front end with several
data-parallel engines, a fault in any of them fails the check.
"""

import atexit
import contextlib
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path

from tensortap._base.guard import count, guard
from tensortap._core import agent
from tensortap.engines.engine import Engine, Feature

SPOILED_REQUESTS = 8  # in a row, and with different prompts,
SPOILED_SECONDS = 3.0  # over at least this time, are the replica's fault.
# A replica that fails its check gets no traffic, and so could never show that it has recovered.
RETRY_SECONDS = 60.0

_DIRECTORY = "TENSORTAP_HEALTH_DIR"  # which child processes inherit
_PERIOD = 0.5
_LEAST_SILENCE = 10.0  # seconds; a busy host may not run a thread for a while
_MAX_REMEMBERED = 4096

_log = logging.getLogger("tensortap")


class SpoiledRequests:
    """The requests whose output was non-finite since the last sound one."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._ids: set[str] = set()
        self._prompts: set[Hashable] = set()
        self._first = self._last = 0.0

    def __bool__(self) -> bool:
        """Whether `clear` would change anything."""
        return bool(self._prompts)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._ids

    def add(self, request_id: str, prompt: Hashable) -> None:
        """`prompt`, such as a hash of the tokens, tells a client's retries from other requests."""
        if request_id in self._ids:
            return
        if len(self._ids) >= _MAX_REMEMBERED:
            self._ids.clear()
        self._ids.add(request_id)
        self._last = self._clock()
        if not self._prompts:
            self._first = self._last
        if len(self._prompts) < SPOILED_REQUESTS:
            self._prompts.add(prompt)

    def clear(self) -> None:
        """A request got a finite output. A first token says too little, unless it is the last."""
        self._ids.clear()
        self._prompts.clear()

    def fault(self) -> str:
        lasts = self._last - self._first >= SPOILED_SECONDS
        if (
            len(self._prompts) >= SPOILED_REQUESTS
            and lasts
            and self._clock() - self._last < RETRY_SECONDS
        ):
            return "the output of one request after another is not finite"
        return ""


class ReplicaHealth:
    """One process's part in the verdict. Make one in every process, before it starts others.

    Call `watch` where the model runs or `spoiled` is filled, and `fault` in the health check.
    """

    def __init__(self, feature: Feature) -> None:
        self.spoiled = SpoiledRequests()
        self._feature = feature
        self._engine: Engine | None = None
        self._watched_in = 0  # the pid, since a forked child inherits this but not the thread
        self._stopped = threading.Event()
        self._said = ""
        self._directory: Path | None = None
        try:
            if not os.path.isdir(os.environ.get(_DIRECTORY, "")):  # or it is another host's
                os.environ[_DIRECTORY] = made = tempfile.mkdtemp(prefix="tensortap-health-")
                atexit.register(_remove, made, os.getpid())
            self._directory = Path(os.environ[_DIRECTORY])
        except OSError as error:
            feature.is_unavailable(f"the processes have no directory to share: {error}")

    def watch(self, engine: Engine | None = None) -> None:
        """From now on, tell the replica's other processes of `spoiled` and of `engine`'s faults."""
        self._engine = engine or self._engine
        if self._directory and self._watched_in != os.getpid():
            self._watched_in = os.getpid()
            path = self._directory / str(os.getpid())
            threading.Thread(
                target=self._publish, args=[path], name="tensortap-health", daemon=True
            ).start()

    def stop(self) -> None:
        self._stopped.set()

    def fault(self) -> str:
        """Why the replica is at fault, or "". It never waits or raises, and logs each change."""
        found = ""
        with guard:
            found = self._own_fault() or self._others_fault()
            if found != self._said:
                self._said = found
                verdict = f"fails the health check: {found}" if found else "finds no fault any more"
                _log.warning("tensortap %s", verdict)
                if running := agent.running:
                    running.recorder.record_warning(f"tensortap {verdict}")
            if found:
                count("health_checks.failed")
        return found

    def _own_fault(self) -> str:
        return self.spoiled.fault() or (self._engine.fault() if self._engine else "")

    def _others_fault(self) -> str:
        if not (self._directory and (running := agent.running)):
            return ""
        patience = max(running.settings.stuck_step, _LEAST_SILENCE)
        for path in sorted(self._directory.glob("[0-9]*")):
            with contextlib.suppress(OSError):  # Its process has ended.
                os.kill(int(path.name), 0)
                if reason := path.read_text("utf-8", "replace"):
                    return f"in process {path.name}, {reason}"
                if time.time() - path.stat().st_mtime > patience:
                    return f"process {path.name} has not run for over {patience:.0f} s"
        return ""

    def _publish(self, path: Path) -> None:
        draft, written = path.with_name(f".{path.name}"), None
        with guard:
            try:
                while True:
                    if (fault := self._own_fault()) == written:
                        path.touch()
                    else:
                        draft.write_text(written := fault, "utf-8", "replace")
                        draft.replace(path)
                    if self._stopped.wait(_PERIOD):
                        return
            except OSError as error:
                if path.parent.is_dir():  # Or else the first process has removed it, and ends.
                    self._feature.is_unavailable(f"its state cannot be written: {error}")
            finally:
                with contextlib.suppress(OSError):  # An old file would be taken for a hang.
                    path.unlink()


def _remove(directory: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)
