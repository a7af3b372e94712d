"""`device=True` against a stand-in for `torch.cuda`, which records each call and its thread."""

import contextlib
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

import tensortap as tap
from tensortap import testing
from tensortap._core import timings
from tensortap_proto import attributes as names
from tests.support.otlp_sink import attributes

pytest.importorskip("torch")
from tensortap.integrations.pytorch import timers


@dataclass(eq=False)
class Stream:
    cuda_stream: int
    device_index: int = 0
    queued_ms: float = 0
    done_ms: float = 0


@dataclass
class FakeCuda:
    """It has no way to wait, so that a sync would fail."""

    current: Stream = field(default_factory=lambda: Stream(0))
    captured: Stream | None = None
    broken: bool = False
    calls: list = field(default_factory=list)

    def note(self, call):
        self.calls.append((call, threading.current_thread().name))
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        self.note("capturing?")
        return self.current is self.captured

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        earlier, self.current = self.current, stream
        yield
        self.current = earlier

    def Event(self, enable_timing):
        self.note("create")
        return FakeEvent(self)

    def launch(self, ms):
        self.current.queued_ms += ms

    def finish(self):
        self.current.done_ms = self.current.queued_ms


@dataclass
class FakeEvent:
    cuda: FakeCuda

    def record(self, stream):
        self.cuda.note("record")
        self.stream, self.ms = stream, stream.queued_ms

    def query(self):
        self.cuda.note("query")
        return self.stream.done_ms >= self.ms

    def elapsed_time(self, end):
        assert end.query()
        return end.ms - self.ms


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(sys.modules["torch.cuda"], "is_initialized", fake.is_initialized)
    monkeypatch.setattr(timers, "_cuda", fake)
    monkeypatch.setattr(timers, "_pools", defaultdict(timers._Pool))
    monkeypatch.setattr(timers._guard, "failed", False)
    yield fake
    assert not [call for call in fake.calls if call[1].startswith("tensortap")]


@pytest.fixture
def eager(sink):
    """An agent that sends without a flush."""
    tap.init(endpoint=sink.endpoint, flush_interval=0.01)
    yield sink
    tap.shutdown()


def work(cuda, name, ms):
    with tap.event("op", name, device=True):
        cuda.launch(ms)


def times(seen):
    return {span.name: span.attributes.get(names.DEVICE_DURATION) for span in seen.spans}


def test_without_a_gpu_it_is_a_plain_event_and_a_devices_name_is_an_attribute(monkeypatch):
    monkeypatch.setattr(sys.modules["torch.cuda"], "is_initialized", lambda: False)
    with testing.record() as seen, tap.event("op", "outer", device=True):
        tap.begin("op", "inner", device="cuda:0").end()
    outer, inner = seen.spans
    assert outer.attributes == {names.CATEGORY: "op"}
    assert (inner.parent_id, inner.attributes["device"]) == (outer.span_id, "cuda:0")
    assert tap.counters() == {}


def test_each_form_of_event_gets_the_time_of_its_own_work(cuda):
    with testing.record() as seen:
        with tap.event("op", "block", device=True):
            part = tap.begin("op", "begun", device=True)
            cuda.launch(2)
            part.end()
            part.end()
            tap.event("op", "decorated", device=True)(cuda.launch)(3)
        cuda.finish()
    assert times(seen) == {"block": 5_000_000, "begun": 2_000_000, "decorated": 3_000_000}
    assert len(seen.spans) == 3


def test_the_end_of_the_request_collects_its_times(cuda, eager):
    with tap.event("session", "request"):
        work(cuda, "forward", 2)
        cuda.finish()
    eager.wait_for(lambda: eager.named("forward"))
    assert attributes(eager.span("forward"))[names.DEVICE_DURATION] == 2_000_000


def test_a_thread_that_gives_the_gpu_no_work_does_not_call_it(cuda, agent):
    work(cuda, "forward", 2)
    other = threading.Thread(target=lambda: tap.begin("op", "plain").end(), name="web")
    other.start()
    other.join()
    cuda.finish()
    assert {thread for _, thread in cuda.calls} == {"MainThread"}


def test_a_busy_stream_holds_up_no_other(cuda, eager):
    with cuda.stream(busy := Stream(1)):
        work(cuda, "busy", 9)
    work(cuda, "quick", 0)
    eager.wait_for(lambda: eager.named("quick"))
    assert not eager.named("busy")
    busy.done_ms = busy.queued_ms


def test_an_idle_workers_span_goes_without_its_time_and_is_counted(cuda, eager, monkeypatch):
    monkeypatch.setattr(timings, "PATIENCE", 0.05)
    work(cuda, "last", 2)
    eager.wait_for(lambda: eager.named("last"))
    assert names.DEVICE_DURATION not in attributes(eager.span("last"))
    assert tap.counters() == {"device_times.unread": 1}


def test_a_hung_gpu_does_not_keep_spans_from_a_flush(cuda, agent):
    work(cuda, "hung", 2)
    tap.flush(0.2)
    agent.wait_for(lambda: agent.named("hung"))
    assert tap.counters() == {"device_times.unread": 1}


def test_nothing_is_recorded_or_queried_during_a_capture(cuda):
    with testing.record() as seen:
        work(cuda, "earlier", 2)
        straddling = tap.begin("op", "straddling", device=True)
        cuda.captured = cuda.current
        cuda.calls.clear()
        work(cuda, "captured", 0)
        assert {call for call, _ in cuda.calls} == {"capturing?"}
        with cuda.stream(Stream(1)):
            straddling.end()
        assert "record" not in dict(cuda.calls)
        cuda.captured = None
        cuda.finish()
    assert times(seen) == {"earlier": 2_000_000, "straddling": None, "captured": None}
    assert tap.counters() == {"device_times.skipped": 2}


def test_cuda_events_are_reused_and_bounded(cuda, monkeypatch):
    monkeypatch.setattr(timers, "_MOST_PAIRS", 4)
    with testing.record() as seen:
        for _ in range(50):
            tap.begin("op", "never ended", device=True)
            work(cuda, "step", 1)
            cuda.finish()
        assert tap.flush()
        assert tap.counters() == {}
        for _ in range(10):
            work(cuda, "backlog", 1)
        cuda.finish()
    assert len(seen.spans) == 60
    assert [call for call, _ in cuda.calls].count("create") == 8
    assert tap.counters() == {"device_times.skipped": 6}


def test_a_failure_does_not_wait_for_the_gpu(cuda, eager):
    with contextlib.suppress(ValueError), tap.event("op", "failed", device=True):
        cuda.launch(2)
        raise ValueError
    eager.wait_for(lambda: eager.named("failed"))
    assert tap.counters() == {}


def test_a_cuda_error_stops_the_timing_and_not_the_worker(cuda):
    with testing.record() as seen:
        cuda.broken = True
        for name in "ab":
            work(cuda, name, 1)
    assert (times(seen), len(cuda.calls)) == ({"a": None, "b": None}, 1)
    assert "turned off the timing of GPU work" in seen.logs[0].message


def test_a_time_that_comes_late_still_joins_its_kept_trace(cuda):
    with testing.record(sample_ratio=0) as seen:
        with tap.event("session", "request", device=True):
            work(cuda, "forward", 2)
            tap.logger().error("bad")
        cuda.finish()
    assert times(seen) == {"request": 2_000_000, "forward": 2_000_000}
