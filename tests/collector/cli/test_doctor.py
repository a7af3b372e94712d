"""`tensortap doctor`, against real receivers and Redis, each broken in one way."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path

import grpc
import pytest
import trustme
from typer.testing import CliRunner

import tensortap
from tensortap._delivery.spool import files
from tensortap_collector.cli.app import app
from tensortap_collector.cli.doctor import gpu
from tensortap_collector.cli.variables import unknown_variables
from tensortap_proto.fleet_pb2 import Check
from tests.support import nvml
from tests.support.certificates import Certificates
from tests.support.collector import clean_environment, running_collector
from tests.support.heartbeats import beat, heartbeat
from tests.support.redis_server import RedisServer

DELIVERY = ("endpoint", "tls", "token")
OTLP = "OTEL_EXPORTER_OTLP_"


def doctor(*arguments, env=None):
    """Each check's findings, as "status: detail fix"."""
    result = CliRunner().invoke(
        app, ["doctor", "--json", *arguments], env=env, catch_exceptions=False
    )
    report, found = json.loads(result.stdout), {}
    for one in report["checks"]:
        assert bool(one["fix"]) == (one["status"] in ("warning", "failed"))
        line = f"{one['status']}: {one['detail']} {one['fix'] or ''}\n"
        found[one["check"]] = found.get(one["check"], "") + line
    assert "secret" not in result.output
    assert report["ok"] == all(one["status"] != "failed" for one in report["checks"])
    assert result.exit_code == (0 if report["ok"] else 1)
    return found


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def redis():
    with RedisServer("--appendonly", "yes") as server:
        yield server


@pytest.fixture(scope="module")
def collector(certificates, redis):
    tokens = {f"TENSORTAP_{name.upper()}_TOKEN": f"{name}-secret" for name in ("ingest", "read")}
    env = certificates.server_environment(mutual=True) | tokens
    tls = certificates.client_context(mutual=True)
    with running_collector(redis=redis.url, env=env, token="read-secret", tls=tls) as collector:
        yield collector


@pytest.fixture(params=["grpc", "http/protobuf"])
def worker(request, collector, certificates):
    """The variables of a worker that is set up well."""
    address = collector.grpc if request.param == "grpc" else collector.http
    return {
        f"{OTLP}PROTOCOL": request.param,
        f"{OTLP}ENDPOINT": f"https://{address}",
        f"{OTLP}CERTIFICATE": str(certificates.ca),
        f"{OTLP}CLIENT_CERTIFICATE": str(certificates.client_cert),
        f"{OTLP}CLIENT_KEY": str(certificates.client_key),
        "TENSORTAP_TOKEN": "ingest-secret",
    }


@pytest.fixture
def closed():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_a_good_setup_passes_and_stores_nothing(worker, collector):
    found = doctor("settings", *DELIVERY, "spool", env=worker)
    assert [text[:3] for text in found.values()] == ["ok:"] * 5
    assert not any(collector.api("status")["stored"].values())


@pytest.mark.parametrize(
    ("change", "check", "says"),
    [
        ({"TENSORTAP_TOKEN": ""}, "token", "none is set.*TENSORTAP_TOKEN"),
        ({"TENSORTAP_TOKEN": "read-secret"}, "token", "refuses it.*ingest token"),
        ({f"{OTLP}CERTIFICATE": ""}, "tls", f"cannot trust.*{OTLP}CERTIFICATE"),
        (
            {f"{OTLP}CLIENT_CERTIFICATE": "", f"{OTLP}CLIENT_KEY": ""},
            "tls",
            f"needs a client certificate.*{OTLP}CLIENT_KEY",
        ),
        ({"TENSORTAP_STUCK_STEP": "soon"}, "settings", "TENSORTAP_STUCK_STEP must be"),
    ],
)
def test_one_mistake_fails_one_check(worker, change, check, says):
    found = doctor(*DELIVERY, env=worker | change)
    assert [name for name, text in found.items() if text.startswith("failed")] == [check]
    assert re.search(says, found[check])


def test_tls_on_one_side_only_is_named(worker, sink):
    plain = worker[f"{OTLP}ENDPOINT"].replace("https", "http")
    assert "expects TLS" in doctor("tls", "--endpoint", plain, env=worker)["tls"]
    found = doctor("tls", "--endpoint", f"https://{sink.endpoint}", env=worker)
    assert "does not speak TLS" in found["tls"]


