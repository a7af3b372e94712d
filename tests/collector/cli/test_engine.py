"""What the command line and the console make of an engine: a front end and a rank."""

import re
import time

import pytest
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Configuration
from tests.collector.cli import telemetry
from tests.support.batches import SECOND, batch, error, request_row, request_summary
from tests.support.collector import running_collector
from tests.support.heartbeats import beat, heartbeat
from tests.support.otlp_client import send

FRONT_END = {names.REPLICA: "front", names.ROLE: "frontend"}
RANK = {names.REPLICA: "front", names.ROLE: "rank", names.RANK: "0"}


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


def cli(collector, *arguments):
    result = CliRunner().invoke(app, [*arguments, "--url", collector.url])
    assert result.exit_code == 0, result.output
    return result.output


def send_span(collector, service, worker, resource, span):
    identity = {names.SERVICE_NAME: service, names.SERVICE_INSTANCE_ID: worker}
    owner = {"attributes": telemetry.attributes(identity | resource)}
    body = {"resourceSpans": [{"resource": owner, "scopeSpans": [{"spans": [span]}]}]}
    collector.client.post("/v1/traces", json=body).raise_for_status()


@pytest.mark.parametrize(
    ("service", "resource", "probed", "is_advised"),
    [
        ("output", RANK, ["hidden_states"], True),
        ("outputs", RANK, ["hidden_states", "logits"], True),
        ("layers", RANK, ["model.layers.0", "hidden_states"], False),
        ("no-engine", {}, ["embeddings"], False),
    ],
)
def test_a_nan_in_an_engines_output_says_how_to_name_the_layer(
    collector, service, resource, probed, is_advised
):
    *sound, bad = probed
    span = telemetry.span(
        names.TENSOR_STATS_SPAN,
        1,
        trace=service.encode().hex().zfill(32),
        values={names.MODEL_NAME: "m", names.ANOMALY_KIND: "nan", names.ANOMALY_TENSOR: bad},
        status={"code": 2, "message": f"NaN in {bad}"},
        events=[*(telemetry.tensor(one, max=1.0) for one in sound), telemetry.tensor(bad, nan=8)],
    )
    send_span(collector, service, "ranked", resource, span)
    (issue,) = collector.api("issues", service=service)["issues"]
    page = collector.client.get(f"/issues/{issue['id']}").raise_for_status().text
    for shown in (cli(collector, "issues", issue["id"]), page):
        assert ("TENSORTAP_VLLM=layers" in shown) == is_advised


def test_a_request_names_its_workers_by_id_and_folds_the_traces_of_its_steps(collector):
    now = time.time_ns()
    for worker, resource, sizes in (("front", FRONT_END, ()), ("back", RANK, [1])):
        row = request_summary(request_row("cmpl-1", now - SECOND, now, sizes=sizes))
        send(collector, batch(row, service="vllm", worker=worker, resource=resource).data)
    own = {names.REQUEST_ID: "cmpl-1"}
    failures = (error("bad step", at=now - n, trace=n, attributes=own) for n in range(1, 9))
    logs = batch(*failures, service="vllm", worker="back", resource=RANK)
    send(collector, logs.data, signal=logs.signal)

    shown = cli(collector, "request", "cmpl-1")
    assert "\nback (rank-0) " in shown
    assert len(re.findall("^trace ", shown, re.M)) == 3
    assert "and 5 more (see --json)" in shown
    assert "None" not in collector.client.get("/requests/cmpl-1").raise_for_status().text


def test_hundreds_of_settings_are_left_to_json(collector):
    given = Configuration(digest=7, settings={f"vllm.option_{n}": "1" for n in range(400)})
    beat(collector, heartbeat("configured", configuration=given))
    shown = cli(collector, "workers", "configured")
    assert "400 settings (see --json)" in shown
    assert "vllm.option_9" not in shown
    assert "vllm.option_9" in cli(collector, "workers", "configured", "--json")


def test_a_front_end_is_not_counted_as_another_provider(collector):
    for worker, more in (("front", {}), ("back", {names.MODEL_PROVIDERS: ["cuda"]})):
        held = telemetry.event("model", {names.MODEL_NAME: "m"} | more)
        span = telemetry.span(names.INVENTORY_SPAN, 1, events=[held])
        send_span(collector, "placed", worker, {}, span)
    _header, row = cli(collector, "models", "--service", "placed").splitlines()
    assert row.split()[3:5] == ["2", "cuda"]
