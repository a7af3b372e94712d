import threading
import time

import pytest
import torch

import tensortap as tap
from tensortap._core import timings
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes

A_WHILE = 400_000_000  # cycles that keep a stream busy for about 0.2 s


@pytest.fixture(autouse=True)
def _warm(_needs_a_gpu):
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def device_ms(span):
    return attributes(span)[names.DEVICE_DURATION] / 1e6


def timed(span):
    return names.DEVICE_DURATION in attributes(span)


def test_the_device_time_is_the_gpus_own_and_nothing_waits_for_it(agent):
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    inner_start, inner_end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.set_sync_debug_mode("error")
    before.record()
    with tap.event("op", "busy", device=True):
        inner_start.record()
        torch.cuda._sleep(5 * A_WHILE)
        inner_end.record()
    after.record()
    assert not inner_end.query()
    assert tap.flush(30)
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    least, most = inner_start.elapsed_time(inner_end), before.elapsed_time(after)
    assert least - 0.01 <= device_ms(agent.span("busy")) <= most + 0.01
    assert tap.counters() == {}


def test_each_stream_is_timed_by_itself(agent):
    busy, idle = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(busy):
        part = tap.begin("op", "busy", device=True)
        torch.cuda._sleep(A_WHILE)
    with torch.cuda.stream(idle), tap.event("op", "idle", device=True):
        pass
    part.end()  # on another stream than it began on
    assert tap.flush(30)
    assert device_ms(agent.span("busy")) > 50 > device_ms(agent.span("idle"))


def test_a_later_event_collects_the_time_without_a_flush(sink):
    tap.init(endpoint=sink.endpoint, flush_interval=0.01)
    with tap.event("session", "request"):
        with tap.event("op", "busy", device=True):
            torch.cuda._sleep(A_WHILE)
        torch.cuda.synchronize()
    sink.wait_for(lambda: sink.named("busy"))
    assert timed(sink.span("busy"))
    assert tap.shutdown()


def test_an_idle_workers_span_goes_without_its_time(sink, monkeypatch):
    monkeypatch.setattr(timings, "PATIENCE", 0.1)
    tap.init(endpoint=sink.endpoint, flush_interval=0.01)
    with tap.event("op", "last", device=True):
        torch.cuda._sleep(5 * A_WHILE)
    sink.wait_for(lambda: sink.named("last"))
    assert not timed(sink.span("last"))
    assert tap.counters() == {"device_times.unread": 1}
    assert tap.shutdown()


def test_a_capture_is_not_disturbed_and_its_replay_is_timed(agent):
    x, graph, side = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    x.add_(0)
    with torch.cuda.stream(side), tap.event("op", "earlier", device=True):
        torch.cuda._sleep(A_WHILE)
    with torch.cuda.graph(graph), tap.event("op", "captured", device=True):
        x.add_(1)
        time.sleep(0.5)  # The background thread ticks, with a span waiting.
    with tap.event("op", "replay", device=True):
        graph.replay()
    assert tap.flush(30)
    assert x.tolist() == [1] * 8
    assert [timed(agent.span(name)) for name in ("earlier", "captured", "replay")] == [1, 0, 1]
    assert tap.counters() == {"device_times.skipped": 1}


def test_a_flush_on_another_thread_does_not_break_a_capture(agent):
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    x.add_(0)
    with tap.event("op", "earlier", device=True):
        torch.cuda._sleep(A_WHILE)
    flusher = threading.Thread(target=tap.flush, args=(30,))
    with torch.cuda.graph(graph):
        x.add_(1)
        flusher.start()
        flusher.join()
        x.add_(1)
    graph.replay()
    assert x.tolist() == [2] * 8
    assert timed(agent.span("earlier"))


def test_many_events_share_a_few_cuda_events(agent, monkeypatch):
    made, make = [], torch.cuda.Event
    monkeypatch.setattr(torch.cuda, "Event", lambda **options: made.append(1) or make(**options))
    x = torch.zeros(8, device="cuda")
    for _ in range(500):
        with tap.event("op", "small", device=True):
            x.add_(1)
        torch.cuda.synchronize()
    assert tap.flush(30)
    assert [timed(span) for span in agent.spans] == [True] * 500
    assert len(made) <= 8
