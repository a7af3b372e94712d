import threading
import time
import traceback
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

import tensortap as tap
from tensortap._base import clock
from tensortap._base.frames import current_frames
from tensortap._base.records import SpanEvent, SpanRecord
from tensortap._core import agent as _agent
from tensortap._delivery import pipeline
from tensortap._delivery.queue import SendQueue
from tensortap_proto import attributes as names
from tensortap_proto import otlp
from tests.support.otlp_sink import Refusal, attributes


@pytest.fixture(params=["grpc", "http/protobuf"])
def either(request, sink, monkeypatch):
    """An agent on each protocol, set up by the standard variables."""
    endpoint = sink.endpoint if request.param == "grpc" else sink.http_endpoint
    options = {"PROTOCOL": request.param, "ENDPOINT": endpoint, "COMPRESSION": "gzip"}
    for name, value in {**options, "HEADERS": "X-Token=a%20b"}.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    tap.init()
    yield sink
    sink.accept()
    tap.shutdown()


def test_a_retry_sends_the_same_bytes_and_headers(either):
    either.refuse(times=2)
    tap.begin("op", "kept").end()
    assert tap.flush(20)
    assert len(either.requests) == 3
    assert len({(sent.payload, sent.headers["x-token"]) for sent in either.requests}) == 1
    assert either.requests[0].headers["x-token"] == "a b"
    assert len(either.spans) == 1


def test_a_warning_of_an_outage_is_followed_by_word_of_its_end(agent, caplog):
    agent.refuse(times=4)
    tap.begin("op", "kept").end()
    assert tap.flush(20)
    assert [" ".join(one.split()[1:3]) for one in caplog.messages] == [
        "cannot reach",
        "now reaches",
    ]


def test_a_permanent_refusal_is_counted_and_not_retried(either):
    either.refuse(grpc.StatusCode.RESOURCE_EXHAUSTED, status=500)
    tap.begin("op", "lost").end()
    assert not tap.flush()
    assert (len(either.requests), tap.counters()) == (1, {"spans.refused": 1})


def test_a_partial_success_is_counted(either):
    reply = ExportTraceServiceResponse(partial_success={"rejected_spans": 1})
    either.reply = reply.SerializeToString()
    tap.begin("op", "lost").end()
    assert not tap.flush()
    assert tap.counters() == {"spans.refused": 1}


def test_with_no_spool_shutdown_leaves_a_stalled_receiver_and_counts_the_loss(either, monkeypatch):
    monkeypatch.setenv("TENSORTAP_SPOOL_BYTES", "0")
    tap.init()
    either.stall()
    tap.begin("op", "lost").end()
    assert not tap.flush(0.1)
    either.wait_for(lambda: either.requests)
    assert not tap.shutdown(0.5)
    assert tap.counters() == {"spans.undelivered": 1}


def test_no_later_flush_hides_a_loss(agent):
    agent.refuse(grpc.StatusCode.INVALID_ARGUMENT, times=1)
    tap.begin("op", "lost").end()
    assert not tap.flush()
    tap.begin("op", "kept").end()
    assert not tap.flush()
    assert [span.name for span in agent.spans] == ["kept"]


def test_a_refused_token_discards_nothing(either):
    either.refuse(grpc.StatusCode.UNAUTHENTICATED, status=401, times=2)
    tap.begin("op", "kept").end()
    assert tap.flush(20)
    assert len(either.spans) == 1


def test_a_batch_that_the_receiver_finds_too_large_is_halved(either):
    either.largest = 5000
    for number in range(100):
        tap.begin("op", str(number), prompt="x" * (9000 if number == 40 else 200)).end()
    assert not tap.flush(20)
    assert [span.name for span in either.spans] == [str(n) for n in range(100) if n != 40]
    assert tap.counters() == {"spans.refused": 1}


def test_a_receiver_that_finds_everything_too_large_gets_few_requests(agent):
    agent.largest = 0
    for _ in range(1000):
        tap.begin("op", "lost").end()
    assert not tap.flush(20)
    assert tap.counters() == {"spans.refused": 1000}
    assert len(agent.requests) < 30


def test_a_throttle_without_a_delay_is_waited_out_and_not_split(agent):
    throttle = Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, 429, (), "RATE_LIMITED: 100% used")
    agent.judge = lambda request: throttle if len(agent.requests) < 4 else None
    for _ in range(100):
        tap.begin("op", "kept").end()
    assert tap.flush(20)
    assert (len(agent.spans), len({request.payload for request in agent.requests})) == (100, 1)


