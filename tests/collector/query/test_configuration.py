"""A worker's configuration, from the wire to the API, the command line and the console."""

import time

import httpx
import pytest
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto.fleet_pb2 import Configuration, Model
from tests.support.batches import batch, error
from tests.support.collector import running_collector
from tests.support.heartbeats import beat, heartbeat
from tests.support.otlp_client import send


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


def cli(collector, *arguments):
    result = CliRunner().invoke(app, [*arguments, "--url", collector.url])
    assert result.exit_code == 0, result.output
    return result.output


def test_settings_are_asked_for_once_and_shown_as_text_without_credentials(collector):
    def wanted(worker, **settings):
        given = Configuration(digest=11, settings=settings)
        return beat(collector, heartbeat(worker, service="s", configuration=given)).wanted_digests

    assert wanted("a") == [11]
    assert collector.api("workers", worker="a")["workers"][0]["configuration"] is None
    assert wanted("a", mode="<b>\x1b[2J", api_key="hunter2") == wanted("b") == []
    (worker,) = collector.api("workers", worker="b")["workers"]
    assert worker["configuration"] == {"api_key": "[REDACTED]", "mode": "<b>\x1b[2J"}
    assert "configuration" not in collector.api("workers", service="s")["workers"][0]
    assert "&lt;b&gt;" in collector.client.get("/fleet", params={"worker": "b"}).text
    shown = cli(collector, "workers", "b")
    assert "<b>" in shown
    assert "\x1b" not in shown
    with pytest.raises(httpx.HTTPStatusError, match="413"):
        wanted("c", **{f"s{n}": "" for n in range(1001)})


def test_blame_names_the_setting_of_workers_that_have_since_ended(collector):
    for n in range(12):
        attention = "eager" if n < 4 else "sdpa"
        given = Configuration(digest=20 + (n < 4), settings={"model.attention": attention})
        models = [Model(name="m", configuration=given)]
        beat(collector, heartbeat(f"w{n}", service="llm", models=models, goodbye=n < 4))
    for n in range(4):
        errors = [error("it broke", at=time.time_ns()) for _ in range(5)]
        sent = batch(*errors, service="llm", worker=f"w{n}")
        send(collector, sent.data, signal=sent.signal)
    (listed,) = collector.api("issues", service="llm")["issues"]
    issue = collector.api(f"issues/{listed['id']}")
    assert issue["shared_settings"] == [
        {"name": "model.attention", "value": "eager", "others": ["sdpa"]}
    ]
    page = collector.client.get(f"/issues/{listed['id']}").text
    for shown in (issue["blame"], page, cli(collector, "issues", listed["id"])):
        assert "share model.attention=eager (others: sdpa), unlike the other 8" in shown
