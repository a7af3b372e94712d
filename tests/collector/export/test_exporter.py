"""Export from a real Redis to real receivers."""

import asyncio
import contextlib
import dataclasses
import email.utils
import shutil
import ssl
import subprocess
import time

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from prometheus_client import CollectorRegistry

from tensortap_collector import store as storage
from tensortap_collector.export import backlog, pump
from tensortap_collector.export.disk import Space
from tensortap_collector.export.pump import exporting
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.receive.admission import Unavailable
from tensortap_collector.receive.ingest import Ingest
from tensortap_collector.settings import Destination
from tensortap_proto import otlp
from tests.support.batches import batch, bulky_span
from tests.support.otlp_client import logs_request, spans_of, spans_request
from tests.support.otlp_sink import Refusal, Sink
from tests.support.redis_server import RedisServer

both_transports = pytest.mark.parametrize("over", ["grpc", "http"])


class Pipeline:
    """A store and its exporters, on an event loop that runs only inside these methods."""

    def __init__(self, runner, url, destinations, retention, space):
        self.space, self.issues = space, []
        self._run = runner.run
        self._destinations = destinations
        self._registry = CollectorRegistry()
        routes = [storage.Destination(name=d.name, signals=d.signals) for d in destinations]
        self.store = self._run(storage.Store.open(url, retention=retention, destinations=routes))

    def add(self, request, signal=Signal.TRACES):
        self._run(Ingest(self.store, CollectorRegistry()).keep(signal, request.SerializeToString()))

    def abandon(self):
        """Read the queued traces as a collector would that then died."""
        (queue,) = self.store.export_queues(self._destinations[0].name)
        return self._run(queue.read())

    def export_until(self, condition, *, alone=True):
        async def scenario():
            before = await self._settled()
            async with (
                self.exporting(alone=alone) as tasks,
                asyncio.timeout(30),
            ):
                while not condition():
                    assert not (await asyncio.wait(tasks, timeout=0.01))[0]
                # An answer is counted first, and reaches Redis a moment later.
                while self._answered() > await self._settled() - before:
                    await asyncio.sleep(0.01)
                for task in tasks:  # skips the wait for idle queues
                    task.cancel()

        self._run(scenario())

    def exporting(self, *, alone=True):
        async def raise_issue(title, evidence):
            self.issues.append(f"{title}\n{evidence}")
            return True

        self._registry = CollectorRegistry()
        options = {"space": self.space, "raise_issue": raise_issue, "alone": alone}
        return exporting(self.store, self._destinations, self._registry, **options)

    def _answered(self):
        samples = (sample for family in self._registry.collect() for sample in family.samples)
        return sum(each.value for each in samples if each.name == "tensortap_export_items_total")

    async def _settled(self):
        destinations = (await self.store.status()).destinations
        return sum(each.exported + each.parked + each.lost for each in destinations)

    def status(self):
        """The destination's figures that are not zero."""
        (found,) = self._run(self.store.status()).destinations
        return {name: n for name, n in dataclasses.asdict(found).items() if type(n) is int and n}

    def parked(self):
        page = self.store.parked.page(destination=None, signal=None, limit=100, after=None)
        return self._run(page).items

    def retry_parked(self):
        self._run(self.store.parked.release("retry"))

    def count(self, outcome, signal="traces"):
        labels = {"destination": self._destinations[0].name, "signal": signal, "outcome": outcome}
        return self._registry.get_sample_value("tensortap_export_items_total", labels)


@pytest.fixture
def pipeline(tmp_path):
    with RedisServer() as redis, asyncio.Runner() as runner, contextlib.ExitStack() as stack:

        def make(*destinations, **retention):
            made = Pipeline(
                runner,
                redis.url,
                destinations,
                storage.Retention(**retention),
                Space(tmp_path, 1 << 30),
            )
            stack.callback(lambda: runner.run(made.store.close()))
            return made

        yield make


def to(sink, over="grpc", **options):
    endpoint = f"grpc://{sink.endpoint}" if over == "grpc" else sink.http_endpoint
    return Destination(endpoint=endpoint, **options)


def names(sink):
    return [span.name for span in sink.spans]


@both_transports
def test_small_batches_arrive_joined_with_their_bytes_unchanged(pipeline, sink, over):
    export = pipeline(to(sink, over, compression="gzip", headers={"X-Scope-OrgID": "fleet"}))
    requests = [spans_request(name) for name in "abc"]
    for request in requests:
        export.add(request)
    export.export_until(lambda: export.count("accepted") == 3)
    (received,) = sink.requests
    assert received.payload == b"".join(request.SerializeToString() for request in requests)
    assert received.headers["x-scope-orgid"] == "fleet"
    if over == "http":
        assert (received.path, received.headers["content-encoding"]) == ("/v1/traces", "gzip")


