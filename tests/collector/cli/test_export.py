"""`tensortap export`, and the import of what it writes, against real collectors."""

import gzip
import json
import os
import pty
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_collector.cli.files import import_
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.json import to_json
from tensortap_proto import otlp
from tests.support.batches import anomaly, batch, bulky_span, error, span
from tests.support.collector import clean_environment, running_collector
from tests.support.otlp_sink import Sink

SAMPLES = Path(__file__).parents[4] / "shared/data/otlp"


def sent_by_a_worker():
    # Protobuf writes fields in their numbers' order. The agent does not, and nor does this.
    failure = batch(anomaly("h.3.mlp"), span()).data + b"\x0a\x04\x1a\x00\x0a\x00"
    point = {"name": "queue", "gauge": {"data_points": [{"as_int": 3, "time_unix_nano": 5 << 50}]}}
    metrics = Signal.METRICS.request_type(
        resource_metrics=[{"scope_metrics": [{"metrics": [point]}]}]
    )
    return [
        ("traces", failure),
        ("logs", batch(error("out of memory"), service="search").data),
        ("metrics", metrics.SerializeToString()),
        ("traces", batch(*(bulky_span(40_000, trace=2) for _ in range(4))).data),
    ]


SENT = sent_by_a_worker()


@pytest.fixture(scope="module")
def source():
    with running_collector() as running:
        for signal, data in SENT:
            headers = {"content-type": "application/x-protobuf"}
            running.client.post(f"/v1/{signal}", content=data, headers=headers).raise_for_status()
        yield running


@pytest.fixture(scope="module")
def target():
    with running_collector() as running:
        yield running


@pytest.fixture
def sink(monkeypatch):
    monkeypatch.setattr(otlp, "LONGEST_BACKOFF", 0.01)
    with Sink() as running:
        yield running


def cli(collector, *words):
    return CliRunner().invoke(app, [*map(str, words), "--url", collector.url])


def counts(collector):
    issues = {issue["title"]: issue["count"] for issue in collector.api("issues")["issues"]}
    return collector.api("status")["stored"], issues


def test_an_export_carries_everything_over_and_nothing_is_counted_twice(source, target, tmp_path):
    path, original = tmp_path / "all.jsonl.gz", counts(source)
    exported = cli(source, "export", "-o", path)
    assert "6 spans, 1 log record, 1 data point" in exported.stdout
    assert len(gzip.decompress(path.read_bytes()).splitlines()) == len(SENT)

    before, _ = counts(target)
    assert "already stored" not in cli(target, "import", path).stdout
    for collector in (target, source):
        again = cli(collector, "import", path)
        assert (again.exit_code, "already stored" in again.stdout) == (0, True)
    stored, issues = counts(target)
    assert ({key: stored[key] - before[key] for key in stored}, issues) == original
    assert counts(source) == original
    assert target.api(f"traces/{1:032x}") == source.api(f"traces/{1:032x}")


def test_standard_output_holds_only_the_lines_that_the_filters_keep(source):
    def keys(*filters):
        result = cli(source, "export", *filters)
        assert result.exit_code == 0
        return [next(iter(json.loads(line))) for line in result.stdout.splitlines()]

    assert keys("--service", "search") == ["resourceLogs"]
    assert keys("--signal", "logs", "--signal", "metrics") == ["resourceLogs", "resourceMetrics"]
    assert keys("--until", "2001-01-01") == ["resourceMetrics"]
    assert keys("--since", "15m") == []


def test_a_failed_export_leaves_the_earlier_file(source, tmp_path):
    path = tmp_path / "kept.jsonl"
    path.write_text("earlier")
    result = cli(source, "export", "-o", path, "--since", "1m", "--until", "2m")
    assert (result.exit_code, "until must be" in result.stderr) == (2, True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
    assert "No such file" in cli(source, "export", "-o", tmp_path / "absent" / "x").stderr


@pytest.mark.parametrize("over_grpc", [True, False])
def test_a_replay_retries_halves_and_sends_only_its_own_headers(
    source, sink, tmp_path, monkeypatch, over_grpc
):
    (tmp_path / "headers").write_bytes(b"\xef\xbb\xbfX-Scope-OrgID: ml\r\n\r\n")
    monkeypatch.setenv("TENSORTAP_TOKEN", "the-collectors-own")
    sink.refuse(times=2)
    sink.largest = 100_000
    endpoint = f"grpc://{sink.endpoint}" if over_grpc else sink.http_endpoint
    options = ("--signal", "traces,logs", "--to-headers-file", tmp_path / "headers", "--json")
    result = cli(source, "export", "--to", endpoint, *options)

    totals = {"spans": 6, "logs": 1, "metric_points": 0, "refused": 0}
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"to": endpoint, **totals})
    assert (len(sink.spans), len(sink.logs)) == (6, 1)
    assert SENT[0][1] in [request.payload for request in sink.requests]
    assert all(request.headers["x-scope-orgid"] == "ml" for request in sink.requests)
    assert not any("authorization" in request.headers for request in sink.requests)


