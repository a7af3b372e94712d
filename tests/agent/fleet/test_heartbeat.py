import subprocess
import sys
import time

import grpc
import pytest
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

import tensortap as tap
from tensortap._core import checks
from tensortap._core.agent import beat_soon
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Check, HeartbeatReply
from tests.support.otlp_sink import attributes


@pytest.fixture(params=["grpc", "http/protobuf"])
def start(request, monkeypatch):
    def start(sink, **options):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-token=t")
        endpoint = sink.endpoint if request.param == "grpc" else sink.http_endpoint
        tap.init(service="llm", endpoint=endpoint, **options)

    return start


def resource(heartbeat):
    return attributes(Resource.FromString(heartbeat.resource))


def later(fleet, n=2):
    """Return a heartbeat that was made after this call began."""
    seen = len(fleet.heartbeats)
    fleet.wait_for(lambda: len(fleet.heartbeats) >= seen + n)
    return fleet.heartbeats[-1]


def test_heartbeats_name_the_worker_and_end_with_one_goodbye(start, fleet):
    start(fleet, instance_id="w1")
    tap.begin("op", "any").end()
    later(fleet, 3)
    assert tap.shutdown(20)
    beats = fleet.heartbeats
    assert resource(beats[0]) == fleet.resources[0]
    assert [beat.goodbye for beat in beats] == [False] * (len(beats) - 1) + [True]
    assert [beat.sequence for beat in beats] == sorted({beat.sequence for beat in beats})
    assert fleet.heartbeat_requests[0].headers["x-token"] == "t"


def test_heartbeats_count_the_requests_of_each_version(fleet, watch_stub):
    def serve(ids, *, version=None, fails=False):
        named = {names.MODEL_NAME: "m", names.MODEL_VERSION: version} if version else {}
        for n in ids:
            event = tap.begin("op", "serve", request_id=f"r{n}", attributes=named)
            event.end(error=ValueError("bad") if fails else None)

    tap.init(service="llm", endpoint=fleet.endpoint)
    watch_stub("m")
    later(fleet)
    serve(range(3), version="1", fails=True)
    serve(range(3, 110), version="1")
    serve(range(110, 112), fails=True)  # before they reached the worker's only model
    serve(range(112, 120), version="0", fails=True)
    assert tap.flush(20)
    counts = later(fleet).models[0].requests
    assert (counts.ended, counts.failed, counts.recent, counts.recent_failed) == (112, 5, 100, 2)


def test_a_receiver_without_the_service_is_asked_once_and_nothing_is_said(start, sink, caplog):
    start(sink)
    sink.wait_for(lambda: sink.heartbeat_requests)
    beat_soon()
    time.sleep(0.7)
    assert tap.shutdown(20)
    assert (len(sink.heartbeat_requests), tap.counters(), caplog.text) == (1, {}, "")


def test_heartbeats_outlast_an_outage_and_tell_what_it_cost(start, fleet):
    start(fleet)
    later(fleet)
    fleet.refuse(grpc.StatusCode.UNIMPLEMENTED, status=404)
    tap.begin("op", "lost").end()
    assert not tap.flush(20)
    attempts = len(fleet.heartbeat_requests)
    fleet.wait_for(lambda: len(fleet.heartbeat_requests) > attempts + 1)
    fleet.accept()
    beat = later(fleet)
    assert (beat.dropped, dict(beat.counters)) == (1, {"spans.refused": 1})


def test_shutdown_leaves_a_stalled_heartbeat(start, fleet):
    fleet.stall()
    start(fleet)
    fleet.wait_for(lambda: fleet.heartbeat_requests)
    assert tap.shutdown(0.5)
    assert not fleet.heartbeats


def test_they_go_to_whichever_signals_receiver_has_the_service(fleet, sink, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", f"{sink.http_endpoint}/v1/logs")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{fleet.http_endpoint}/tap/v1/traces")
    tap.init()
    later(fleet, 3)
    assert fleet.heartbeat_requests[0].path == "/tap/v1/heartbeat"
    assert len(sink.heartbeat_requests) == 1


def test_heartbeats_can_be_turned_off(fleet, monkeypatch):
    monkeypatch.setenv("TENSORTAP_HEARTBEATS", "false")
    tap.init(endpoint=fleet.endpoint)
    tap.begin("op", "any").end()
    assert tap.shutdown(20)
    assert not fleet.heartbeat_requests


def test_parameters_are_sent_once_for_each_digest_and_again_when_wanted(fleet, watch_stub):
    def lists(digest):
        weights = (beat.models[0].weights for beat in fleet.heartbeats if beat.models)
        return sum(1 for each in weights if each.parameters and each.digest == digest)

    model = watch_stub("gpt2")
    tap.init(endpoint=fleet.endpoint)
    beat = later(fleet, 4)
    assert (beat.steps, beat.models[0].name, beat.models[0].version) == (7, "gpt2", "1")
    model.digest = 2
    later(fleet, 4)
    assert (lists(1), lists(2)) == (1, 1)
    fleet.fleet_reply = HeartbeatReply(interval_millis=50, wanted_digests=[2])
    fleet.wait_for(lambda: lists(2) > 1)


def test_a_new_watch_does_not_wait_for_the_interval(fleet, watch_stub):
    fleet.fleet_reply = HeartbeatReply(interval_millis=600_000)
    tap.init(endpoint=fleet.endpoint)
    fleet.wait_for(lambda: fleet.heartbeats)
    watch_stub("gpt2")
    fleet.wait_for(lambda: fleet.heartbeats[-1].models)


def test_heartbeats_carry_checks_and_a_plugins_first_reason_beats_the_watchs(fleet, watch_stub):
    watch_stub("gpt2").own_checks = [("probes",), ("checksums", Check.PARTIAL, "packed")]
    checks.note("checksums")
    checks.note("hooks")
    for reason in ("an old runner", "a later reason"):
        checks.note("probes", Check.UNAVAILABLE, reason)
    tap.init(endpoint=fleet.endpoint)
    assert list(later(fleet).checks) == [
        Check(name="probes", model="gpt2", state=Check.UNAVAILABLE, reason="an old runner"),
        Check(name="checksums", model="gpt2", state=Check.PARTIAL, reason="packed"),
        Check(name="hooks"),
    ]


def test_the_goodbye_says_what_a_closed_watch_served(fleet, watch_stub):
    watch_stub("before this agent").close()
    tap.init(endpoint=fleet.endpoint)
    watch_stub("gpt2").close()
    assert not later(fleet).models
    assert tap.shutdown(20)
    last = fleet.heartbeats[-1]
    assert (last.goodbye, last.steps) == (True, 7)
    assert [(model.name, model.steps) for model in last.models] == [("gpt2", 7)]


FORKING = """
import multiprocessing, sys, time
import tensortap as tap

def work():
    tap.begin("op", "child").end()
    assert tap.flush(20)

tap.init(endpoint=sys.argv[1], instance_id="parent")
forks = multiprocessing.get_context("fork")
idle = forks.Process(target=time.sleep, args=(60,))
idle.start()
for _ in range(8):
    child = forks.Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0
    time.sleep(0.07)
idle.kill()
"""


def test_forked_children_that_work_say_goodbye_and_idle_ones_never_join(fleet):
    subprocess.run([sys.executable, "-c", FORKING, fleet.endpoint], check=True, timeout=60)
    last = {resource(beat)[names.SERVICE_INSTANCE_ID]: beat for beat in fleet.heartbeats}
    assert len(last) == 9
    assert all(beat.goodbye for beat in last.values())
