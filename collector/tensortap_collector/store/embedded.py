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

from tensortap_collector import formats
from tensortap_collector.settings import MIB, StartupError
from tensortap_collector.store import append_only

log = logging.getLogger(__name__)

_MAX_SOCKET_PATH_BYTES = 100  # macOS allows 103, Linux 107
_EXIT_SECONDS = 30
_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.25
_LARGEST_RESERVE = 64 * MIB
_DISK_PER_BYTE = 5  # a base that has doubled twice, around a restart, and its rewritten copy

# The shell becomes Redis and leaves a watcher behind, reading a pipe that only the collector holds.
# However the collector ends, the pipe closes and the watcher stops its own process group.
_TETHER = 'exec 3<&0; (read _ <&3; kill -TERM 0) & exec "$@" 3<&- </dev/null'

# Redis exits when it cannot write its file. Told to wait for a replica, of which it has none, it
# refuses all writes and still answers queries.
_PAUSE = "min-replicas-to-write"

_NOT_INSTALLED = """\
The collector keeps its data in Redis, and found no redis-server or valkey-server on PATH.
Install one: `sudo apt install redis-server`, `brew install redis` or \
`conda install -c conda-forge redis-server`.
Or use one that is already running: --redis redis://HOST:6379"""


@contextlib.asynccontextmanager
async def private_redis(data_dir: Path, *, retention_bytes: int) -> AsyncIterator[str]:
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

        server = _Server(program, folder, socket, redis_lock, retention_bytes)
        if complaint := server.lack_of_room():
            raise StartupError(complaint)
        try:
            await server.start()
            supervision = asyncio.create_task(server.supervise())
            try:
                yield f"unix://{quote(os.fsencode(socket))}"
            finally:
                supervision.cancel()
        finally:
            await server.stop()
            server.note_sizes()


class _Server:
    """A redis-server child process on a Unix socket."""

    def __init__(
        self, program: str, folder: Path, socket: Path, lock: IO[str], retention_bytes: int
    ) -> None:
        options = {
            "port": 0,
            "unixsocket": socket,
            "unixsocketperm": 600,
            "appendonly": "yes",
            "appendfsync": "always",  # so that an acknowledgement survives a crash
            "save": "",
            "rdbcompression": "no",  # of a rewrite. Nearly all the bytes are compressed already.
            # By default it would wait for 64 MB, however little it holds.
            "auto-aof-rewrite-min-size": min(retention_bytes, 64 * MIB),
            # The retention budget does the bounding; this is a backstop with room for buffers.
            "maxmemory": 2 * retention_bytes + 128 * MIB,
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
        self._reserve = min(retention_bytes // 4, _LARGEST_RESERVE)
        self._need = _DISK_PER_BYTE * retention_bytes
        self._is_paused = False
        self._sizes: dict[str, int] = {}

    def lack_of_room(self) -> str | None:
        """A sentence, if the disk is too full to write to."""
        # More to resume than to pause, so that it does not take turns at each batch.
        free = shutil.disk_usage(self._folder).free
        if free >= self._reserve * (2 if self._is_paused else 1):
            return None
        return (
            f"The disk of {self._folder} is full: {formats.size(free)} is free. Make room on it, or"
            f" lower retention_bytes, for which Redis may take {formats.size(self._need)} of disk."
        )

    def note_sizes(self) -> None:
        if self._sizes and (sizes := append_only.sizes(self._folder)) != self._sizes:
            self._sizes = sizes
            append_only.note(self._folder, sizes)

    async def start(self) -> None:
        self._sizes = {}
        try:
            append_only.inspect(self._folder)
        except OSError as error:
            raise StartupError(f"Cannot read Redis's files in {self._folder}: {error}") from None
        paused = str(int(self._is_paused))
        with self._log.open("wb") as output:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *self._command, f"--{_PAUSE}", paused],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[self._lock.fileno()],
                umask=0o077,
                # Ctrl-C must not stop Redis under the requests that the collector is finishing.
                start_new_session=True,
            )
        while await self._ask("PING") != b"+PONG":  # It listens while it still loads its files.
            if self._process.poll() is not None:
                raise StartupError(f"Redis did not start (see {self._log}): {self._last_words()}")
            await asyncio.sleep(_POLL_SECONDS)
        self._sizes = append_only.sizes(self._folder)
        append_only.note(self._folder, self._sizes)

    async def supervise(self) -> None:
        """Restarts Redis when it exits, and pauses its writes while the disk is full."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                await self._pause_or_resume()
                if self._process is None or self._process.poll() is None:
                    self.note_sizes()
                    continue
                status, cause = self._process.returncode, self.lack_of_room() or self._last_words()
                log.error("Redis exited with status %d; restarting it. %s", status, cause)
                await self.stop()
                await self.start()
            except (StartupError, OSError) as error:
                log.error("%s", error)
                await asyncio.sleep(10)

    async def _pause_or_resume(self) -> None:
        complaint = self.lack_of_room()
        if bool(complaint) == self._is_paused:
            return
        answer = await self._ask(f"CONFIG SET {_PAUSE} {int(not self._is_paused)}")
        if answer != b"+OK" and self._process and self._process.poll() is None:
            return
        self._is_paused = not self._is_paused
        if complaint:
            log.error("%s Until then batches are refused, and senders keep them.", complaint)
        else:
            log.warning("The disk of %s has room again, and batches are taken.", self._folder)

    def _last_words(self) -> str:
        return self._log.read_text(errors="replace").strip().rpartition("\n")[2]

    async def stop(self) -> None:
        if self._process is None or self._process.stdin is None:
            return
        self._process.stdin.close()
        try:
            await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    async def _ask(self, command: str) -> bytes:
        """The first line of the answer, or nothing if Redis does not listen."""
        try:
            reader, writer = await asyncio.open_unix_connection(str(self._socket))
            with contextlib.closing(writer):
                writer.write(f"{command}\r\n".encode())
                return (await reader.readline()).rstrip()
        except OSError:
            return b""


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