def test_what_an_endpoint_refuses_is_counted_and_the_rest_is_sent(source, sink):
    partial = {"rejected_spans": 1, "error_message": "too old\x1b[2J"}
    sink.reply = ExportTraceServiceResponse(partial_success=partial).SerializeToString()
    result = cli(source, "export", "--to", f"grpc://{sink.endpoint}", "--signal", "traces,metrics")
    assert result.exit_code == 1
    assert "4 spans" in result.stdout
    assert "refused 3 more" in result.stdout
    assert "takes no metrics" in result.stderr
    assert result.stderr.count("too old\\x1b[2J") == 1


def test_a_replay_that_cannot_work_says_why(source, sink):
    sink.refuse(grpc.StatusCode.UNAUTHENTICATED)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for words, status, message in (
            (["--to", f"grpc://{sink.endpoint}"], 5, "--to-headers-file"),
            (["--to", f"http://127.0.0.1:{closed.getsockname()[1]}"], 3, "cannot deliver"),
            (["--to", sink.endpoint], 2, "--to: expected grpc://HOST:PORT"),
            (["--to", sink.http_endpoint, "--to-ca-file", "absent.pem"], 2, "--to-ca-file"),
            (["--to", sink.http_endpoint, "-o", "file"], 2, "not both"),
        ):
            result = cli(source, "export", *words)
            assert (result.exit_code, message in result.stderr) == (status, True), result.stderr


def test_bad_lines_and_spans_are_named_and_the_rest_is_stored(target, tmp_path):
    invalid = span(trace=11)
    invalid.span_id = bytes(8)
    good = json.dumps(to_json(batch(span(trace=11), invalid).request))
    (tmp_path / "mixed.jsonl").write_text(f"{good}\n" + "junk\n" * 12)
    result = cli(target, "import", tmp_path / "mixed.jsonl", "--service", "renamed", "--json")

    (found,) = json.loads(result.stdout)["imports"]
    assert (result.exit_code, found["sent"], found["rejected"], found["problems"]) == (1, 1, 1, 13)
    for message in ("line 1: the collector rejected", "line 2: not valid JSON", "3 more problems"):
        assert message in result.stderr
    assert "renamed" in json.dumps(target.api(f"traces/{11:032x}"))


def test_a_large_request_goes_in_pieces_that_are_known_again(target, tmp_path, monkeypatch):
    monkeypatch.setattr(import_, "_LARGEST_REQUEST", 12_000)
    path = tmp_path / "large.json"
    path.write_text(json.dumps(to_json(batch(*(bulky_span(trace=12) for _ in range(8))).request)))
    assert cli(target, "import", path).stdout.startswith("8 spans  ")
    assert cli(target, "import", path).stdout.startswith("8 spans, already stored")
    assert len(target.api(f"traces/{12:032x}")["resourceSpans"]) == 4


def test_an_import_reads_a_pipe_and_shows_a_bar_on_a_terminal(target):
    screen, terminal = pty.openpty()
    done = subprocess.run(
        [sys.executable, "-m", "tensortap_collector", "import", "-", "--url", target.url],
        input=gzip.compress(json.dumps(to_json(batch(span(trace=13)).request)).encode()),
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=clean_environment(TERM="xterm", PYTHONUTF8="1"),
        timeout=60,
        check=True,
    )
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert "━" in shown.read(1 << 16).decode(errors="replace")
    assert done.stdout == b"1 span  -\n"


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs OpenTelemetry's examples")
def test_opentelemetrys_own_examples_are_stored(target):
    result = cli(target, "import", *sorted(SAMPLES.glob("*.json")), "--json")
    assert result.exit_code == 0, result.stderr
    assert [each["sent"] for each in json.loads(result.stdout)["imports"]] == [1, 1, 4, 1]
