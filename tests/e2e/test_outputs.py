"""Answers, from a real agent through a real collector to an issue and a request's page."""

import torch
from typer.testing import CliRunner

import tensortap as tap
from tensortap_collector.cli.app import app
from tests.support.answers import AND_AND
from tests.support.collector import running_collector, wait_for


def test_a_lone_replica_that_loops_is_one_issue_to_which_its_requests_lead():
    with running_collector(config="heartbeat_seconds = 1") as collector:
        tap.init(service="chat", instance_id="w1", endpoint=collector.grpc)
        model = torch.nn.Linear(2, 2)
        with tap.watch(model, name="llm") as watch:
            for name in map("r{}".format, range(20)):
                with watch.step([name]):
                    model(torch.ones(1, 2))
                watch.output(
                    name, AND_AND, finish_reason="length", entropy=1.25, drafted=40, accepted=39
                )
            assert tap.flush(30)
            (issue,) = wait_for(lambda: collector.api("issues")["issues"])
            (replica,) = collector.api("replicas")["replicas"]
        tap.shutdown()
        assert not collector.api("requests", outcome="failed")["requests"]

        assert (issue["kind"], issue["title"]) == ("output", "Answers of llm are loops or garbage")
        assert replica["health"] == "unhealthy"
        assert {"name": "outputs", "state": "on", "reason": None} in replica["checks"]
        requests = [collector.api(f"requests/r{number}") for number in range(11, 20)]
        examples = [one for one in requests if one["issues"]]
        assert [one["outcome"] for one in examples] == ["ok"] * 5
        page = collector.client.get(f"/requests/{examples[0]['id']}").text
        assert ("names its answer as degenerate" in page, "Its failures" in page) == (True, False)
        found = collector.api("requests/r0")
        assert (found["outcome"], found["steps"], found["output_tokens"]) == ("ok", 1, 300)
        assert found["answer"] == {
            "shape": "collapsed",
            "excused": False,
            "loop_tokens": 300,
            "loop_period": 2,
            "entropy": 1.25,
            "entropy_samples": 1,
            "drafted_tokens": 40,
            "acceptance": 0.975,
        }
        printed = CliRunner().invoke(app, ["request", "r0", "--url", collector.url]).output
        for shown in (printed, collector.client.get("/requests/r0").text):
            for fact in ("collapsed", "repeating every 2", "1.25 nats", "98%", "length"):
                assert fact in shown
