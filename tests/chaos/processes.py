"""The real processes of a run, which can be frozen, killed and started again."""

import contextlib
import json
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import httpx
import psutil

from tests.chaos import workload
from tests.support.collector import clean_environment, metric_sum
from tests.support.launch import launch

# Set to make every run give up at its next wait, and stop its processes.
interrupted = threading.Event()


def pause(seconds):
    if interrupted.wait(seconds):
        raise InterruptedError("the suite was interrupted")


def wait_until(condition, what, *, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        pause(0.2)
    return result


@contextlib.contextmanager
def reserved_address():
    """A loopback address that refuses connections, and stays ours, while its server is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        if sys.platform != "linux":  # Only Linux lets the server bind beside the holder.
            holder.close()
        yield address


class Server:
    """`tensortap collector` or `tensortap relay`, at the same addresses each time it starts."""

    def __init__(self, arguments, *, grpc, http, log, env):
        self.grpc = grpc
        self._command = [*arguments, "--grpc", grpc, "--http", http]
        self._log, self._env = log, clean_environment(**env)
        # No TLS is spoken, and loading the public authorities would be most of a run's CPU here.
        self._client = httpx.Client(
            base_url=f"http://{http}", trust_env=False, timeout=30, verify=False
        )
        self._process = None

    def start(self):
        self._process = launch(self._command, log=self._log, env=self._env)
        wait_until(self.is_ready, f"{self._log.stem} to be ready")

    def is_ready(self):
        assert self._process.poll() is None, f"{self._log.stem} exited"
        with contextlib.suppress(httpx.TransportError):
            return self._client.get("/readyz").is_success
        return False

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def stop(self, how=signal.SIGTERM):
        self._process.send_signal(how)
        self._process.wait(60)

    def kill_private_redis(self):
        children = psutil.Process(self._process.pid).children()
        (server,) = (child for child in children if child.name().endswith("-server"))
        server.kill()
        wait_until(lambda: not server.is_running(), "the collector to notice that Redis died")

    def api(self, path, **parameters):
        def answered():
            response = self._client.get(f"/api/v1/{path}", params=parameters)
            return response.status_code != 503 and response.raise_for_status().json()

        return wait_until(answered, f"an answer from /api/v1/{path}")

    def metric(self, name, **labels):
        return metric_sum(self._client, name, labels)

    def close(self):
        self._client.close()
        if self._process and self._process.poll() is None:
            children = psutil.Process(self._process.pid).children(recursive=True)
            self._process.kill()
            self._process.wait()
            for child in children:  # A private Redis must be gone before its folder is.
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


class Worker:
    """Drives `workload`. `made` and `failed` are as of the last command.

    `at_risk` are the numbers of the requests whose span and log record a fault may take, and
    `errors_at_risk` says whether it may take their failures too.
    """

    def __init__(self, agent, name, *, seed, padding, log, env):
        self.name = name
        self.made, self.failed = 0, []
        self.at_risk, self.errors_at_risk = range(0), False
        self.running = True
        self._must_flush = agent == "tensortap"
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                [sys.executable, workload.__file__, agent, name, str(seed), str(padding)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=clean_environment(**env),
            )

    def count(self):
        self._ask("count")
        return self.made

    def flush(self, command="flush"):
        """Return how many requests have been acknowledged."""
        flushed = self._ask(command)
        assert flushed or not self._must_flush, f"{self.name}'s flush returned False"
        return self.made

    def finish(self):
        """Serve one last request, and flush."""
        self.running = False
        self.flush("finish")

    def die(self, how):
        """Get the signal straight after a failed request."""
        self.running = False
        self._ask(how.name)
        status = self._process.wait(60)
        assert status == -how, f"{self.name} ended with status {status} after {how.name}"

    def exit(self):
        self._process.stdin.close()
        self._process.wait(90)

    def close(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def _ask(self, command):
        print(command, file=self._process.stdin, flush=True)
        wait_until(
            lambda: select.select([self._process.stdout], [], [], 0.2)[0],
            f"{self.name} to answer {command}",
            timeout=200,
        )
        line = self._process.stdout.readline()
        assert line, f"{self.name} exited"
        answer = json.loads(line)
        self.made, self.failed = answer["made"], answer["failed"]
        return answer["flushed"]
