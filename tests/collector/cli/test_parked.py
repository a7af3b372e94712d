"""A refused batch's way back, from the command line, against a real collector."""

import json

import grpc
from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tests.support.batches import batch, span
from tests.support.collector import running_collector, wait_for


def test_a_refused_batch_is_listed_and_then_retried_or_discarded(sink):
    sink.refuse(grpc.StatusCode.INVALID_ARGUMENT)
    with running_collector("--export", f"grpc://{sink.endpoint}") as collector:

        def cli(*arguments, status=0):
            result = CliRunner().invoke(app, [*arguments, "--url", collector.url])
            assert result.exit_code == status, result.output
            return result.output

        assert "No parked batches" in cli("parked")
        for sent in (batch(span("a"), span("b")), batch(span("c"))):
            headers = {"content-type": "application/x-protobuf"}
            collector.client.post("/v1/traces", content=sent.data, headers=headers)
        wait_for(lambda: len(collector.api("parked")["parked"]) == 2)
        assert "INVALID_ARGUMENT" in cli("parked")
        said = " ".join(cli("status").split())
        assert "parked 3 items refused with" in said
        assert "tensortap parked retry --destination" in said
        ids = {one["items"]: one["id"] for one in json.loads(cli("parked", "--json"))["parked"]}

        cli("parked", "discard", status=2)
        cli("parked", "retry", "0" * 16, status=4)
        assert cli("parked", "discard", ids[1]) == "Discarded: 1 batch with 1 item\n"
        sink.accept()
        assert cli("parked", "retry", "--all") == "Queued again: 1 batch with 2 items\n"
        wait_for(lambda: collector.api("status")["destinations"][0]["exported"] == 2)
    assert [one.name for one in sink.spans] == ["a", "b"]
