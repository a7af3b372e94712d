"""A real inference engine on loopback. A subclass in `ENGINE_server.py` adds what is its own."""

import abc
import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import httpx
import psutil

from tests.support.collector import clean_environment, wait_for
from tests.support.redis_server import free_port

BIN = Path(os.environ.get("ENGINE_ENVIRONMENT", "")).absolute() / "bin"
INSIDE = Path(__file__).parent / "inside"  # modules that the engine's processes import
MAX_BATCH = 8
QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


class Server(abc.ABC):
    """It starts at once, and `ready` waits for it. It shares its spool with no other server.

    It serves `model` under the name "model", in 32 bits, with room for 512 tokens a request and
    `MAX_BATCH` requests a step. It has the engine's defaults wherever those work on a CPU.
    """

    NAME: str  # of the engine's package, as in TENSORTAP_NAME and the span NAME.step
    ENVIRONMENT: dict[str, str]
    MISTAKES: tuple = ()  # paths and bodies that only this engine refuses
    MOVABLE: tuple[str, str]  # a method that the plugin hooks, and the check that needs it
    OUTPUT = "hidden_states"  # the first tensor that is probed without `layers`
    KEEPS_OWN_ID = True  # whether a response's id always holds the one that its client chose
    STOP_STATUS = 0
    CAN_FORK = False

    def __init__(self, directory, model, *options, env, ranks=1, moved=False, fork=False):
        """With `moved`, the engine is as a release would be that had renamed `MOVABLE`.

        With `fork`, one that `CAN_FORK` does so, which saves each child the imports.
        """
        directory.mkdir()
        self.directory, self.ranks, self.port = directory, ranks, free_port()
        self._log = directory / "server.log"
        own = {"PYTHONPATH": str(INSIDE), "TENSORTAP_SPOOL_DIR": str(directory / "spool")}
        if moved:
            own["RENAME"] = f"{self.NAME}:{self.MOVABLE[0]}"
        if fork and self.CAN_FORK:
            own["FORK"] = "1"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*self.command(model), *options],
                env=clean_environment(**QUIET | own | self.environment() | env),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.client, self.on_ready = self.connect(), lambda: None

    @abc.abstractmethod
    def command(self, model):
        """What serves `model` on `self.port`, with `self.ranks` tensor-parallel ranks."""

    @abc.abstractmethod
    def roles(self):
        """The role of each process that has an agent, sorted."""

    @abc.abstractmethod
    def naming(self, request_id):
        """The headers and the fields of the body by which a client gives a request its own id."""

    @abc.abstractmethod
    def plant(self, fault, *arguments):
        """Call `faults.plant(model, fault, *arguments)` in every rank, before the next step."""

    def environment(self):
        return self.ENVIRONMENT

    def connect(self):
        return httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=120, trust_env=False)

    def ready(self, timeout=900):
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self.is_healthy():
                    self.on_ready()
                    return self
            time.sleep(0.5)
        raise RuntimeError(f"{self.NAME} did not start:\n{self.output()}")

    def is_healthy(self):
        return self.client.get("/health").is_success

    def output(self):
        return self._log.read_text()

    def _request(self, path, *, request_id=None, headers=(), timeout=120, **body):
        naming, fields = self.naming(request_id) if request_id else ({}, {})
        body, headers = {"model": "model", **fields, **body}, naming | dict(headers)
        return self.client.build_request("POST", path, json=body, headers=headers, timeout=timeout)

    def post(self, path, **body):
        return self.client.send(self._request(path, **body))

    def complete(self, prompt, **body):
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, **body}
        return self.post("/v1/completions", **body).raise_for_status().json()

    def chat(self, text, **body):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4, **body}
        return self.post("/v1/chat/completions", **body).raise_for_status().json()

    @contextlib.contextmanager
    def streaming(self, prompt="Once upon a time", **body):
        """A long answer that has begun. The value yields its further lines; leaving aborts it."""
        body = {"prompt": prompt, "max_tokens": 300, "ignore_eos": True, "stream": True, **body}
        request = self._request("/v1/completions", **body)
        with contextlib.closing(self.client.send(request, stream=True)) as answer:
            lines = answer.raise_for_status().iter_lines()
            next(lines)
            yield lines

    def finish(self, lines):
        """Read the rest of a streamed answer, and return its last piece."""
        return json.loads([line for line in lines if "{" in line][-1].partition(":")[2])

    def kill(self, pid):
        """One of its processes, as the kernel does when memory runs out."""
        (process,) = (member for member in self._members() if member.pid == pid)
        process.kill()

    def stop(self):
        """As Kubernetes does: a SIGTERM for the first process alone."""
        self.process.terminate()
        return self.ended()

    def ended(self):
        status = self.process.wait(90)
        wait_for(lambda: not self._members())
        return status

    def close(self):
        self.client.close()
        if self._members():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _members(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getpgid(process.pid) == self.process.pid and process.status() != "zombie":
                    found.append(process)
        return found
