import asyncio
import contextlib
import itertools
import traceback

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tensortap_proto import attributes as names
from tests.support.batches import anomaly, batch, error, exception, facts_of, opened, span
from tests.support.redis_server import RedisServer

FAILED = Status(code=Status.STATUS_CODE_ERROR)

_services = itertools.count()


class StockSdk:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.enter = provider.get_tracer("test").start_as_current_span

    def spans(self):
        encoded = encode_spans(self._exporter.get_finished_spans())
        return list(encoded.resource_spans[0].scope_spans[0].spans)


def counts(*records):
    return [issue.count for issue in facts_of(batch(*records)).issues]


@pytest.fixture(scope="module")
def server():
    with RedisServer() as running:
        yield running


@pytest.fixture
def stored(server):
    """The counts of a new service's issues, after each record came in a batch of its own."""

    async def send(records, **origin):
        service = f"service{next(_services)}"
        async with opened(server.url) as store:
            for record in records:
                await store.send(record, service=service, **origin)
            return [issue["count"] for issue in await store.all("issues", service=service)]

    return lambda records, **origin: asyncio.run(send(records, **origin))


def test_a_failure_that_is_logged_and_passes_up_counts_once_in_any_order(stored):
    sdk = StockSdk()
    try:
        with sdk.enter("request") as request, sdk.enter("decode"):
            raise KeyError("k")
    except KeyError:
        logged = error(f"failed\n{traceback.format_exc()}", trace=request.context.trace_id)
    for order in itertools.permutations([logged, *sdk.spans()]):
        assert stored(order) == [1]


def test_retries_in_one_trace_count_each_time_across_batches(stored):
    sdk, logs = StockSdk(), []
    with sdk.enter("request") as request:
        for _ in range(3):
            try:
                with sdk.enter("attempt"), sdk.enter("decode"):
                    raise KeyError("k")
            except KeyError:
                logs.append(error(traceback.format_exc(), trace=request.context.trace_id))
    assert stored(sdk.spans()) == stored(logs) == stored(logs + sdk.spans()) == [3]


def test_an_exception_and_one_raised_from_it_count_once(stored):
    sdk = StockSdk()
    with contextlib.suppress(RuntimeError), sdk.enter("request"):
        try:
            with sdk.enter("decode"):
                raise KeyError("k")
        except KeyError as cause:
            raise RuntimeError("decoding failed") from cause
    assert counts(*sdk.spans()) == stored(sdk.spans()) == [1]


def test_other_messages_and_our_agents_records_are_never_copies(stored):
    assert stored([error("token 1 is bad", trace=1), error("token 2 is bad", trace=1)]) == [2]
    both = [error("boom", trace=1), span(events=[exception("boom", "")])]
    assert stored(both) == [1]
    assert stored(both, resource={"telemetry.sdk.name": "tensortap"}) == [2]


def test_an_exception_recorded_by_hand_and_again_on_leaving_counts_once():
    sdk = StockSdk()
    with contextlib.suppress(KeyError), sdk.enter("decode") as current:
        try:
            raise KeyError("k")
        except KeyError as raised:
            current.record_exception(raised)
            raise
    assert counts(*sdk.spans()) == [1]


def test_the_same_exception_under_different_parents_counts_each_time():
    parents = [span(), span()]
    assert counts(*parents, *(span(parent=p, events=[exception()]) for p in parents)) == [2]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: span(events=[exception()]), [1]),
        (lambda: span(status=FAILED), [1]),
        (lambda: anomaly("h.3"), [1]),
        (lambda: span(events=[exception(attributes={names.ERROR_ECHO: True})], status=FAILED), []),
    ],
)
def test_spans_that_fail_above_a_failure_add_nothing(make, expected):
    root = span("request", status=Status(code=Status.STATUS_CODE_ERROR, message="it went wrong"))
    between, leaf = span(parent=root), make()
    leaf.parent_span_id = between.span_id
    assert counts(leaf, between, root) == expected


@pytest.mark.parametrize("message", ["", "ValueError: boom"])
def test_an_exception_stands_for_the_failed_span_below_it(message):
    root = span(events=[exception()])
    child = span(parent=root, status=Status(code=Status.STATUS_CODE_ERROR, message=message))
    (issue,) = facts_of(batch(child, root)).issues
    assert (issue.count, issue.best.span_id) == (1, root.span_id)
