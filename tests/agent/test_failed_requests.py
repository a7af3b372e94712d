"""Which requests a record names: every one that failed, none that has ended, and no loss unsaid."""

import asyncio
import contextlib
import contextvars

import pytest

import tensortap as tap
from tensortap import testing
from tensortap._core import agent, error_reporter, rate_limiter
from tensortap_proto import attributes as names

log = tap.logger("engine")


def test_a_task_that_a_request_started_does_not_blame_it_afterwards():
    async def batcher(ended):
        log.error("during")
        await ended.wait()
        log.error("after")
        with tap.event("op", "later"):
            pass

    async def serve():
        ended = asyncio.Event()
        with tap.event("session", "generate", request_id="first"):
            task = asyncio.create_task(batcher(ended))
            await asyncio.sleep(0)
        ended.set()
        await task

    with testing.record() as seen:
        asyncio.run(serve())
    during, after = seen.errors
    assert (during.request_id, during.trace_id) == ("first", seen.span("generate").trace_id)
    assert (after.request_id, after.trace_id) == (None, None)
    assert seen.span("later").parent_id is None


def test_a_context_that_outlives_its_request_does_not_fall_to_an_enclosing_one():
    with testing.record() as seen, tap.event("session", "outer", request_id="other"):
        with tap.event("session", "inner", request_id="ended"):
            kept = contextvars.copy_context()
        kept.run(log.error, "late")
    assert [error.request_id for error in seen.errors] == [None]


@pytest.mark.parametrize("sample_ratio", [0, 1])
def test_one_exception_names_every_request_that_it_failed_and_counts_once(sample_ratio):
    shared, traces = RuntimeError("out of memory"), {}
    with testing.record(sample_ratio=sample_ratio) as seen:
        for request_id in map(str, range(32)):
            event = tap.begin("session", "generate", request_id=request_id)
            traces[request_id] = event.traceparent.split("-")[1]
            event.end(error=shared)
    (error,) = seen.errors
    assert (error.count, set(error.request_ids)) == (1, set(traces))
    assert {s.request_id: s.trace_id for s in seen.spans if s.end_ns > s.start_ns} == traces


def test_ids_that_a_storm_has_no_room_for_are_counted_on_its_record(monkeypatch):
    monkeypatch.setattr(rate_limiter, "MAX_REQUESTS", 10)
    total = 3 * error_reporter.BURST
    with testing.record() as seen:
        for number in range(total):
            with contextlib.suppress(KeyError), tap.event("op", "find", request_id=number):
                raise KeyError
    named = {one for error in seen.errors for one in error.request_ids}
    dropped = sum(error.attributes.get(names.ERROR_REQUESTS_DROPPED, 0) for error in seen.errors)
    assert dropped == total - len(named) == tap.counters()["errors.requests_dropped"]


def test_a_full_buffer_of_spans_loses_no_requests_record(agent_with_full_buffer):
    running, sink = agent_with_full_buffer
    running.requests.add_event("r1", b"", 1, 2, {})
    running.requests.release()
    tap.flush(20)
    assert b"r1" in sink.span(names.REQUESTS_SPAN).SerializeToString()


@pytest.fixture
def agent_with_full_buffer(sink):
    tap.init(endpoint=sink.endpoint, heartbeats=False, flush_interval=900, max_buffered_events=8)
    running = agent.current()
    running.spans._wake = lambda: None  # so that nothing is encoded before the flush
    while "spans.queue_full" not in tap.counters():
        tap.begin("op", "flood").end()
    yield running, sink
    tap.shutdown()