def test_a_batch_that_always_fails_holds_up_no_other_and_loses_one_record(either, monkeypatch):
    monkeypatch.setattr(otlp, "LONGEST_BACKOFF", 0.001)
    failure = Refusal(grpc.StatusCode.UNAVAILABLE, 503, ())
    either.judge = lambda request: failure if b"poison" in request.payload else None
    for name in ("a", "poison", "b"):
        tap.begin("op", name).end()
    later = 0
    while "spans.refused" not in tap.counters():
        tap.flush(0.01)
        tap.begin("op", "later").end()
        later += 1
    tap.flush(20)
    assert sorted(span.name for span in either.spans) == ["a", "b", *["later"] * later]
    assert tap.counters()["spans.refused"] == 1


def test_exhaustion_with_retry_info_is_retried(agent):
    details = pytest.importorskip("google.rpc.error_details_pb2")
    status = pytest.importorskip("google.rpc.status_pb2").Status(code=8)
    status.details.add().Pack(details.RetryInfo(retry_delay={"nanos": 1000}))
    trailers = [("grpc-status-details-bin", status.SerializeToString())]
    agent.refuse(grpc.StatusCode.RESOURCE_EXHAUSTED, times=1, metadata=trailers)
    tap.begin("op", "kept").end()
    assert tap.flush(20)
    assert len(agent.spans) == 1


def test_errors_pass_stalled_spans_without_a_flush(agent):
    agent.stall(lambda request: b"ordinary" in request.payload)
    tap.begin("op", "ordinary").end()
    assert not tap.flush(0.1)
    tap.begin("op", "failed").end(error=ValueError("bad"))
    tap.logger().fatal("dying")
    agent.wait_for(lambda: agent.logs and agent.named("failed"))
    assert not agent.named("ordinary")