def test_each_destination_gets_its_signals_while_another_is_stuck(pipeline, sink):
    with Sink() as stuck, Sink() as loki:
        stuck.stall()
        export = pipeline(to(stuck), to(sink, signals=["traces"]), to(loki, signals=["logs"]))
        export.add(spans_request("a"))
        export.add(logs_request("b"), Signal.LOGS)
        export.export_until(lambda: sink.spans and loki.logs and stuck.requests)
        assert (sink.logs, loki.spans, stuck.spans) == ([], [], [])
        stuck.accept()
        export.export_until(lambda: stuck.spans and stuck.logs)


@pytest.mark.parametrize(
    ("over", "code", "metadata"),
    [
        ("grpc", grpc.StatusCode.RESOURCE_EXHAUSTED, "RetryInfo"),
        ("http", 429, "seconds"),
        ("http", 503, "date"),
    ],
)
def test_a_retry_waits_as_long_as_the_destination_asks(pipeline, sink, over, code, metadata):
    export = pipeline(to(sink, over))
    export.add(spans_request("a"))
    earliest = time.monotonic() + 0.9
    delays = {
        "RetryInfo": ("grpc-status-details-bin", Unavailable().to_status().SerializeToString()),
        "seconds": ("Retry-After", "1"),
        "date": ("Retry-After", email.utils.formatdate(time.time() + 2, usegmt=True)),
    }
    sink.refuse(code, status=code, times=1, metadata=[delays[metadata]])
    export.export_until(lambda: sink.spans)
    assert sink.requests[1].time > earliest


@both_transports
def test_a_destination_that_does_not_answer_is_tried_again(pipeline, sink, over):
    export = pipeline(to(sink, over, timeout_seconds=0.3))
    export.add(spans_request("a"))
    sink.stall(lambda request: request is sink.requests[0])
    export.export_until(lambda: export.count("accepted") == 1)
    assert len(sink.requests) > 1


def test_http_to_a_grpc_port_says_what_to_write(pipeline, sink, caplog):
    export = pipeline(Destination(endpoint=f"http://{sink.endpoint}"))
    export.add(spans_request("a"))
    export.export_until(lambda: "will be retried" in caplog.text)
    assert "write grpc://HOST:PORT" in caplog.text


def test_on_a_shared_redis_a_batch_that_another_collector_holds_is_left_to_it(pipeline, sink):
    export = pipeline(to(sink, signals=["traces"]))
    export.add(spans_request("theirs"))
    assert export.abandon()
    export.add(spans_request("ours"))
    export.export_until(lambda: export.count("accepted"), alone=False)
    assert names(sink) == ["ours"]
    export.export_until(lambda: export.count("accepted"))
    assert names(sink) == ["ours", "theirs"]


class PickySink(Sink):
    """Refuses the requests that `dislikes`."""

    def __init__(self, dislikes, code, status, message="refused by the test"):
        super().__init__()
        refusal = Refusal(code, status, (), message)
        self.judge = lambda request: refusal if dislikes(request.payload) else None


@both_transports
def test_a_batch_that_is_always_retried_blocks_nothing_and_one_span_is_parked(
    pipeline, over, monkeypatch
):
    monkeypatch.setattr(otlp, "LONGEST_BACKOFF", 0.001)
    monkeypatch.setattr(backlog, "_MAX_READ_COUNT", 1)
    with PickySink(lambda data: b"poison" in data, grpc.StatusCode.UNAVAILABLE, 503) as sink:
        export = pipeline(to(sink, over))
        export.add(spans_request("a", "poison", "b"))
        for number in range(150):
            export.add(spans_request(str(number)))
        export.export_until(lambda: export.count("accepted") == 152)
    assert len(names(sink)) == len(set(names(sink))) == 152
    assert export.status() == {"exported": 152, "parked": 1}


def test_a_run_of_batches_that_are_always_retried_blocks_nothing(pipeline, monkeypatch):
    monkeypatch.setattr(otlp, "LONGEST_BACKOFF", 0.001)
    with PickySink(lambda data: b"poison" in data, grpc.StatusCode.UNAVAILABLE, 503) as sink:
        export = pipeline(to(sink))
        for name in [*(f"poison {number}" for number in range(10)), "sound"]:
            export.add(spans_request(name))
        export.export_until(lambda: export.count("accepted"))
    assert names(sink) == ["sound"]


