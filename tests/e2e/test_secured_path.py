"""Worker, relay, collector and destination, with mutual TLS and a token of its own on each hop."""

import contextlib
import signal
import subprocess
import sys
from types import SimpleNamespace

import grpc
import pytest

from tests.support.certificates import Certificates
from tests.support.collector import clean_environment, running_collector, wait_for
from tests.support.otlp_sink import Sink
from tests.support.relay import running_relay

TOKENS = {name: f"{name}-5f0c1d2e3a4b6978a1b2" for name in ("relay", "ingest", "read", "admin")}
EXPORT_TOKEN, PASSWORD = "export-5f0c1d2e3a4b6978a1b2", "correct-horse-7"
WORKER = f"""
import ctypes, resource, tensortap as tap

def launch_kernel():
    ctypes.string_at(0)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
tap.init(service="llm")
with tap.event("session", "generate"):
    pass
assert tap.flush(timeout=60)
tap.logger("weights").error("cannot read postgres://llm:{PASSWORD}@db/weights")
launch_kernel()
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """What is left once a worker has logged an error and crashed, with only the relay beside it."""
    folder = tmp_path_factory.mktemp("path")
    files = Certificates(folder)
    with contextlib.ExitStack() as stack:
        pair = files.server_key.read_bytes(), files.server_cert.read_bytes()
        credentials = grpc.ssl_server_credentials([pair], files.ca.read_bytes(), True)
        sink = stack.enter_context(Sink(credentials=credentials))
        collector = stack.enter_context(_collector(files, sink))
        relay = stack.enter_context(_relay(files, collector, folder))
        worker = _run_worker(files, relay, folder)

        def issues():
            found = {issue["kind"]: issue for issue in collector.api("issues")["issues"]}
            return {"error", "crash"} <= found.keys() and found

        found = wait_for(issues, timeout=90)
        sink.wait_for(lambda: len(sink.logs) >= 2 and sink.spans, timeout=60)
        yield SimpleNamespace(
            worker=worker, relay=relay, collector=collector, sink=sink, issues=found
        )


def _collector(files, sink):
    config = f"""
        [[export]]
        endpoint = "grpcs://{sink.endpoint}"
        headers = {{ authorization = "Bearer {EXPORT_TOKEN}" }}
        ca_file = "{files.ca}"
        cert_file = "{files.client_cert}"
        key_file = "{files.client_key}"
    """
    env = files.server_environment(mutual=True)
    env |= {f"TENSORTAP_{use.upper()}_TOKEN": TOKENS[use] for use in ("ingest", "read", "admin")}
    tls = files.client_context(mutual=True)
    return running_collector(config=config, env=env, token=TOKENS["read"], tls=tls)


def _relay(files, collector, folder):
    env = files.server_environment(mutual=True) | {
        "TENSORTAP_INGEST_TOKEN": TOKENS["relay"],
        "TENSORTAP_UPSTREAM_TOKEN": TOKENS["ingest"],
        "TENSORTAP_UPSTREAM_CA_FILE": str(files.ca),
        "TENSORTAP_UPSTREAM_CERT_FILE": str(files.client_cert),
        "TENSORTAP_UPSTREAM_KEY_FILE": str(files.client_key),
    }
    return running_relay(f"grpcs://{collector.grpc}", folder / "spool", env=env)


def _run_worker(files, relay, folder):
    env = clean_environment(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"https://{relay.grpc}",
        OTEL_EXPORTER_OTLP_CERTIFICATE=str(files.ca),
        OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE=str(files.client_cert),
        OTEL_EXPORTER_OTLP_CLIENT_KEY=str(files.client_key),
        TENSORTAP_TOKEN=TOKENS["relay"],
        TENSORTAP_SPOOL_DIR=str(folder / "spool"),
    )
    command = [sys.executable, "-c", WORKER]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_a_span_reaches_the_destination_with_only_that_hops_token(path):
    assert path.sink.span("generate")
    assert {each.headers["authorization"] for each in path.sink.requests} == {
        f"Bearer {EXPORT_TOKEN}"
    }


def test_the_relay_reports_a_segfault_with_its_stack_and_the_error_before_it(path):
    crash = path.collector.api(f"issues/{path.issues['crash']['id']}")

    assert path.worker.returncode == -signal.SIGSEGV
    assert (crash["count"], path.issues["error"]["count"]) == (1, 1)
    assert "launch_kernel" in crash["samples"][0]["stack"]


def test_a_crashed_worker_is_no_longer_listed_as_live(path):
    def states():
        return [worker["state"] for worker in path.collector.api("workers")["workers"]]

    assert wait_for(lambda: "live" not in states() and states()) != ["vanished"]


def test_no_secret_is_in_the_telemetry_or_in_any_log(path):
    texts = [path.worker.stderr, path.relay.output(), path.collector.output()]
    texts += [str(path.sink.logs), str(path.issues)]

    assert "cannot read postgres://" in path.issues["error"]["title"]
    for secret in (*TOKENS.values(), EXPORT_TOKEN, PASSWORD):
        assert secret not in "\n".join(texts)