@pytest.mark.parametrize(
    ("name", "days", "says"),
    [
        ("127.0.0.1", 3, "warning: .* 2 days left"),
        ("127.0.0.1", -1, "failed: .*expired.*Renew"),
        ("other.test", 99, "failed: .*mismatch.*Use a name"),
    ],
)
def test_a_certificate_that_ends_or_has_another_name_is_named(tmp_path, name, days, says):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert(name, not_after=datetime.now(UTC) + timedelta(days))
    pair = (issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes())

    class Anything(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.unary_unary_rpc_method_handler(lambda request, context: b"")

    server = grpc.server(ThreadPoolExecutor(1), [Anything()])
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        env = {f"{OTLP}CERTIFICATE": str(tmp_path / "ca.pem")}
        assert re.match(says, doctor("tls", "--endpoint", f"127.0.0.1:{port}", env=env)["tls"])
    finally:
        server.stop(0).wait()


def test_a_closed_port_a_wrong_one_and_a_missing_service_are_told_apart(closed, sink, tmp_path):
    for endpoint in (closed, f"unix:{tmp_path}/none"):
        assert "Start `tensortap collector`" in doctor("tls", "--endpoint", endpoint)["endpoint"]
    http = {f"{OTLP}PROTOCOL": "http/protobuf"}
    assert "Check the port" in doctor("endpoint", "--endpoint", sink.endpoint, env=http)["endpoint"]
    sink.refuse(grpc.StatusCode.UNIMPLEMENTED)
    assert "OTEL_LOGS_EXPORTER=none" in doctor("endpoint", "--endpoint", sink.endpoint)["endpoint"]


def test_the_spool_must_be_writable_roomy_and_moving(tmp_path, spool_dir):
    def spool(**variables):
        env = {f"TENSORTAP_SPOOL_{name}": str(value) for name, value in variables.items()}
        return doctor("spool", env=env)["spool"]

    assert spool(DIR=tmp_path / "new").startswith("ok")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    assert spool(DIR=tmp_path / "file" / "spool").startswith("failed")
    assert "may need" in spool(BYTES=10**17)
    assert "switched off" in spool(BYTES=0)
    batch = spool_dir / f"v1-{'0' * 12}-{'0' * 24}" / files.name(files.Priority.LOGS, 1, "logs")
    batch.parent.mkdir()
    batch.touch()
    assert spool().startswith("ok")
    os.utime(batch, (0, batch.stat().st_mtime - 3600))
    assert "for up to 60 min" in spool()


def test_the_api_and_its_redis_are_checked_through_the_collector(collector, certificates, redis):
    def ask(token):
        env = {
            "TENSORTAP_TOKEN": token,
            "TENSORTAP_CA_FILE": str(certificates.ca),
            "TENSORTAP_CERT_FILE": str(certificates.client_cert),
            "TENSORTAP_KEY_FILE": str(certificates.client_key),
        }
        return doctor("api", "redis", "--url", collector.url, env=env)

    assert [text[:3] for text in ask("read-secret").values()] == ["ok:", "ok:"]
    assert re.match("failed: .*read token", ask("ingest-secret")["api"])
    redis.client.config_set("min-replicas-to-write", 1)
    try:
        assert "cannot keep batches" in ask("read-secret")["redis"]
    finally:
        redis.client.config_set("min-replicas-to-write", 0)


def test_live_workers_whose_checks_are_impaired_are_a_warning(closed):
    packed = Check(name="checksums", state=Check.PARTIAL, reason="9 are packed")
    blind = Check(name="probes", state=Check.UNAVAILABLE)
    with running_collector() as own:

        def found():
            return doctor("workers", "--url", own.url)["workers"]

        assert found().startswith("skipped")
        beat(own, heartbeat("w0", checks=[Check(name="probes"), Check(state=Check.OFF)]))
        beat(own, heartbeat("gone", checks=[blind], goodbye=True))
        assert re.match("ok: .* 1 live worker", found())
        beat(own, heartbeat("w1", checks=[blind, packed]))
        beat(own, heartbeat("w2", checks=[packed]))
        first, second = found().splitlines()
    assert first.startswith("warning: checksums: partial on 2 workers of llm: 9 are packed")
    assert re.match("warning: probes: unavailable on 1 worker .*tensortap workers w1", second)
    assert doctor("workers", "--url", f"http://{closed}")["api"].startswith("failed")


def test_redis_must_answer_and_keep_what_it_acknowledges(redis, closed):
    assert doctor("redis", "--redis", redis.url)["redis"].startswith("ok")
    assert "Start Redis" in doctor("redis", "--redis", f"redis://:secret@{closed}")["redis"]
    lossy = ("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru", "--appendonly", "no")
    with RedisServer(*lossy) as server:
        found = doctor("redis", "--redis", server.url)["redis"]
        assert server.client.dbsize() == 0
    assert re.search("noeviction.*\n.*Raise maxmemory.*\n.*appendonly yes", found)


def test_a_config_file_from_windows_is_valid_and_an_unknown_setting_is_named(tmp_path):
    def check(content):
        (tmp_path / "collector.toml").write_bytes(content)
        return doctor("config", "--config", str(tmp_path / "collector.toml"))["config"]

    assert check(b"\xef\xbb\xbf\r\nworkers = 2 \r\n\r\n").startswith("ok")
    assert "wokers: unknown setting; did you mean workers?" in check(b"wokers = 2")
    assert "save it as UTF-8" in check("workers = 2".encode("utf-16"))


def test_a_misspelt_variable_is_named_and_those_of_kubernetes_are_not():
    env = {
        "TENSORTAP_RETENTON_BYTES": "1",
        "TENSORTAP_ENDPOINT": "secret",
        "TENSORTAP_UPSTREAM_TOKEN_FILE": "token",
        "TENSORTAP_SERVICE_HOST": "10.0.0.1",
        "TENSORTAP_COLLECTOR_PORT_4317_TCP_ADDR": "10.0.0.1",
    }
    endpoint, retention = doctor("settings", env=env)["settings"].splitlines()
    assert f"did you mean {OTLP}ENDPOINT?" in endpoint
    assert "did you mean TENSORTAP_RETENTION_BYTES?" in retention
    for command in ("collector", "relay"):
        result = CliRunner().invoke(app, [command, "--grpc", "nonsense"], env=env)
        assert "TENSORTAP_RETENTON_BYTES is not a setting" in result.stderr


def test_what_the_agent_would_ignore_is_a_warning():
    found = doctor("settings", env={"OTEL_TRACES_SAMPLER": "xray"})["settings"]
    assert re.match("warning: OTEL_TRACES_SAMPLER must be .* ignored", found)


def test_every_variable_that_the_agent_reads_is_known(monkeypatch):
    for path in Path(tensortap.__file__).parent.rglob("*.py"):
        for name in re.findall(r'"(TENSORTAP_[A-Z_]+)"', path.read_text()):
            monkeypatch.setenv(name, "1")
    assert unknown_variables() == []


def test_each_visible_gpu_is_examined(monkeypatch, tmp_path):
    fake = nvml.fake_nvml()
    fake.nvmlDeviceGetTotalEccErrors = lambda device, *_: 2 * (device.value == 2)
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    found = doctor("gpu", env={"CUDA_VISIBLE_DEVICES": "0,GPU-b,7"})["gpu"]
    assert re.match(r"ok: GPU-a \(H100\).*\nwarning: GPU-b.*ECC.*\nfailed: .* GPU 7", found)
    assert "hides" in doctor("gpu", env={"CUDA_VISIBLE_DEVICES": "-1"})["gpu"]

    fake.nvmlInit = nvml.fail
    monkeypatch.setattr(gpu, "_DEVICE", tmp_path / "absent")
    assert [text[:7] for text in doctor("gpu", "triton").values()] == ["skipped"] * 2
    monkeypatch.setattr(gpu, "_DEVICE", tmp_path)
    assert "nvidia-smi" in doctor("gpu")["gpu"]
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert re.match(r"warning: .*pip install .*\[gpu\]", doctor("gpu")["gpu"])


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
def test_triton_needs_a_compiler_and_a_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu.sysconfig, "get_path", lambda name: tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "gcc" in gpu.check_triton(has_gpu=True).fix
    monkeypatch.setenv("CC", sys.executable)
    assert "python3-dev" in gpu.check_triton(has_gpu=True).fix
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "Python.h" / "cache"))
    assert "TRITON_CACHE_DIR" in gpu.check_triton(has_gpu=True).fix


@pytest.mark.slow
def test_a_probe_runs_apart_and_its_last_words_are_shown(monkeypatch):
    assert gpu.probe("cpu").status == "ok"
    monkeypatch.setattr(gpu, "_PROBE", "raise RuntimeError('no kernel image')")
    assert gpu.probe("cuda").detail == "a probe failed: RuntimeError: no kernel image"


def test_it_runs_without_the_collector_extra_and_prints_only_text(sink):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['typer', 'rich', 'httpx', 'redis']));"
        "from tensortap_collector.__main__ import main; main()"
    )
    sink.refuse(grpc.StatusCode.UNAUTHENTICATED)
    result = subprocess.run(
        [sys.executable, "-c", program, "doctor", "--endpoint", sink.endpoint],
        capture_output=True,
        text=True,
        env=clean_environment(CUDA_VISIBLE_DEVICES="", **{"TENSORTAP_TOKEN\x1b": "x"}),
    )
    assert (result.returncode, result.stderr) == (1, "")
    assert re.search(r"failed +token .*\n +fix: +Put", result.stdout)
    assert re.search("skipped +redis .*collector extra", result.stdout)
    assert "TENSORTAP_TOKEN\\x1b is not a setting" in result.stdout
