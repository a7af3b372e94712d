"""The Redis that a collector runs for itself when it is not given one."""

import asyncio
import contextlib
import fcntl
import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO
from urllib.parse import quote

from tensortap_collector.settings import StartupError

log = logging.getLogger(__name__)

_MAX_SOCKET_PATH_BYTES = 100  # macOS allows 103, Linux 107
_EXIT_SECONDS = 30
_POLL_SECONDS = 0.02

# The shell becomes Redis and leaves a watcher behind, reading a pipe that only the collector holds.
# However the collector ends, the pipe closes and the watcher stops its own process group.
_TETHER = 'exec 3<&0; (read _ <&3; kill -TERM 0) & exec "$@" 3<&- </dev/null'

_NOT_INSTALLED = """\
The collector keeps its data in Redis, and found no redis-server or valkey-server on PATH.
Install one: `sudo apt install redis-server`, `brew install redis` or \
`conda install -c conda-forge redis-server`.
Or use one that is already running: --redis redis://HOST:6379"""


@contextlib.asynccontextmanager
async def private_redis(data_dir: Path, *, max_memory: int) -> AsyncIterator[str]:
    """Run a Redis that keeps its files under `data_dir`, restart it if it dies, and yield its URL.

    Redis stops when the block ends or this process does, even by SIGKILL.
    """
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise StartupError(_NOT_INSTALLED)
    folder = data_dir.absolute() / "redis"
    with contextlib.ExitStack() as stack:
        try:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            collector_lock = stack.enter_context((folder / "collector.lock").open("w"))
            redis_lock = stack.enter_context((folder / "redis.lock").open("w"))
            socket = stack.enter_context(_socket_path(folder))
        except OSError as error:
            raise StartupError(f"Cannot keep data in {data_dir}: {error.strerror}.") from None
        if not _try_lock(collector_lock):
            raise StartupError(
                f"Another collector is using {data_dir}. Stop it, or choose another --data-dir."
            )
        await _outwait_previous_redis(redis_lock, data_dir)

        server = _Server(program, folder, socket, redis_lock, max_memory)
        try:
            await server.start()
            restarts = asyncio.create_task(server.restart_on_exit())
            try:
                yield f"unix://{quote(os.fsencode(socket))}"
            finally:
                restarts.cancel()
        finally:
            await server.stop()


class _Server:
    """A redis-server child process on a Unix socket."""

    def __init__(
        self, program: str, folder: Path, socket: Path, lock: IO[str], max_memory: int
    ) -> None:
        options = {
            "port": 0,
            "unixsocket": socket,
            "unixsocketperm": 600,
            "appendonly": "yes",
            "appendfsync": "always",  # so that an acknowledgement survives a crash
            "save": "",
            "maxmemory": max_memory,
            "maxmemory-policy": "noeviction",
            "lazyfree-lazy-expire": "yes",
            "hash-max-listpack-entries": 128,  # as in redis.conf; such a hash is read as a list
            "loglevel": "warning",
        }
        self._command = [program]
        for name, value in options.items():
            self._command += [f"--{name}", str(value)]
        self._folder = folder
        self._log = folder / "redis.log"
        self._socket = socket
        self._lock = lock
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *self._command],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[self._lock.fileno()],
                umask=0o077,
                # Ctrl-C must not stop Redis under the requests that the collector is finishing.
                start_new_session=True,
            )
        while not await self._answers():
            if self._process.poll() is not None:
                last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise StartupError(f"Redis did not start (see {self._log}): {last_words}")
            await asyncio.sleep(_POLL_SECONDS)

    async def restart_on_exit(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            if self._process is None or self._process.poll() is None:
                continue
            log.error("Redis exited with status %d; restarting it", self._process.returncode)
            await self.stop()
            try:
                await self.start()
            except (StartupError, OSError) as error:
                log.error("%s", error)
                await asyncio.sleep(10)

    async def stop(self) -> None:
        if self._process is None or self._process.stdin is None:
            return
        self._process.stdin.close()
        try:
            await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    async def _answers(self) -> bool:
        """Whether Redis listens and has finished loading its files."""
        try:
            reader, writer = await asyncio.open_unix_connection(str(self._socket))
            with contextlib.closing(writer):
                writer.write(b"PING\r\n")
                return await reader.readline() == b"+PONG\r\n"
        except OSError:
            return False


@contextlib.contextmanager
def _socket_path(folder: Path) -> Iterator[Path]:
    path = folder / "redis.sock"
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield path
    else:
        # Not TMPDIR, which may be just as long.
        with tempfile.TemporaryDirectory(prefix="tensortap-", dir="/tmp") as short:
            yield Path(short, path.name)


async def _outwait_previous_redis(lock: IO[str], data_dir: Path) -> None:
    """Redis inherits this lock, so a killed collector's Redis holds it until it has exited."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while not _try_lock(lock):
        if time.monotonic() > deadline:
            raise StartupError(f"An earlier collector's Redis is still using {data_dir}. Stop it.")
        await asyncio.sleep(_POLL_SECONDS)


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