def test_a_request_that_is_throttled_whenever_it_is_sent_is_split_at_last(pipeline, monkeypatch):
    monkeypatch.setattr(otlp, "LONGEST_BACKOFF", 0.001)
    with PickySink(lambda data: len(data) > 30_000, grpc.StatusCode.UNAVAILABLE, 429) as sink:
        export = pipeline(to(sink, "http"))
        export.add(spans_request(*"abcd", padding=10_000))
        export.export_until(lambda: export.count("accepted") == 4)
    assert export.status() == {"exported": 4}


def test_what_loki_keeps_of_a_request_that_it_answers_with_400_is_not_sent_again(pipeline):
    answer = "entry for stream '{a=\"b\"}' has timestamp too old: 1970-01-01T00:00:00Z"
    with PickySink(lambda data: b"old" in data, grpc.StatusCode.INTERNAL, 400, answer) as sink:
        export = pipeline(to(sink, "http"))
        for text in ["a", "old", "b"]:
            export.add(logs_request(text), Signal.LOGS)
        export.export_until(lambda: export.count("accepted", "logs"))
    assert (export.status(), len(sink.requests)) == ({"exported": 2, "lost": 1}, 1)


def test_out_of_range_for_size_splits_and_no_request_exceeds_the_caps(pipeline):
    rotel = grpc.StatusCode.OUT_OF_RANGE, 413, "decoded message length too large"
    with PickySink(lambda data: len(data) > 1 << 20, *rotel) as sink:
        export = pipeline(to(sink))
        export.add(spans_request(*map(str, range(9000)), padding=400))
        export.export_until(lambda: export.count("accepted") == 9000)
    assert max(len(request.payload) for request in sink.requests) <= 3 << 20


@both_transports
def test_a_throttle_is_waited_out_and_never_split(pipeline, over, monkeypatch):
    monkeypatch.setattr(otlp, "LONGEST_BACKOFF", 0.001)
    tempo = grpc.StatusCode.RESOURCE_EXHAUSTED, 429, "RATE_LIMITED: ingestion rate limit exceeded"
    with PickySink(lambda data: len(sink.requests) < 10, *tempo) as sink:
        export = pipeline(to(sink, over))
        export.add(spans_request(*"abcd", padding=100_000))
        export.export_until(lambda: export.count("accepted") == 4)
    assert len({request.payload for request in sink.requests}) == 1


@both_transports
def test_a_refused_batch_does_not_take_its_neighbours_with_it(pipeline, over, caplog):
    with PickySink(lambda data: b"poison" in data, grpc.StatusCode.INTERNAL, 500) as sink:
        export = pipeline(to(sink, over))
        for spans in [["a"], ["b"], ["poison", "same batch"], ["c"], ["d"]]:
            export.add(spans_request(*spans))
        export.export_until(lambda: export.count("accepted") == 4)
    assert names(sink) == ["a", "b", "c", "d"]
    assert export.count("refused") == 2
    assert "refused for good" in caplog.text
    assert export.status() == {"exported": 4, "parked": 2}


@both_transports
def test_a_batch_too_large_for_the_destination_is_split(pipeline, over):
    request = spans_request(*"abcde", padding=100_000)
    too_large = grpc.StatusCode.RESOURCE_EXHAUSTED, 413
    with PickySink(lambda data: len(data) > 250_000, *too_large) as sink:
        export = pipeline(to(sink, over))
        export.add(request)
        export.export_until(lambda: export.count("accepted") == 5)
    assert sink.spans == spans_of(request)


def test_only_the_refused_part_of_a_split_batch_is_parked_and_retried(pipeline):
    request = spans_request(*"abcd", padding=100_000)
    spans_of(request)[2].name = "poison"
    disliked = [b"poison"]

    def dislikes(data):
        return len(data) > 250_000 or any(word in data for word in disliked)

    with PickySink(dislikes, grpc.StatusCode.RESOURCE_EXHAUSTED, 413) as sink:
        export = pipeline(to(sink))
        export.add(request)
        export.export_until(lambda: export.count("refused"))
        assert export.status() == {"exported": 3, "parked": 1}
        disliked.clear()
        export.retry_parked()
        export.export_until(lambda: export.count("accepted"))
        assert export.status() == {"exported": 4}
    assert names(sink) == ["a", "b", "d", "poison"]


@pytest.mark.parametrize("code", [grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INTERNAL])
def test_refusals_lose_nothing_even_with_no_room_to_park(pipeline, sink, caplog, code):
    export = pipeline(to(sink), max_bytes=200_000)
    sink.refuse(code)
    for _ in range(10):
        export.add(batch(bulky_span()).request)
    export.export_until(lambda: "will be retried" in caplog.text)
    assert export.status() == {"parked": 2, "backlog": 8}
    sink.accept()
    export.retry_parked()
    export.export_until(lambda: export.count("accepted") == 10)
    assert len({span.span_id for span in sink.spans}) == len(sink.spans) == 10


