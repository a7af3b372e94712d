"""What a user learns from the collector about real watched models on several workers."""

import contextlib
import re

import pytest
from typer.testing import CliRunner

import tensortap as tap
from tensortap._core.error_reporter import ANOMALY_BURST
from tensortap_collector.cli.app import app
from tests.support.collector import running_collector
from tests.tensors.models import batch, corrupted, net

LAYERS = ["blocks.0", "blocks.1", "blocks.2", "blocks.3", "output"]


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


@pytest.fixture
def worker(collector, monkeypatch):
    """Makes this process a worker with a watched model, for the length of a block."""

    @contextlib.contextmanager
    def run(service, name, /, **options):
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", f"service.instance.id={name}")
        tap.init(service=service, endpoint=collector.grpc)
        try:
            model = net()
            # A corrupted weight would at times be a second issue, if a slice happened to read it.
            with tap.watch(model, checksums=False, **{"name": "net"} | options) as watch:
                yield model, watch
            assert tap.flush(timeout=20)
        finally:
            tap.shutdown()

    return run


def cli(collector, *arguments):
    result = CliRunner().invoke(app, [*arguments, "--url", collector.url], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def only_issue(collector, service):
    (issue,) = collector.api("issues", service=service)["issues"]
    return collector.api(f"issues/{issue['id']}")


def serve(model, watch, steps, **inputs):
    for step in range(steps):
        with watch.step([f"a{step}", f"b{step}"]):
            model(batch(2, **inputs))


@pytest.mark.parametrize(
    ("leaf", "before"), [("blocks.2.up", "blocks.1"), ("head", "blocks.3"), ("stem", None)]
)
def test_a_bad_weight_is_one_issue_named_after_its_layer(collector, worker, leaf, before):
    with worker(leaf, "w1") as (model, watch), corrupted(model, f"{leaf}.weight"):
        serve(model, watch, 3)

    issue = only_issue(collector, leaf)

    sample = issue["samples"][0]
    assert (issue["title"], issue["count"]) == (f"NaN in {leaf}", 3)
    assert (sample["worker"], sample["request_ids"]) == ("w1", ["a1", "b1"])
    preceding = {layer["name"]: layer["nan"] for layer in sample["anomaly"]["preceding"]}
    assert preceding.get(before) == (0 if before else None)
    assert not any(preceding.values())
    assert re.search(rf"> {leaf} .* NaN", cli(collector, "issues", issue["id"]))


def test_a_bad_input_names_only_its_own_request(collector, worker):
    with worker("input", "w1") as (model, watch):
        serve(model, watch, 2, nan_rows=[1])

    issue = only_issue(collector, "input")

    assert issue["title"] == "NaN in input"
    assert sorted(sample["request_ids"] for sample in issue["samples"]) == [["b0"], ["b1"]]


def test_two_bad_layers_of_one_block_both_show_with_their_workers(collector, worker):
    for name, leaf, steps in [("w1", "blocks.2.up", 3), ("w2", "blocks.2.down", 9)]:
        with worker("two", name) as (model, watch), corrupted(model, f"{leaf}.weight"):
            serve(model, watch, steps)

    shown = cli(collector, "issues", only_issue(collector, "two")["id"])

    assert re.search(r"tensor +blocks.2.down \(8\), blocks.2 \(2\), blocks.2.up \(2\)", shown)
    assert re.search(r"worker +w1\n(.+\n)*layer +blocks.2.up\n", shown)
    assert re.search(r"w2 +blocks.2.down ", shown)


def test_healthy_layers_show_over_time_by_model_version_and_worker(collector, worker):
    fleet = [("net", "1", "w1"), ("net", "2", "w2"), ("other", "1", "w3")]
    for name, version, worker_id in fleet:
        with worker("healthy", worker_id, name=name, version=version) as (model, watch):
            for _ in range(3):
                serve(model, watch, 2)
                assert tap.flush(timeout=20)  # which ends a window

    overview = cli(collector, "tensors", "--service", "healthy")

    assert collector.api("issues", service="healthy")["issues"] == []
    assert re.findall(r"(\S+) version (\S+) on (\S+)", overview) == fleet
    assert re.findall(r"^(\S+) .* [▁-█]{3,}$", overview, re.MULTILINE) == LAYERS * 3
    for name, version, worker_id in fleet:
        rows = collector.api("tensors", service="healthy", model=name, version=version)["tensors"]
        assert rows == collector.api("tensors", service="healthy", worker=worker_id)["tensors"]
        windows = len(rows) // len(LAYERS)
        assert [row["name"] for row in rows] == LAYERS * windows
        assert sum(row["steps"] for row in rows if row["name"] == "output") == 6
        assert all(row["min"] < row["mean"] < row["max"] for row in rows)
        filters = ["--service", "healthy", "--worker", worker_id, "--name", "output"]
        assert cli(collector, "tensors", *filters, "--history").count("\noutput ") == windows >= 3


def test_a_lasting_nan_is_folded_and_every_request_finds_it_with_its_trace(collector, worker):
    steps, traces = 4 * ANOMALY_BURST, {}
    with worker("storm", "w1") as (model, watch), corrupted(model, "blocks.2.up.weight"):
        for step in range(steps):
            ids = [f"storm-a{step}", f"storm-b{step}"][: 1 + step % 2]
            requests = [tap.begin("session", "request", request_id=one) for one in ids]
            with watch.step(ids):
                model(batch(len(ids)))
            for one, request in zip(ids, requests, strict=True):
                traces[one] = request.traceparent.split("-")[1]
                request.end()
        assert tap.flush(timeout=20)
        folded = tap.counters()["errors.folded"]

    issue = only_issue(collector, "storm")

    assert (issue["title"], issue["count"]) == ("NaN in blocks.2.up", steps)
    assert folded > steps // 2
    for one, trace_id in traces.items():
        (found,) = collector.api("issues", request_id=one)["issues"]
        assert (one, found["id"], found["request"]["trace_id"]) == (one, issue["id"], trace_id)
