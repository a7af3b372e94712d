import tensortap as tap
from tensortap._core import sampling
from tensortap_proto import attributes as names


def test_the_tally_goes_to_a_collector_without_a_flush(fleet, monkeypatch):
    monkeypatch.setattr(sampling, "PERIOD", 0.05)
    monkeypatch.setattr(sampling, "GRACE", 0.05)
    tap.init(endpoint=fleet.endpoint, sample_ratio=0)
    tap.begin("op", "decode").end()
    (span,) = fleet.wait_for(lambda: fleet.spans)
    tap.shutdown()
    assert (span.name, [event.name for event in span.events]) == (names.UNSENT_SPAN, ["decode"])


def test_another_receiver_gets_no_tally(sink, monkeypatch):
    monkeypatch.setattr("tensortap._core.agent._ANSWER_PATIENCE", 20)
    tap.init(endpoint=sink.endpoint, sample_ratio=0)
    sink.wait_for(lambda: sink.heartbeat_requests)
    tap.begin("op", "decode").end()
    assert tap.flush(20)
    tap.shutdown()
    assert not sink.spans
