"""`tensortap import`, against a real collector."""

import gzip
import json
import socket
from datetime import datetime
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_collector.cli.files import import_
from tests.support.collector import running_collector

DATA = Path(__file__).parents[2] / "data"
ALEXNET = Path(__file__).parents[4] / "shared/data/traces/kineto-alexnet-a100.json"


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


@pytest.fixture
def cli(collector):
    return lambda *words: CliRunner().invoke(app, [*map(str, words), "--url", collector.url])


def stored(collector, trace_id):
    groups = collector.api(f"traces/{trace_id}")["resourceSpans"]
    return [span for group in groups for scope in group["scopeSpans"] for span in scope["spans"]]


def write_operators(path, how_many):
    operator = {"ph": "X", "cat": "cpu_op", "name": path.stem, "dur": 1}
    path.write_text(json.dumps([{**operator, "ts": 2 * at} for at in range(how_many)]))
    return path


def test_an_old_profile_is_stored_once_and_shown_as_a_tree(cli, collector, tmp_path):
    packed = tmp_path / "copy.json.gz"
    packed.write_bytes(gzip.compress((DATA / "kineto.json").read_bytes()))
    before = collector.api("status")["stored"]["spans"]
    first, second = cli("import", DATA / "kineto.json"), cli("import", packed)

    trace_id = first.stdout.split()[0]
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert second.stdout.startswith(f"{trace_id}  16 spans, already stored")
    assert collector.api("status")["stored"]["spans"] - before == 16
    tree = cli("trace", trace_id).stdout
    assert "kineto.json  pytorch" in tree
    assert tree.index("aten::addmm") < tree.index("─ gemm") < tree.index("aten::copy_")
    starts = {span["name"]: span["startTimeUnixNano"] for span in stored(collector, trace_id)}
    assert int(starts["gemm"]) == 1_700_000_000_001_205_000


def test_an_onnx_runtime_profile_is_dated_by_its_name(cli, collector, tmp_path):
    path = tmp_path / "onnxruntime_profile__2024-03-01_12-00-00_250.json"
    path.write_bytes((DATA / "onnxruntime.json").read_bytes())
    (result,) = json.loads(cli("import", path, "--json", "--service", "embed").stdout)["imports"]

    starts = {s["name"]: s["startTimeUnixNano"] for s in stored(collector, result["trace_id"])}
    noon = int(datetime(2024, 3, 1, 12).timestamp()) * 10**9
    assert int(starts["model_run"]) == noon + 250_400_000
    assert "embed" in cli("trace", result["trace_id"]).stdout
    assert "already stored" in cli("import", DATA / "onnxruntime.json").stdout


def test_an_interrupted_import_is_finished_by_the_next(cli, collector, tmp_path, monkeypatch):
    path, send = write_operators(tmp_path / "many.json", 1200), import_._send

    def send_then_stop(*arguments):
        send(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(import_, "_send", send_then_stop)
        assert cli("import", path).exit_code
    (result,) = json.loads(cli("import", path, "--json").stdout)["imports"]
    assert result["sent"] == 701
    assert len(stored(collector, result["trace_id"])) == 1201


@pytest.mark.parametrize(("refusal", "status", "posts"), [(503, 0, 2), (413, 1, 1)])
def test_only_a_busy_collector_is_asked_again(cli, tmp_path, monkeypatch, refusal, status, posts):
    send, seen = httpx.Client.send, []

    def refuse_first_post(client, request, **options):
        seen.append(request.method)
        if request.method == "POST" and seen.count("POST") == 1:
            return httpx.Response(refusal, request=request)
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", refuse_first_post)
    result = cli("import", write_operators(tmp_path / f"{refusal}.json", 3))
    assert (result.exit_code, seen.count("POST")) == (status, posts)


def test_bad_files_are_named_with_their_cause_and_the_others_are_stored(cli, tmp_path):
    (tmp_path / "cut.json").write_bytes((DATA / "kineto.json").read_bytes()[:900])
    (tmp_path / "list.json").write_text("[1, 2]")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(300 << 20)
    bad = [tmp_path / f"{name}.json" for name in ("cut", "list", "huge", "absent\x1b")]
    result = cli("import", *bad, write_operators(tmp_path / "good.json", 9), "--max-spans", 4)

    assert result.exit_code == 1
    assert "5 spans" in result.stdout
    for message in (
        "cut.json: cut short",
        "list.json: not a PyTorch or ONNX Runtime profile",
        "huge.json: too big: the limit is 256 MiB",
        "absent\\x1b.json: No such file",
        "good.json: left out the 5 shortest spans",
    ):
        assert message in result.stderr


def test_an_absent_collector_is_explained():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        result = CliRunner().invoke(app, ["import", str(DATA / "kineto.json"), "--url", url])
    assert result.exit_code == 3
    assert "cannot reach a collector" in result.stderr


@pytest.mark.skipif(not ALEXNET.exists(), reason="needs the A100 traces")
def test_a_real_trace_arrives_whole(cli, collector):
    spans = stored(collector, cli("import", ALEXNET).stdout.split()[0])
    ids = {span["spanId"] for span in spans}
    assert len(ids) == 827
    assert [span["name"] for span in spans if span.get("parentSpanId") not in ids] == [ALEXNET.name]