def test_every_span_is_delivered_or_counted(sink, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
    tap.init(endpoint=sink.endpoint)
    for _ in range(2000):
        tap.begin("op", "burst").end()
    assert not tap.shutdown(20)
    assert len(sink.spans) + tap.counters()["spans.queue_full"] == 2000


def test_a_burst_that_the_encoder_cannot_follow_arrives_whole_and_in_order(agent):
    class Burst:  # It runs on the encoder's own thread.
        def tick(self):
            _agent.remove_source(self)
            for number in range(4500):
                tap.begin("op", "burst", number=number).end()
                tap.logger().warning("%d password=hunter2", number)
            tap.begin("op", "giant", **{f"a{n}": "x" * 60_000 for n in range(60)}).end()
            ended.set()

    ended = threading.Event()
    _agent.add_source(Burst())
    assert ended.wait(20)
    assert tap.flush(20)
    assert [attributes(span)["number"] for span in agent.named("burst")] == list(range(4500))
    assert agent.span("giant")
    messages = [log.body.string_value for log in agent.logs]
    assert messages == [f"{number} password=[REDACTED]" for number in range(4500)]


def test_a_worker_that_encodes_its_own_span_does_not_sleep(agent, monkeypatch):
    sleepers = []
    clock = types.SimpleNamespace(
        monotonic=time.monotonic, sleep=lambda _: sleepers.append(threading.current_thread())
    )
    monkeypatch.setattr(pipeline, "time", clock)
    monkeypatch.setattr(pipeline, "_SLICE_TIME", 0)
    assert tap.flush(20)
    monkeypatch.setattr(_agent.current().spans, "_unencoded", 0)
    with tap.event("op", "noted") as event:
        event.add_event("note")
    assert threading.current_thread() not in sleepers
    assert tap.flush(20)
    assert agent.span("noted").events


def test_large_spans_are_split_into_batches_under_4_mib(agent):
    for _ in range(150):
        tap.begin("op", "large", prompt="x" * 60_000).end()
    tap.begin("op", "giant", **{f"a{n}": "x" * 60_000 for n in range(100)}).end()
    assert tap.flush(20)
    assert len(agent.spans) == 151
    assert max(len(request.payload) for request in agent.requests) < 4 << 20


def test_batches_differ_even_when_the_clock_stands_still(agent, monkeypatch):
    monkeypatch.setattr(clock, "now_ns", lambda: 1)
    for _ in range(2):
        tap.logger().error("same")
        assert tap.flush()
    assert len({request.payload for request in agent.requests}) == 2


def test_a_source_is_ticked_during_a_stall_and_drained_by_flush(agent):
    class Source:
        def tick(self):
            tap.logger().error("tick")
            tap.begin("op", "tick").end(error=ValueError())

        def drain(self, deadline):
            events = [SpanEvent("layer", 1, {"shape": [1, 2]})] * 200
            _agent.current().record_span(SpanRecord("window", 1, 2, events=events))
            return False

    source = Source()
    agent.stall(lambda request: request.signal == "logs")
    _agent.add_source(source)
    try:
        agent.wait_for(lambda: len(agent.named("tick")) >= 2)
        agent.accept()
        assert not tap.flush()
    finally:
        _agent.remove_source(source)
    assert len(agent.span("window").events) == 200


def test_failures_are_never_sampled_out(sink, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    tap.init(endpoint=sink.endpoint)
    tap.begin("op", "fine").end()
    tap.begin("op", "failed").end(error=ValueError())
    assert tap.shutdown()
    assert [span.name for span in sink.spans] == ["failed"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TENSORTAP_LOG_LEVEL", "loud"),
        ("TENSORTAP_SPOOL_BYTES", "1 GB"),
        ("TENSORTAP_SPOOL_BYTES", "256"),
    ],
)
def test_a_bad_setting_fails_init_by_name(name, value, sink, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", sink.endpoint)
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        tap.init()


def test_a_disabled_sdk_starts_no_agent(sink, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    tap.init(endpoint=sink.endpoint)
    assert _agent.current() is None


def test_the_ratio_sampler_keeps_the_whole_traces_that_the_sdk_would(sink, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    tap.init(endpoint=sink.endpoint)
    traces = []
    for _ in range(400):
        with tap.event("op", "root") as root:
            tap.begin("op", "child").end()
        traces.append(root.get_span_context().trace_id)
    assert tap.shutdown(20)
    stock = TraceIdRatioBased(0.25)
    kept = [trace for trace in traces if stock.should_sample(None, trace, "").decision.is_sampled()]
    assert sorted(int.from_bytes(span.trace_id) for span in sink.spans) == sorted(kept * 2)
    assert tap.counters() == {"spans.sampled_out": 2 * (400 - len(kept))}


def test_count_limits_spare_what_errors_are_grouped_by(sink, monkeypatch):
    monkeypatch.setenv("OTEL_ATTRIBUTE_COUNT_LIMIT", "2")
    monkeypatch.setenv("OTEL_LOGRECORD_ATTRIBUTE_COUNT_LIMIT", "1")
    monkeypatch.setenv("OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT", "0")
    tap.init(endpoint=sink.endpoint)
    with tap.event("op", "limited", a=1, b=2, c=3) as event:
        event.add_event("moment", {"a": 1})
    tap.capture_exception(ValueError("bad"), request_id="r1", a=1, b=2)
    assert tap.shutdown(20)
    span, log = sink.span("limited"), attributes(sink.logs[0])
    assert attributes(span) == {names.CATEGORY: "op", "a": 1, "b": 2}
    assert attributes(span.events[0]) == {}
    assert log.keys() & {"a", "b"} == {"a"}
    assert (log[names.REQUEST_ID], log[names.EXCEPTION_TYPE]) == ("r1", "ValueError")
    assert tap.counters() == {"attributes.over_limit": 3}


def test_a_buffer_that_fell_idle_sends_again_without_a_flush(sink, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    tap.init(endpoint=sink.endpoint)
    for name in "abc":
        tap.begin("op", name).end()
        sink.wait_for(partial(sink.named, name))
        time.sleep(0.05)
    assert tap.shutdown(20)
    assert len(sink.spans) == 3


def test_overlapping_flushes_all_report_a_loss(agent):
    agent.refuse(grpc.StatusCode.INVALID_ARGUMENT)
    answer = threading.Event()
    agent.stall(lambda request: not answer.wait(20))
    tap.begin("op", "lost").end()
    with ThreadPoolExecutor(3) as pool:
        flushes = [pool.submit(tap.flush, 20) for _ in range(3)]
        while _waiting_flushes() < 3:
            time.sleep(0.01)
        answer.set()
    assert [flush.result() for flush in flushes] == [False] * 3


def _waiting_flushes():
    stacks = map(traceback.walk_stack, current_frames().values())
    return sum(
        any(frame.f_code is SendQueue.wait.__code__ for frame, _ in stack) for stack in stacks
    )


def test_a_flush_that_meets_a_shutdown_does_not_wait_for_its_timeout(agent):
    running = _agent.current()
    assert tap.shutdown()
    assert not running.flush(time.monotonic() + 1e6)


def test_threads_that_record_and_flush_lose_and_repeat_nothing(agent):
    def work(thread):
        for number in range(20):
            for _ in range(50):
                tap.begin("op", "bulk").end()
            tap.begin("op", f"{thread}.{number}").end(error=ValueError() if number % 2 else None)
            assert tap.flush(20)
            assert agent.span(f"{thread}.{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(agent.spans) == len({span.span_id for span in agent.spans}) == 4 * 20 * 51