def test_a_signal_that_the_destination_lacks_leaves_room_to_park_and_blocks_nothing(pipeline, sink):
    export = pipeline(to(sink), max_bytes=200_000)
    export.add(logs_request("taken"), Signal.LOGS)
    export.export_until(lambda: export.count("accepted", "logs"))
    sink.refuse(grpc.StatusCode.UNIMPLEMENTED)
    for _ in range(5):
        export.add(batch(bulky_span()).request)
    export.export_until(lambda: export.count("refused") == 5)
    assert export.status() == {"exported": 1, "parked": 1, "lost": 4}


def test_a_parked_batchs_reason_cannot_leak_a_header(pipeline, sink):
    export = pipeline(to(sink, headers={"authorization": "Bearer INVALID_ARGUMENT"}))
    sink.refuse(grpc.StatusCode.INVALID_ARGUMENT)  # its answer begins with the code's name
    export.add(spans_request("a"))
    export.export_until(lambda: export.count("refused"))
    (parked,) = export.parked()
    assert parked.reason.startswith("***: ")


def test_a_dead_collectors_batch_is_taken_over_once_it_has_been_idle(pipeline, sink, monkeypatch):
    monkeypatch.setattr(pump, "_ABANDONED_SECONDS", 0.05)
    export = pipeline(to(sink, signals=["traces"]))
    export.add(spans_request("theirs"))
    assert export.abandon()
    time.sleep(0.06)
    export.export_until(lambda: export.count("accepted"), alone=False)
    assert (names(sink), export.status()) == (["theirs"], {"exported": 1})


def test_a_signal_that_the_destination_lacks_is_logged_once(pipeline, sink, caplog):
    export = pipeline(to(sink))
    sink.refuse(grpc.StatusCode.UNIMPLEMENTED)
    for _ in range(20):
        export.add(logs_request("a" * 400_000), Signal.LOGS)
    export.export_until(lambda: export.count("refused", "logs") == 20)
    assert len(sink.requests) == 10  # merged in pairs, and never split to look for a culprit
    (warning,) = caplog.messages
    assert "`signals`" in warning


def test_a_partial_success_is_counted_not_retried_and_cannot_leak_a_header(pipeline, sink, caplog):
    export = pipeline(to(sink, headers={"authorization": "Bearer hunter2"}))
    partial = {"rejected_spans": 1, "error_message": "over quota: hunter2"}
    sink.reply = ExportTraceServiceResponse(partial_success=partial).SerializeToString()
    export.add(spans_request(*"abc"))
    export.export_until(lambda: export.count("accepted"))
    assert (export.count("accepted"), export.count("refused"), len(sink.requests)) == (2, 1, 1)
    assert "over quota: ***" in caplog.text
    assert export.status() == {"exported": 2, "lost": 1}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@both_transports
def test_export_works_over_mutual_tls(pipeline, over, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    name = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *name, "-out", cert, "-keyout", key], check=True)
    pair = (key.read_bytes(), cert.read_bytes())
    with Sink(credentials=grpc.ssl_server_credentials([pair], pair[1], True)) as sink:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
        context.load_cert_chain(cert, key)
        context.verify_mode = ssl.CERT_REQUIRED
        sink._http.socket = context.wrap_socket(sink._http.socket, server_side=True)
        endpoint = to(sink, over).endpoint.replace("://", "s://")
        export = pipeline(
            Destination(endpoint=endpoint, ca_file=cert, cert_file=cert, key_file=key)
        )
        export.add(spans_request("a"))
        export.export_until(lambda: sink.spans)
    assert names(sink) == ["a"]


@pytest.mark.parametrize("status", [401, 503])
def test_a_destination_is_down_with_its_reason_until_it_takes_a_batch(pipeline, sink, status):
    def state():
        return made._run(made.store.status()).destinations[0]

    sink.refuse(status=status)
    made = pipeline(to(sink, "http"))
    made.add(spans_request("a"))
    assert state().down is None
    made.export_until(lambda: made.count("refused") or len(sink.requests) > 3)
    down = state().down
    assert (str(status) in down.reason, down.signals) == (True, ["traces"])
    assert state().parked_reason == (down.reason if status == 401 else None)

    sink.accept()
    made.retry_parked()
    made.export_until(lambda: made.count("accepted"))
    assert (state().down, state().parked_reason) == (None, None)
