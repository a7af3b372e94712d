"""Real relays, between real senders and a collector or a receiver that can be made to fail."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile

import grpc
import httpx
import pytest

from tensortap_collector.otlp.batch import Signal
from tensortap_proto.fleet_pb2 import HeartbeatReply
from tests.support.certificates import Certificates
from tests.support.collector import clean_environment, running_collector, wait_for
from tests.support.heartbeats import beat, heartbeat
from tests.support.otlp_client import logs_request, send, spans_of, spans_request
from tests.support.otlp_sink import Sink
from tests.support.relay import COMMAND, running_relay

OK = {"grpc": grpc.StatusCode.OK, "http": 200}
WAITING = "tensortap_relay_waiting_batches"
REPLY = HeartbeatReply(interval_millis=1234, wanted_digests=[7])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Sink(fleet_reply=REPLY) as sink:
        spool = tmp_path_factory.mktemp("spool")
        env = {"TENSORTAP_RELAY_NAME": "node-7"}
        with running_relay(f"grpc://{sink.endpoint}", spool, env=env) as relay:
            yield relay, sink


@pytest.fixture
def relay(shared):
    return shared[0]


@pytest.fixture
def upstream(shared):
    yield shared[1]
    shared[1].accept()
    wait_for(lambda: shared[0].metric(WAITING) == 0)


def payloads(sink):
    return [request.payload for request in sink.requests]


def work(code, **env):
    program = f"import os, tensortap as tap\n{code}"
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=clean_environment(**env), timeout=60).returncode


@pytest.mark.parametrize("over", ["grpc", "http"])
def test_the_same_bytes_go_upstream(relay, upstream, over):
    # Parsing it and writing it again would move the unknown field to the end.
    payload = b"\x78\x01" + spans_request("prefill").SerializeToString()
    assert send(relay, payload, over=over, compress=True).status == OK[over]
    upstream.wait_for(lambda: payload in payloads(upstream))


def test_the_sender_hears_of_bad_input_as_from_a_collector(relay, upstream):
    assert send(relay, b"\xff\xff").status == grpc.StatusCode.INVALID_ARGUMENT
    request = spans_request("good", "bad")
    spans_of(request)[1].span_id = b"abc"
    assert send(relay, request).response.partial_success.rejected_spans == 1
    upstream.wait_for(lambda: request.SerializeToString() in payloads(upstream))
    assert b"\xff\xff" not in payloads(upstream)


@pytest.mark.parametrize("over", ["grpc", "http"])
def test_a_heartbeat_goes_up_with_the_relays_name_and_its_reply_comes_back(relay, upstream, over):
    assert beat(relay, heartbeat(steps=9), over=over) == REPLY
    seen = upstream.heartbeats[-1]
    assert (seen.steps, seen.relay) == (9, "node-7")


@pytest.mark.parametrize("code", [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED])
def test_it_stays_ready_and_keeps_batches_while_upstream_takes_none(relay, upstream, code):
    upstream.refuse(code)
    assert send(relay, spans_request(code.name)).status == OK["grpc"]
    wait_for(lambda: relay.metric("tensortap_relay_upstream_failing"))
    assert relay.client.get("/readyz").status_code == 200
    assert (relay.metric(WAITING), relay.metric("tensortap_relay_spool_bytes")) == (1, 4096)
    upstream.accept()
    upstream.wait_for(lambda: upstream.named(code.name))


def test_errors_pass_a_batch_that_upstream_sits_on(relay, upstream):
    upstream.stall(lambda request: b"ordinary" in request.payload)
    failed = spans_request("failed")
    spans_of(failed)[0].status.code = 2
    for request in (spans_request("ordinary"), failed):
        send(relay, request)
    upstream.wait_for(lambda: upstream.named("failed"))
    assert not upstream.named("ordinary")


def test_what_upstream_refuses_for_good_is_counted_and_blocks_nothing(relay, upstream):
    upstream.refuse(grpc.StatusCode.INVALID_ARGUMENT, times=1)
    for request in (spans_request("one", "two"), spans_request("next")):
        send(relay, request)
    upstream.wait_for(lambda: upstream.named("next"))
    assert relay.metric("tensortap_relay_lost_records_total") == 2


def test_a_full_relay_pushes_back_and_loses_nothing_to_a_kill(sink, tmp_path):
    def send_until_refused(relay):
        for number in range(20):
            answer = send(relay, spans_request(f"s{number}", padding=10_000), over="http")
            if answer.status != 200:
                return number, answer

    sink.refuse()
    to, env = f"grpc://{sink.endpoint}", {"TENSORTAP_SPOOL_BYTES": "128KiB"}
    with running_relay(to, tmp_path, env=env) as relay:
        kept, answer = send_until_refused(relay)
        assert (kept, answer.status, answer.retry_seconds) == (9, 503, 2)
        assert relay.client.get("/readyz").status_code == 200
        error = logs_request("x" * 10_000, severity=17)
        assert send(relay, error, signal=Signal.LOGS).status == OK["grpc"]
        assert send(relay, spans_request("x", padding=70_000), over="http").status == 413
        relay.stop(signal.SIGKILL)
    with running_relay(to, tmp_path, env=env, fresh=True) as relay:
        assert relay.metric(WAITING) == kept + 1
        assert send_until_refused(relay)[0] == 0  # A restart makes no more room.
        sink.accept()
        wait_for(lambda: relay.metric(WAITING) == 0)
        assert [span.name for span in sink.spans] == [f"s{number}" for number in range(kept)]
        assert len(sink.logs) == 1

        sink.refuse()
        assert send(relay, spans_request("last", padding=10_000)).status == OK["grpc"]
        relay.process.terminate()
        wait_for(lambda: not _answers(relay))
        sink.accept()
        assert relay.process.wait(60) == 0
        assert sink.named("last")
    assert not os.listdir(tmp_path)


def _answers(relay):
    try:
        return relay.client.get("/healthz").is_success
    except httpx.TransportError:
        return False


def test_during_an_outage_a_heartbeat_fails_and_a_goodbye_waits(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # A socket's path has about 100 characters.
        address, spool = f"unix:{short}/collector", tmp_path / "spool"
        with running_relay(address, spool) as relay:
            with pytest.raises(httpx.HTTPStatusError, match="503"):
                beat(relay, heartbeat())
            beat(relay, heartbeat(goodbye=True))
            metrics = Signal.METRICS.request_type()
            metrics.resource_metrics.add().scope_metrics.add().metrics.add().sum.data_points.add()
            assert send(relay, metrics, signal=Signal.METRICS).status == OK["grpc"]
            with running_collector("--grpc", address) as collector:
                wait_for(lambda: relay.metric(WAITING) == 0)
                assert [one["state"] for one in collector.api("workers")["workers"]] == ["left"]
                assert collector.api("status")["stored"]["metric_points"] == 1

            shutil.rmtree(spool)
            spool.write_text("in the way")
            assert relay.client.get("/readyz").status_code == 503
            answer = send(relay, spans_request("x"), over="http")
            assert (answer.status, "disk" in answer.message) == (503, True)
            spool.unlink()
            wait_for(lambda: relay.client.get("/readyz").is_success)
            assert send(relay, spans_request("x"), over="http").status == 200


def test_a_killed_workers_spool_is_delivered_with_its_crash(sink):
    with tempfile.TemporaryDirectory() as short:
        # Both in the default spool, and the worker on a socket that the relay has yet to open.
        address = f"unix:{short}/relay"
        dying = f"tap.init(endpoint={address!r}); tap.logger('a').error('last words')"
        assert work(f"{dying}; os.kill(os.getpid(), 9)", XDG_STATE_HOME=short) == -9
        sockets = ["--grpc", address, "--http", f"unix:{short}/http"]
        to = sink.http_endpoint
        with running_relay(to, None, *sockets, env={"XDG_STATE_HOME": short}) as relay:
            sink.wait_for(lambda: len(sink.logs) == 2)
            said = sorted(log.body.string_value.splitlines()[0] for log in sink.logs)
            assert said == ["Worker was killed", "last words"]
            assert send(relay, spans_request("socket"), over="http").status == 200
            sink.wait_for(lambda: sink.named("socket"))

            # This upstream has no Fleet service, and the agent must be able to tell.
            with pytest.raises(grpc.RpcError) as refused:
                beat(relay, heartbeat(), over="grpc")
            assert refused.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_both_hops_take_mutual_tls_and_tokens_of_their_own(tmp_path):
    files = Certificates(tmp_path / "tls")
    serving, client = files.server_environment(mutual=True), files.client_context(mutual=True)
    tokens = {"TENSORTAP_INGEST_TOKEN": "up-secret", "TENSORTAP_READ_TOKEN": "read-secret"}
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfup-secret\r\n")
    env = serving | {
        "TENSORTAP_INGEST_TOKEN": "pod-secret",
        "TENSORTAP_UPSTREAM_TOKEN_FILE": str(tmp_path / "token"),
        "TENSORTAP_UPSTREAM_CA_FILE": str(files.ca),
        "TENSORTAP_UPSTREAM_CERT_FILE": str(files.client_cert),
        "TENSORTAP_UPSTREAM_KEY_FILE": str(files.client_key),
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    with (
        running_collector(env=serving | tokens, token="read-secret", tls=client) as collector,
        running_relay(
            f"grpcs://{collector.grpc}", tmp_path / "a", env=env, tls=client, fresh=True
        ) as relay,
    ):
        assert relay.client.post("/v1/traces", json={}).status_code == 401
        sent = work(
            f"tap.init(endpoint='https://{relay.grpc}', token='pod-secret')\n"
            "tap.begin('op', 'decode').end(); assert tap.flush(30)",
            OTEL_EXPORTER_OTLP_CERTIFICATE=str(files.ca),
            OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE=str(files.client_cert),
            OTEL_EXPORTER_OTLP_CLIENT_KEY=str(files.client_key),
            TENSORTAP_SPOOL_DIR=str(tmp_path / "b"),
        )
        assert sent == 0
        wait_for(lambda: collector.api("status")["stored"]["spans"] == 1)
        assert "-secret" not in relay.output()
        imported = {line.rpartition("|")[2].strip() for line in relay.output().splitlines()}
        assert ("grpc" in imported, "redis" in imported) == (True, False)


def test_a_relay_refuses_to_forward_to_itself():
    with tempfile.TemporaryDirectory() as short:
        options = ["--grpc", f"unix:{short}/a", "--http", "127.0.0.1:0", "--spool-dir", short]
        command = [*COMMAND, *options, "--upstream", f"unix:{short}/a"]
        ended = subprocess.run(
            command, env=clean_environment(), capture_output=True, text=True, timeout=60
        )
    assert (ended.returncode, "that is this relay" in ended.stderr) == (1, True)
