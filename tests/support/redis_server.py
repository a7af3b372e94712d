"""Real redis-server processes for tests: one server, or a Cluster of masters."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry


class RedisServer:
    """A context manager. `url` is a Unix socket, or a free loopback port with `tcp=True`.

    `options` are redis-server's own arguments. `kill` then `start` is a crash and a restart,
    which keeps the data only with `"--appendonly", "yes"`.
    """

    def __init__(self, *options, tcp=False):
        # Not pytest's tmp_path, which can be too long for a socket's name.
        self._folder = Path(tempfile.mkdtemp(prefix="redis-"))
        self._options = options
        self._process = None
        self._socket = self._folder / "redis.sock"
        self.port = _free_port() if tcp else 0
        self.url = f"redis://127.0.0.1:{self.port}" if tcp else f"unix://{self._socket}"
        self.client = redis.Redis(
            unix_socket_path=str(self._socket), protocol=2, retry=Retry(NoBackoff(), 1)
        )

    def start(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "the tests need redis-server on PATH"
        log = self._folder / "redis.log"
        self._process = subprocess.Popen(
            [
                *(program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""),
                *("--unixsocket", self._socket, "--dir", self._folder, "--logfile", log),
                *self._options,
            ]
        )

        def answers():
            assert self._process.poll() is None, log.read_text()
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping()

        _wait_until(answers)

    def kill(self):
        self.client.close()
        if self._process:
            self._process.kill()
            self._process.wait()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self._folder)


@contextlib.contextmanager
def redis_cluster(masters=3):
    """Yields the masters, which share the slots equally. Any one's `url` opens the Cluster."""
    with contextlib.ExitStack() as stack:
        servers, first_bus = [], None
        for n in range(masters):
            bus = str(_free_port())
            server = stack.enter_context(
                RedisServer("--cluster-enabled", "yes", "--cluster-port", bus, tcp=True)
            )
            servers.append(server)
            slots = (16384 * n // masters, 16384 * (n + 1) // masters - 1)
            server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            server.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
            first_bus = first_bus or bus
            if n:
                meet = ("CLUSTER", "MEET", "127.0.0.1", servers[0].port, first_bus)
                server.client.execute_command(*meet)
        _wait_until(
            lambda: all(
                b"cluster_state:ok" in server.client.execute_command("CLUSTER", "INFO")
                for server in servers
            )
        )
        yield servers


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "Redis did not become ready"
        time.sleep(0.01)
