"""The demo's processes: one collector and its workers, which all end when the demo does."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

_READY = re.compile(r"ready: gRPC on (\S+), HTTP on (http://\S+)\n")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_SECONDS = 15
_HEARTBEAT_SECONDS = 2  # so that the replicas are compared soon


class FleetError(Exception):
    """A process failed. The message is fit to print."""


@dataclass(frozen=True)
class Reply:
    text: str = ""
    error: str = ""


class Worker:
    """Talks to a process of `tensortap.demo_worker`."""

    def __init__(self, name: str, process: subprocess.Popen[str], log: Path) -> None:
        assert process.stdin
        assert process.stdout
        self.name = name
        self._process = process
        self._requests, self._replies, self._log = process.stdin, process.stdout, log

    def send(self, **request: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports why it is gone.
            print(json.dumps(request), file=self._requests, flush=True)

    def receive(self) -> Reply:
        if line := self._replies.readline():
            return Reply(**json.loads(line))
        raise FleetError(f"{self.name} stopped: {_why_stopped(self._process, self._log)}")


class Fleet:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: list[subprocess.Popen[str]] = []

    def start_collector(self) -> tuple[str, str]:
        """Return its gRPC address and its URL, once it is ready."""
        log = self._folder / "collector.log"
        arguments = ["collector", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        arguments += ["--data-dir", str(self._folder)]
        variables = {"TENSORTAP_HEARTBEAT_SECONDS": str(_HEARTBEAT_SECONDS)}
        module = f"{__package__}.collector_process"
        process = self._start(module, arguments, log, variables, piped=False)
        while not (ready := _READY.search(log.read_text(errors="replace"))):
            if process.poll() is not None:
                raise FleetError(_why_stopped(process, log).removeprefix("tensortap: "))
            time.sleep(0.05)
        return ready[1], ready[2]

    def start_worker(self, name: str, *, model: str, endpoint: str) -> Worker:
        """Start a worker. Its first reply says whether the model loaded."""
        log = self._folder / f"{name}.log"
        variables = {
            "OTEL_SERVICE_NAME": "llm",
            "OTEL_RESOURCE_ATTRIBUTES": f"host.name=localhost,service.instance.id={name}",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{endpoint}",
            "TENSORTAP_SPOOL_DIR": str(self._folder / f"{name}.spool"),
            "no_grpc_proxy": "127.0.0.1",
        }
        module = "tensortap.demo_worker"
        return Worker(name, self._start(module, [model], log, variables, piped=True), log)

    def stop(self) -> None:
        for process in reversed(self._processes):
            process.terminate()
            try:
                process.communicate(timeout=_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _start(
        self,
        module: str,
        arguments: list[str],
        log: Path,
        variables: Mapping[str, str],
        *,
        piped: bool,
    ) -> subprocess.Popen[str]:
        # The user's own settings could send the demo's faults to a real backend.
        inherited = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("OTEL_", "TENSORTAP_"))
        }
        with log.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if piped else file,
                stderr=file,
                env={**inherited, **variables},
                text=True,
                start_new_session=True,  # Ctrl-C reaches only the demo, which stops them in order.
            )
        self._processes.append(process)
        return process


@contextlib.contextmanager
def running_fleet() -> Iterator[Fleet]:
    """A fleet in a temporary folder. A signal to stop raises KeyboardInterrupt, as Ctrl-C does."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="tensortap-demo-") as folder:
        fleet = Fleet(Path(folder))
        try:
            yield fleet
        finally:
            for number in _STOP_SIGNALS:  # A second Ctrl-C must not cut the clean-up short.
                signal.signal(number, signal.SIG_IGN)
            fleet.stop()


def _why_stopped(process: subprocess.Popen[str], log: Path) -> str:
    if (status := process.wait()) < 0:  # its log then ends with something unrelated
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"the process was killed by signal {-status}{hint}"
    return log.read_text(errors="replace").strip().rpartition("\n")[2] or "it gave no reason"
