"""A real `vllm serve` on loopback, from the environment that `make test-vllm` installs."""

import contextlib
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
ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",  # so that the model runner is the one that GPUs use
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
# vLLM on a CPU gives even a lone worker a process of its own. With one GPU it does not.
WORKER_IN_CORE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_OPTIONS = {
    "served-model-name": "model",
    "host": "127.0.0.1",
    "dtype": "float32",
    "max-model-len": 512,
    "max-num-seqs": 8,
    "max-num-batched-tokens": 512,
    "kv-cache-memory-bytes": 200_000_000,
    "gpu-memory-utilization": 0.05,
    "worker-extension-cls": "on_cpu.Faults",
}


class Server:
    """It starts at once, and `ready` waits for it. It shares its spool with no other server."""

    def __init__(self, directory, model, *options, env, compiled=False):
        directory.mkdir()
        port, self._log = free_port(), directory / "vllm.log"
        command = [BIN / "vllm", "serve", model, f"--port={port}", *options]
        command += [f"--{name}={value}" for name, value in _OPTIONS.items()]
        command += [
            '--kernel-config={"enable_jit_warmup":false}' if compiled else "--enforce-eager"
        ]
        own = {
            "PYTHONPATH": str(Path(__file__).parent),
            "TENSORTAP_SPOOL_DIR": str(directory / "spool"),
            "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
        }
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                env=clean_environment(**ON_CPU | own | env),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.client = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False
        )

    def ready(self, timeout=400):
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    return self
            time.sleep(0.5)
        raise RuntimeError(f"vLLM did not start:\n{self.output()}")

    def output(self):
        return self._log.read_text()

    def post(self, path, *, request_id=None, **body):
        headers = {"X-Request-Id": request_id} if request_id else {}
        return self.client.post(path, json={"model": "model", **body}, headers=headers)

    def complete(self, prompt, **body):
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, **body}
        return self.post("/v1/completions", **body).raise_for_status().json()

    def chat(self, text, **body):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4, **body}
        return self.post("/v1/chat/completions", **body).raise_for_status().json()

    @contextlib.contextmanager
    def streaming(self, prompt="Once upon a time", **body):
        """A long answer that has begun. The value yields its further lines; leaving aborts it."""
        body = {"model": "model", "prompt": prompt, "max_tokens": 300, "ignore_eos": True, **body}
        with self.client.stream("POST", "/v1/completions", json=body | {"stream": True}) as answer:
            lines = answer.raise_for_status().iter_lines()
            next(lines)
            yield lines

    def plant(self, fault, *arguments):
        body = {"method": fault, "args": list(map(str, arguments))}
        self.client.post("/collective_rpc", json=body).raise_for_status()

    def child(self, title):
        children = psutil.Process(self.process.pid).children(recursive=True)
        (found,) = (child for child in children if title in child.cmdline()[0])
        return found

    def stop(self):
        """As Kubernetes does: a SIGTERM for the first process alone."""
        self.process.terminate()
        return self.ended()

    def ended(self):
        status = self.process.wait(60)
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
