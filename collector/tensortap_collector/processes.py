"""The extra processes of `--workers N`, which serve the same ports as the first.

The kernel spreads connections, not requests, which needs Linux and TCP addresses. Only the first
process exports, trims, checks the fleet and runs a private Redis. The `max_*` limits apply to each.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tensortap_collector.settings import Settings, StartupError

log = logging.getLogger(__name__)

# Not a fork, which gRPC's threads would not survive.
_COMMAND = [
    sys.executable,
    "-P",
    "-c",
    "from tensortap_collector import server as s; s.run_extra()",
]
_EXIT_SECONDS = 15
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Assignment:
    """What one process is to do. The first is number 0."""

    settings: Settings  # with the addresses that were bound, and the URL of even a private Redis
    folder: Path | None  # for the sockets through which several processes read each other's metrics
    number: int = 0

    @property
    def sockets(self) -> list[Path]:
        folder = self.folder
        return [folder / f"{n}.sock" for n in range(self.settings.workers)] if folder else []


@contextlib.contextmanager
def shared_folder() -> Iterator[Path]:
    # Not TMPDIR, which may be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="tensortap-", dir="/tmp") as folder:
        yield Path(folder)


@contextlib.asynccontextmanager
async def extra_processes(first: Assignment) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Start them, and wait until they serve. Yields the tasks that replace any that dies."""
    processes = [_Process(replace(first, number=n)) for n in range(1, first.settings.workers)]
    tasks = []
    try:
        for process in processes:
            process.start()
        for process in processes:
            if not await process.comes_up():
                raise StartupError(f"Process {process.number} of --workers did not start.")
        tasks = [asyncio.create_task(process.restart_on_exit()) for process in processes]
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*(process.stop() for process in processes))


def read_assignment() -> Assignment:
    """In an extra process. A pipe keeps the secrets from other users, unlike arguments."""
    assignment: Assignment = pickle.load(sys.stdin.buffer)
    return assignment


def stop_with_first_process(assignment: Assignment) -> None:
    """However the first process ends, its end of the pipe closes."""
    loop = asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(sys.stdin.fileno())
        if assignment.folder:  # which a killed first process could not remove
            shutil.rmtree(assignment.folder, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)

    loop.add_reader(sys.stdin.fileno(), stop)


class _Process:
    """One extra process, as the first starts, restarts and stops it."""

    def __init__(self, assignment: Assignment) -> None:
        self.number = assignment.number
        self._assignment = assignment
        self._socket = assignment.sockets[self.number]
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._socket.unlink(missing_ok=True)
        # In a session of its own, so that Ctrl-C leaves the order of stopping to the first.
        self._process = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, start_new_session=True)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # its exit is noticed like any other
            self._process.stdin.write(pickle.dumps(self._assignment))
            self._process.stdin.flush()

    async def comes_up(self) -> bool:
        """It opens its metrics socket last."""
        while self._running() and not self._socket.exists():
            await asyncio.sleep(_POLL_SECONDS)
        return self._running()

    async def restart_on_exit(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            if self._process is None or self._running():
                continue
            status = self._process.returncode
            log.error("Process %d exited with status %d; restarting it", self.number, status)
            self._close_pipe()
            try:
                self.start()
            except OSError as error:
                log.error("Cannot start process %d: %s", self.number, error.strerror)
            if not await self.comes_up():
                await asyncio.sleep(5)

    async def stop(self) -> None:
        if self._process is None:
            return
        self._process.terminate()
        try:
            await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._close_pipe()

    def _running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _close_pipe(self) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.close()
