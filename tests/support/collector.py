"""A real collector process on free loopback ports."""

import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.launch import launch

COMMAND = [sys.executable, "-m", "tensortap_collector", "collector"]
WITH_SLOW = {"TENSORTAP_DISABLED_DETECTORS": ""}
READY = re.compile(r"ready: gRPC on (\S+), HTTP on (?:https?://)?(\S+)\n")


def wait_for(condition, *, timeout=30):
    """Poll `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {condition}")
        time.sleep(0.02)
    return result


def clean_environment(**variables):
    """This process's environment without the developer's own telemetry settings."""
    kept = {
        name: value
        for name, value in os.environ.items()
        # The tests' spool directory stays, or a worker would use the developer's.
        if name in ("TENSORTAP_SPOOL_DIR", "TENSORTAP_STUCK_STEP_FLOOR")
        or not name.startswith(("TENSORTAP_", "OTEL_"))
    }
    # Real workers share the machine with the other tests, so any of them may truly be slow. A test
    # of slowness passes `env=WITH_SLOW`.
    return kept | {"TENSORTAP_DISABLED_DETECTORS": "slow"} | variables


def metric_sum(client, name, labels):
    """The sum of the samples in /metrics that have this name and these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


class Collector:
    """A running collector: `grpc` and `http` are HOST:PORT, and `url` is the HTTP base URL."""

    def __init__(self, process, log_path, *, token=None, tls=None):
        self.process = process
        self._log_path = log_path
        self.grpc, self.http = wait_for(self._ready_line, timeout=60).groups()
        self.url = f"{'https' if tls else 'http'}://{self.http}"
        socket = self.http.removeprefix("unix:") if self.http.startswith("unix:") else None
        self.client = httpx.Client(
            base_url="http://localhost" if socket else self.url,
            headers={"authorization": f"Bearer {token}"} if token else {},
            transport=httpx.HTTPTransport(uds=socket, verify=tls or False),
            trust_env=False,
            timeout=30,
        )

    def _ready_line(self):
        assert self.process.poll() is None, f"the collector exited:\n{self.output()}"
        return READY.search(self.output())

    def output(self):
        """Everything that it has written to stdout and stderr."""
        return self._log_path.read_text()

    def api(self, path, **params):
        """GET /api/v1/`path` as JSON."""
        return self.client.get(f"/api/v1/{path}", params=params).raise_for_status().json()

    def metric(self, name, **labels):
        return metric_sum(self.client, name, labels)

    def stop(self, signal_number=signal.SIGTERM):
        """Send the signal and return the exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(60)


@contextlib.contextmanager
def running_collector(
    *arguments, data_dir=None, redis=None, config=None, env=None, token=None, tls=None, fresh=False
):
    """Run `tensortap collector ARGUMENTS` until the block ends, and yield a `Collector`.

    It runs a private Redis, in a temporary folder unless `data_dir` or a `redis` URL is given.
    `config` is the text of a TOML file; `env` adds environment variables. Its `client` sends
    `token`, and speaks TLS if `tls` is an SSL context. `fresh` is as for `launch`.
    """
    with tempfile.TemporaryDirectory(prefix="collector-") as scratch:
        command = ["collector", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", *arguments]
        command += ["--redis", redis] if redis else ["--data-dir", str(data_dir or scratch)]
        env = {"XDG_DATA_HOME": scratch, **(env or {})}  # where a backlog goes with `redis`
        if config is not None:
            Path(scratch, "collector.toml").write_text(config)
            command += ["--config", str(Path(scratch, "collector.toml"))]
        log_path = Path(scratch, "collector.log")
        process = launch(command, log=log_path, env=clean_environment(**env), fresh=fresh)
        try:
            collector = Collector(process, log_path, token=token, tls=tls)
            with contextlib.closing(collector.client):
                yield collector
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                print(log_path.read_text())  # pytest shows it when the test fails
