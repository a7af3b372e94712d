"""These tests run a real engine, which `make test-vllm` or `make test-sglang` installs and names.

`contract/` holds what every engine must do, and `test_ENGINE*.py` what is particular to one.
"""

import contextlib
import importlib
import os

import pytest

from tests.engines.models import poisoned_copy

ENGINE = os.environ.get("ENGINE", "vllm") if os.environ.get("ENGINE_ENVIRONMENT") else None
collect_ignore_glob = [f"test_{other}*" for other in ("vllm", "sglang") if other != ENGINE]
collect_ignore = [] if ENGINE else ["contract"]


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return poisoned_copy(tmp_path_factory.mktemp("models") / "small", layers=4)


@pytest.fixture(scope="module")
def collector():
    from tests.support.collector import running_collector

    with running_collector(config="heartbeat_seconds = 2") as running:
        yield running


@pytest.fixture(scope="module")
def serve(collector, small_model, tmp_path_factory):
    """Starts a server under a service's name. Those that still run are killed with the module."""
    from tests.engines import asking

    usual = importlib.import_module(f"tests.engines.{ENGINE}_server").Server

    def start(service, model, *options, mode="1", env=(), kind=usual, **keywords):
        variables = {
            f"TENSORTAP_{kind.NAME.upper()}": mode,
            "OTEL_SERVICE_NAME": service,
            "OTEL_BSP_SCHEDULE_DELAY": "500",  # Most tests wait for a span.
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{collector.grpc}",
            **dict(env),
        }
        if model == small_model:
            asking.serving_cuts.add(service)
        directory = tmp_path_factory.mktemp(service) / "server"
        server = kind(directory, model, *options, env=variables, **keywords)
        servers.callback(server.close)
        server.on_ready = lambda: asking.resolve_pauses(collector, service)
        return server

    with contextlib.ExitStack() as servers:
        yield start
