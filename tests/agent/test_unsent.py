import time

import pytest

import tensortap as tap
from tensortap.profiler import undecided, unsent
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import HeartbeatReply
from tests.support.otlp_sink import Sink


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@pytest.fixture
def collector():
    with Sink(fleet_reply=HeartbeatReply()) as receiver:
        yield receiver


def test_the_tally_goes_to_a_collector_without_a_flush(collector, monkeypatch):
    monkeypatch.setattr(unsent, "PERIOD", 0.05)
    monkeypatch.setattr(undecided, "GRACE", 0.05)
    tap.init(endpoint=collector.endpoint, sample_ratio=0)
    tap.begin("op", "decode").end()
    (span,) = wait_for(lambda: collector.spans)
    tap.shutdown()
    assert (span.name, [event.name for event in span.events]) == (names.UNSENT_SPAN, ["decode"])


def test_another_receiver_gets_no_tally(sink):
    tap.init(endpoint=sink.endpoint, sample_ratio=0)
    wait_for(lambda: sink.heartbeat_requests)
    tap.begin("op", "decode").end()
    assert tap.flush(20)
    tap.shutdown()
    assert not sink.spans
