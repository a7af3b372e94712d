"""Rotel, an OTLP collector written by others in Rust, as a process on free loopback ports."""

import contextlib
import importlib.util
import os
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.collector import wait_for


@dataclass(frozen=True)
class Rotel:
    process: subprocess.Popen
    grpc: str  # HOST:PORT
    http: str


@contextlib.contextmanager
def running_rotel(export_to, *options):
    """Yield a `Rotel` that forwards over gRPC to `export_to`, a HOST:PORT."""
    program = Path(importlib.util.find_spec("rotel").origin).with_name("rotel-agent")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [a.getsockname(), b.getsockname()]
    grpc, http = (f"{host}:{port}" for host, port in addresses)
    command = [
        *(program, "start", "--otlp-grpc-endpoint", grpc, "--otlp-http-endpoint", http),
        *("--exporter", "otlp", "--otlp-exporter-endpoint", f"http://{export_to}", *options),
    ]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("ROTEL_", "OTEL_"))}
    with subprocess.Popen(command, env=environment) as process:

        def listens():
            assert process.poll() is None, "Rotel exited"
            with contextlib.suppress(ConnectionRefusedError):
                for address in addresses:
                    socket.create_connection(address).close()
                return True

        try:
            wait_for(listens)
            yield Rotel(process, grpc, http)
        finally:
            process.kill()
