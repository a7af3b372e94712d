"""OTEL_* variables are shared with other SDKs, so no value of one may stop the worker."""

import os
import subprocess
import sys

import pytest

import tensortap as tap
from tensortap._base import env
from tensortap._delivery.destination import read_destination
from tensortap._delivery.settings import read_settings

OTLP = "OTEL_EXPORTER_OTLP_"
ODD = ["xray", "-1", "1e999", "nan", "9" * 5000, "10s", "a=b,c", "http://[", "\udcff", "unix:", "²"]


@pytest.fixture
def destination(monkeypatch):
    def destination(endpoint=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(OTLP + name, value)
        return read_destination("traces", endpoint)

    return destination


def test_no_value_of_any_variable_is_refused(monkeypatch):
    read, first = set(), env.first
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "traceidratio")
    monkeypatch.setattr(env, "first", lambda *names: read.update(names) or first(*names))
    read_settings()
    shared = sorted(name for name in read if name.startswith("OTEL_"))
    assert len(shared) > 40
    for name in shared:
        for value in ODD:
            with monkeypatch.context() as patch, env.collect_warnings():
                patch.setenv(name, value)
                assert len(read_settings().destinations) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0"),
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "-1"),
        (f"{OTLP}COMPRESSION", "deflate"),
        (f"{OTLP}TIMEOUT", "1s"),
        (f"{OTLP}INSECURE", "1"),
        (f"{OTLP}ENDPOINT", "http://localhost:port"),
        (f"{OTLP}ENDPOINT", "http://me:s3cret@localhost"),
        (f"{OTLP}HEADERS", "s3cret"),
        (f"{OTLP}HEADERS", "key=s3cret%0A"),
    ],
)
def test_a_bad_value_gives_one_warning_and_the_default(name, value, monkeypatch, caplog):
    usual = read_settings()
    monkeypatch.setenv(name, value)
    assert read_settings() == usual
    (warning,) = caplog.messages
    assert name in warning
    assert "s3cret" not in warning


def test_only_what_is_bad_is_ignored(destination):
    found = destination(TRACES_COMPRESSION="zstd", COMPRESSION="gzip", HEADERS="a=1,b,c d=2,e=3")
    assert (found.gzip, found.headers) == (True, (("a", "1"), ("e", "3")))


@pytest.mark.parametrize(("value", "seconds"), [("10", 10), ("2.5", 2.5), ("500", 0.5)])
def test_a_timeout_that_is_meant_as_seconds_is_read_so(value, seconds, destination):
    assert destination(TIMEOUT=value).timeout == seconds


@pytest.mark.parametrize(
    ("protocol", "endpoint", "expected"),
    [
        ("", "http://localhost:4317", "grpc"),
        ("", "dns:///localhost:4317", "grpc"),
        ("", "http://localhost:4318", "http/protobuf"),
        ("", "https://localhost/otlp", "http/protobuf"),
        ("http/json", "https://localhost", "http/protobuf"),
        ("http/json", "http://localhost:4317", "grpc"),
        ("thrift", "http://localhost:9", "grpc"),
        ("grpc", "http://localhost:4318/v1/traces", "grpc"),
        ("http/protobuf", "grpc://localhost:9", "grpc"),
    ],
)
def test_the_protocol_suits_the_endpoint(protocol, endpoint, expected, destination):
    found = destination(PROTOCOL=protocol, ENDPOINT=endpoint)
    assert (found.host, found.protocol) == ("localhost", expected)


def test_a_bad_value_never_weakens_tls(destination, tmp_path):
    assert destination("collector.invalid:4317", INSECURE="0").tls
    missing = tmp_path / "missing.pem"
    assert destination("localhost:4317", CERTIFICATE=str(missing)).tls.certificate == missing


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_batches_wait_for_a_certificate_that_is_missing(protocol, sink, monkeypatch, tmp_path):
    monkeypatch.setenv(f"{OTLP}PROTOCOL", protocol)
    monkeypatch.setenv(f"{OTLP}CERTIFICATE", str(tmp_path / "missing.pem"))
    tap.init(endpoint=sink.endpoint)
    tap.begin("op", "kept").end()
    assert not tap.flush(0.3)
    assert all(name.endswith("retries") for name in tap.counters())
    tap.shutdown(0.3)


def test_a_worker_delivers_under_settings_meant_for_another_sdk(sink):
    foreign = {
        f"{OTLP}ENDPOINT": sink.http_endpoint,
        f"{OTLP}PROTOCOL": "http/json",
        "OTEL_SDK_DISABLED": "0",
        "OTEL_RESOURCE_ATTRIBUTES": "zone,rack=7,service.instance.id=\udcff",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
        **dict.fromkeys(["OTEL_TRACES_SAMPLER", "OTEL_PROPAGATORS", "OTEL_PYTHON_CONTEXT"], "xray"),
        "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "xray",
    }
    program = "import tensortap as t; t.init(); t.begin('op', 'sent').end(); assert t.shutdown(20)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | foreign, check=True)
    assert [span.name for span in sink.spans] == ["sent"]
    assert sink.resources[-1]["rack"] == "7"
