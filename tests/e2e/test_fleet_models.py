"""`tensortap models`, with real workers and a real collector."""

import json
import socket

import pytest
from typer.testing import CliRunner

import tensortap as tap
from tensortap_collector.cli.app import app
from tests.support.collector import running_collector
from tests.support.onnx_models import minilm, rows, save_graph, tokens


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


def models(collector, service, *arguments):
    assert tap.flush()
    command = ["models", "--url", collector.url, "--service", service, *arguments]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_models_shows_what_is_loaded_where_until_it_is_unloaded(collector, tmp_path):
    tap.init(service="search", instance_id="w1", endpoint=collector.grpc)
    ranker = tap.models.load("ranker", save_graph(tmp_path / "m.onnx"), version="2")
    tap.models.load("idle\x1b[2J", object)
    tap.watch(ranker)
    ranker.instance.run(None, rows(1))
    host = socket.gethostname()

    header, idle, used = (line.split() for line in models(collector, "search").splitlines())
    assert header == ["MODEL", "VERSION", "SERVICE", "WORKERS", "PROVIDER", "SEEN", "WHERE"]
    assert idle[:5] == ["idle\\x1b[2J", "-", "search", "1", "-"]
    assert used[:5] + used[-3:] == ["ranker", "2", "search", "1", "CPU", "w1", "on", host]
    _, place = models(collector, "search", "--by-worker", "--model", "ranker").splitlines()
    assert place.split()[:5] == ["ranker", "2", "search", "w1", host]
    _, found = json.loads(models(collector, "search", "--json"))["models"]
    assert found["outputs"] == ["y", "z"]
    assert found["locations"][0]["providers"] == ["CPUExecutionProvider"]

    tap.models.unload("ranker")
    assert "ranker" not in models(collector, "search")
    tap.models.unload("idle\x1b[2J")
    assert models(collector, "search") == ""
    tap.shutdown()


def test_a_failure_that_onnx_runtime_logs_and_raises_is_one_occurrence(collector):
    tap.init(service="embed", endpoint=collector.grpc)
    model = tap.models.load("minilm", minilm())
    tap.watch(model)
    with pytest.raises(Exception, match="Gather"), tap.event("session", "request"):
        model.instance.run(None, tokens([101, 99999]))
    tap.models.unload("minilm")
    assert tap.shutdown(timeout=20)
    assert [issue["count"] for issue in collector.api("issues", service="embed")["issues"]] == [1]
    assert len(collector.api("logs", service="embed", severity="error")["logs"]) == 1


def test_a_worker_that_shut_down_holds_no_model(collector):
    tap.models.load("kept", object)
    for worker in ("w1", "w2"):  # The second init shuts the first agent down.
        tap.init(service="leaving", instance_id=worker, endpoint=collector.grpc)
        (model,) = json.loads(models(collector, "leaving", "--json"))["models"]
        assert [place["worker"] for place in model["locations"]] == [worker]
    assert tap.shutdown(timeout=20)
    tap.models.unload("kept")
    assert models(collector, "leaving") == ""
