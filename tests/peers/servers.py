"""Jaeger, the OpenTelemetry Collector and VictoriaLogs, as processes on free loopback ports."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from tests.support.collector import clean_environment, wait_for

PEERS = Path(os.environ.get("PEERS_DIRECTORY", ".tools/peers")).absolute()
# By default, the Collector and Jaeger serve their own metrics on port 8888.
_NO_METRICS = {"metrics": {"level": "none"}}


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


class Server(contextlib.ExitStack):
    """Runs from `with` on. It can be stopped and started again on the same addresses."""

    def __init__(self, addresses):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="peer-")))
        self.client = self.enter_context(httpx.Client(trust_env=False, timeout=30))
        self._addresses = addresses
        self._log_path = self.folder / "log"

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.callback(lambda: print(self.output()))  # pytest shows it when the test fails
            self.start()
            on_failure.pop_all()
        return self

    def start(self):
        # Jaeger would send traces of its own queries to port 4317.
        env = clean_environment(OTEL_TRACES_SAMPLER="always_off")
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=env)
        self.callback(self.process.wait)
        self.callback(self.process.kill)
        wait_for(self._listens, timeout=60)

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def output(self):
        return self._log_path.read_text()

    def _listens(self):
        assert self.process.poll() is None, "it exited"
        with contextlib.suppress(ConnectionRefusedError):
            for address in self._addresses:
                socket.create_connection(address.split(":")).close()
            return True

    def _configure(self, program, config):
        path = self.folder / "config.yaml"
        path.write_text(json.dumps(config, default=str))
        self.command = [PEERS / "bin" / program, "--config", path]


class OtelCollector(Server):
    """Forwards what `grpc` and `http` get, through a batch processor if `batch` sets one up.

    `exporters` and `batch` are as in its configuration. `receiving` has each protocol's options.
    """

    def __init__(self, exporters, *, batch=None, receiving=()):
        self.grpc, self.http = addresses = free_addresses(2)
        super().__init__(addresses)
        protocols = {
            name: {"endpoint": getattr(self, name), **dict(receiving).get(name, {})}
            for name in ("grpc", "http")
        }
        processors = {"batch": batch} if batch else {}
        pipeline = {"receivers": ["otlp"], "processors": [*processors], "exporters": [*exporters]}
        pipelines = dict.fromkeys(("traces", "logs", "metrics"), pipeline)
        config = {
            "receivers": {"otlp": {"protocols": protocols}},
            "processors": processors,
            "exporters": exporters,
            "service": {"pipelines": pipelines, "telemetry": _NO_METRICS},
        }
        self._configure("otelcol", config)


class Jaeger(Server):
    """Takes OTLP at `grpc` and `http`, and keeps it in `storage`: "memory" or "badger"."""

    def __init__(self, storage):
        self.grpc, self.http, self.query, query_grpc = addresses = free_addresses(4)
        super().__init__(addresses)
        self.storage = storage
        backends = {
            "memory": {"max_traces": 10_000},
            "badger": {
                "ephemeral": False,
                "directories": dict.fromkeys(("keys", "values"), self.folder / "badger"),
            },
        }
        protocols = {"grpc": {"endpoint": self.grpc}, "http": {"endpoint": self.http}}
        extensions = {
            "jaeger_storage": {"backends": {"main": {storage: backends[storage]}}},
            "jaeger_query": {
                "storage": {"traces": "main"},
                "http": {"endpoint": self.query},
                "grpc": {"endpoint": query_grpc},
            },
        }
        pipeline = {"receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"]}
        config = {
            "extensions": extensions,
            "receivers": {"otlp": {"protocols": protocols}},
            "exporters": {"jaeger_storage_exporter": {"trace_storage": "main"}},
            "service": {
                "extensions": [*extensions],
                "pipelines": {"traces": pipeline},
                "telemetry": _NO_METRICS,
            },
        }
        self._configure("jaeger", config)

    def api(self, path, **params):
        """The data of GET /api/`path`, which Jaeger's own pages and Grafana's data source call."""
        answer = self.client.get(f"http://{self.query}/api/{path}", params=params)
        assert answer.is_success, answer.text
        return answer.json()["data"]

    def search(self, service, tags="", **params):
        """The last hour's traces that `tags` finds, as they are typed into the search form."""
        now = time.time_ns() // 1000
        if tags:
            params["tags"] = json.dumps(dict(pair.split("=") for pair in tags.split()))
        params |= {"service": service, "start": now - 3600 * 10**6, "end": now, "limit": 1000}
        return self.api("traces", **params)


class VictoriaLogs(Server):
    """`endpoint` is the base of its OTLP paths."""

    def __init__(self, *options):
        (self.http,) = addresses = free_addresses(1)
        super().__init__(addresses)
        self.endpoint = f"http://{self.http}/insert/opentelemetry"
        self.command = [
            PEERS / "bin" / "victoria-logs",
            f"-httpListenAddr={self.http}",
            f"-storageDataPath={self.folder / 'data'}",
            *options,
        ]

    def query(self, query):
        """The records that a LogsQL query finds, of all that it has acknowledged."""
        self.client.post(f"http://{self.http}/internal/force_flush").raise_for_status()
        answer = self.client.post(f"http://{self.http}/select/logsql/query", data={"query": query})
        assert answer.is_success, answer.text
        return [json.loads(line) for line in answer.iter_lines()]


def settled(collector):
    """Wait until a tensortap collector has no backlog, and return its destination's counts."""

    def counts():
        (destination,) = collector.api("status")["destinations"]
        return not destination["backlog"] and destination

    found = wait_for(counts, timeout=60)
    return {
        state: found[state] for state in ("exported", "parked", "lost", "dropped") if found[state]
    }
