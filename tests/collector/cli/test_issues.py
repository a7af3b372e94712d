"""An issue's life from the command line, against a real collector with a webhook."""

import json
import time

from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import LastSteps
from tests.support.batches import SECOND, batch, error, log, trace_id
from tests.support.collector import running_collector, wait_for
from tests.support.webhook import Webhook


def test_an_issue_is_found_explained_resolved_and_announced_when_it_regresses():
    with Webhook() as hook, running_collector(config=f'webhook = ["{hook.url}"]') as collector:

        def cli(*arguments, status=0):
            result = CliRunner().invoke(app, [*arguments, "--url", collector.url])
            assert result.exit_code == status, result.output
            return result.stdout

        def send(*records, worker="w0"):
            sent = batch(*records, worker=worker, resource={names.HOST_NAME: f"host-{worker}"})
            headers = {"content-type": "application/x-protobuf"}
            collector.client.post("/v1/logs", content=sent.data, headers=headers).raise_for_status()

        now = time.time_ns()
        for n in range(4):
            send(log("warming up", at=now - SECOND), worker=f"w{n}")
        send(error("disk full", at=now, trace=9, attributes={names.REQUEST_ID: "r9"}))
        send(*(error("disk full", at=now + n * 1000) for n in range(9)))
        wait_for(hook.issues)
        issue_id = hook.issues()[0]["id"]

        shown = cli("issues", issue_id)
        assert "100% on host host-w0, which runs 25% of the workers" in shown
        assert "warming up" in shown
        assert "█" in cli("issues", "--search", "disk", "--since", "1h", "--kind", "error")
        assert trace_id(9).hex() in cli("issues", "--request", "r9")

        assert cli("resolve", issue_id) == f"{issue_id} is resolved: disk full\n"
        assert cli("issues") == ""
        assert issue_id in cli("issues", "--status", "all")
        send(error("disk full", at=time.time_ns(), attributes={names.REQUEST_ID: "r10"}))
        assert "regressed" in cli("issues")
        assert "host-w0 (1)" in cli("issues", issue_id, "--period", "24h")
        assert "host-w0 (11)" in cli("issues", issue_id, "--period", "all")
        assert "The occurrence of request r10" in cli("issues", issue_id[:6], "--request", "r10")
        assert trace_id(9).hex() in cli("issues", issue_id, "--request", "r9")  # kept or not
        assert "Nothing that is still held" in cli("issues", issue_id, "--request", "stranger")
        assert issue_id in cli("issues", "--period", "30d", "--sort", "worst")
        cli("issues", "--period", "all", status=2)
        wait_for(lambda: [one["event"] for one in hook.issues()] == ["new", "regressed"])

        assert json.loads(cli("mute", issue_id, "--json"))["issues"][0]["status"] == "muted"
        assert " is open" in cli("reopen", issue_id)
        cli("resolve", "0" * 16, status=4)
        cli("issues", "--status", "closed", status=2)

        steps = LastSteps(
            steps=[{"state": "OPEN", "shape": [64, 9], "request_ids": ["r\x1b[2J"], "requests": 1}],
            out_of_memory={"source": "GPU", "requested_bytes": 1 << 30, "unused_bytes": 9 << 30},
        )
        carried = {names.LAST_STEPS: steps.SerializeToString()}
        send(error("disk full", at=time.time_ns(), attributes=carried))
        shown = cli("issues", issue_id)  # Its steps do not change an error's issue.
        assert "The evidence supports fragmentation" in shown
        assert "64x9" in shown
        assert "\x1b" not in shown
        assert "secret" not in collector.output()
