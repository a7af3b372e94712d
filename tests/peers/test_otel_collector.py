"""A real OpenTelemetry Collector, before our collector and after it."""

import contextlib
import json
import random
from collections import Counter
from dataclasses import replace

import pytest

import tensortap as tap
from tensortap._delivery.destination import read_destination
from tensortap._delivery.transport import Client
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.json import from_json
from tensortap_proto.otlp import Accepted, Objection
from tests.peers.servers import OtelCollector, free_addresses, settled
from tests.support.certificates import Certificates
from tests.support.collector import running_collector, wait_for
from tests.support.otlp_client import logs_request, send, spans_of, spans_request
from tests.support.otlp_sink import attributes, value
from tests.tensors.models import batch, net

RETRIES = {"retry_on_failure": {"initial_interval": "100ms", "max_interval": "500ms"}}
# So small that a trace, and a failure's copies, are cut apart.
SMALL_BATCHES = {"send_batch_size": 7, "send_batch_max_size": 7, "timeout": "50ms"}
ATTRIBUTES = {"prompt": "naïve 🙂", "tokens": 2**53 + 1, "top_p": 0.95, "shape": [2, 8]}

both_transports = pytest.mark.parametrize("over", ["grpc", "http"])


def exporter(over, address, **options):
    if over == "grpc":
        return {"otlp_grpc": {"endpoint": address, "tls": {"insecure": True}, **RETRIES, **options}}
    return {"otlp_http": {"endpoint": f"http://{address}", **RETRIES, **options}}


@contextlib.contextmanager
def worker(endpoint):
    tap.init(service="llm", endpoint=endpoint)
    try:
        yield
        assert tap.flush(timeout=30)
    finally:
        tap.shutdown()


def answer(requests):
    """Each request makes three spans and a warning. Every fifth fails."""
    for n in requests:
        with contextlib.suppress(KeyError), tap.event("session", "generate", request_id=f"r{n}"):
            with tap.event("op", "prefill", **ATTRIBUTES):
                tap.logger("scheduler").warning("admitted %d", n)
            with tap.event("op", "decode"):
                if n % 5 == 0:
                    raise KeyError("adapter")


def counts(collector):
    return {issue["title"]: issue["count"] for issue in collector.api("issues")["issues"]}


def wait_until_stored(collector, spans, warnings):
    wait_for(lambda: collector.api("status")["stored"]["spans"] >= spans)
    wait_for(lambda: len(collector.api("logs", text="admitted", limit=1000)["logs"]) >= warnings)


@pytest.mark.parametrize(
    ("over", "options"), [("grpc", {}), ("http", {}), ("http", {"encoding": "json"})]
)
def test_before_us_its_batches_change_no_issue_request_or_trace(over, options):
    with running_collector() as ours:
        exporters = exporter(over, getattr(ours, over), **options)
        with OtelCollector(exporters, batch=SMALL_BATCHES) as theirs:
            with worker(theirs.grpc):
                answer(range(20))
                model = net()
                with tap.watch(model, name="net") as watch, watch.step(request_ids=["a", "b"]):
                    model(batch(2, nan_rows=[1]))
            theirs.stop()  # which sends what it holds

        titles = counts(ours)
        assert titles.pop("KeyError: 'adapter'") == 4
        assert [(title.partition(" in ")[0], n) for title, n in titles.items()] == [("NaN", 1)]
        for request, met in {"r5": ["error"], "r6": [], "a": [], "b": ["tensor"]}.items():
            issues = ours.api("issues", request_id=request)["issues"]
            assert [issue["kind"] for issue in issues] == met
        (log,) = ours.api("logs", text="admitted 19")["logs"]
        document = json.dumps(ours.api(f"traces/{log['trace_id']}")).encode()
        spans = {s.name: s for s in spans_of(from_json(document, Signal.TRACES.request_type))}
        assert set(spans) == {"generate", "prefill", "decode"}
        assert attributes(spans["prefill"]).items() >= ATTRIBUTES.items()


@both_transports
def test_before_us_its_retries_carry_everything_over_our_restart(over, tmp_path):
    addresses = dict(zip(("grpc", "http"), free_addresses(2), strict=True))

    def start():
        return running_collector(*(f"--{k}={v}" for k, v in addresses.items()), data_dir=tmp_path)

    with OtelCollector(exporter(over, addresses[over]), batch=SMALL_BATCHES) as theirs:
        with start() as ours, worker(theirs.grpc):
            answer(range(20))
        with worker(theirs.grpc):
            answer(range(20, 40))
        wait_for(lambda: "Will retry" in theirs.output())
        with start() as ours:
            wait_until_stored(ours, spans=120, warnings=40)
            theirs.stop()
            assert ours.api("status")["stored"]["spans"] == 120
            assert counts(ours) == {"KeyError: 'adapter'": 8}


@both_transports
def test_before_us_it_takes_our_rate_limit_as_a_reason_to_wait(over):
    with running_collector(config="max_requests_per_second = 2") as ours:
        with OtelCollector(exporter(over, getattr(ours, over))) as theirs:
            for _ in range(6):
                send(theirs, spans_request("generate", padding=50_000))
            wait_for(lambda: ours.api("status")["stored"]["spans"] == 6)
        assert ours.metric("tensortap_receive_requests_total", outcome="rate_limited") > 0


@both_transports
def test_before_us_it_sends_our_token_over_tls(over, tmp_path):
    made = Certificates(tmp_path)
    env = made.server_environment() | {
        "TENSORTAP_INGEST_TOKEN": "ingest-secret",
        "TENSORTAP_READ_TOKEN": "read-secret",
    }
    with running_collector(env=env, token="read-secret", tls=made.client_context()) as ours:
        options = {
            "endpoint": ours.grpc if over == "grpc" else ours.url,
            "tls": {"ca_file": made.ca},
            "headers": {"authorization": "Bearer ingest-secret"},
        }
        with OtelCollector({f"otlp_{over}": options}) as theirs:
            send(theirs, spans_request("generate"))
            wait_for(lambda: ours.api("status")["stored"]["spans"] == 1)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_the_agents_large_requests_reach_it_and_one_over_its_limit_is_refused_for_size(
    sink, compression
):
    noise = random.Random(0).randbytes
    with OtelCollector(exporter("grpc", sink.endpoint)) as theirs:
        client = Client(replace(read_destination("logs", theirs.grpc), gzip=compression == "gzip"))
        outcomes = [
            client.send(logs_request(noise(size).hex()).SerializeToString())
            for size in (1 << 20, 3 << 20, 1 << 20, 1 << 20)
        ]
        client.close()
        sink.wait_for(lambda: len(sink.logs) == 3)
    assert outcomes.pop(1).objection is Objection.SIZE
    assert outcomes == [Accepted()] * 3


@both_transports
def test_the_agent_delivers_each_span_once_over_its_restart(sink, over, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc" if over == "grpc" else "http/protobuf")
    with OtelCollector(exporter("grpc", sink.endpoint)) as theirs:
        with worker(f"http://{getattr(theirs, over)}"):
            answer(range(10))
            assert tap.flush(timeout=30)
            theirs.stop()
            answer(range(10, 20))
            assert not tap.flush(timeout=0.5)
            theirs.start()
        theirs.stop()
    assert Counter(span.name for span in sink.spans) == {
        "generate": 20,
        "prefill": 20,
        "decode": 20,
    }


@pytest.mark.parametrize("compression", ["none", "gzip"])
@both_transports
def test_after_us_it_gets_everything_intact_over_its_restart(sink, over, compression):
    sent = [spans_request(f"span {n}") for n in range(10)]
    with OtelCollector(exporter("grpc", sink.endpoint), batch=SMALL_BATCHES) as theirs:
        endpoint = f"{over}://{getattr(theirs, over)}"
        config = f'[[export]]\nendpoint = "{endpoint}"\ncompression = "{compression}"'
        with running_collector(config=config) as ours:
            send(ours, logs_request("naïve 🙂"), signal=Signal.LOGS)
            assert settled(ours) == {"exported": 1}
            theirs.stop()
            for request in sent:
                send(ours, request)
            wait_for(lambda: ours.metric("tensortap_export_retries_total"))
            theirs.start()
            assert settled(ours) == {"exported": 11}
        theirs.stop()
    for span in sink.spans:
        span.ClearField("status")  # it adds an empty one
    assert sorted(sink.spans, key=lambda span: span.name) == [spans_of(each)[0] for each in sent]
    assert [value(log.body) for log in sink.logs] == ["naïve 🙂"]


@pytest.mark.parametrize("compression", ["none", "gzip"])
@both_transports
def test_after_us_a_request_over_its_limit_is_halved_until_it_fits(sink, over, compression):
    limits = {"grpc": {"max_recv_msg_size_mib": 1}, "http": {"max_request_body_size": 1 << 20}}
    with OtelCollector(exporter("grpc", sink.endpoint), receiving=limits) as theirs:
        endpoint = f"{over}://{getattr(theirs, over)}"
        config = f'[[export]]\nendpoint = "{endpoint}"\ncompression = "{compression}"'
        with running_collector(config=config) as ours:
            send(ours, logs_request(*["token " * 20_000] * 20), signal=Signal.LOGS)
            assert settled(ours) == {"exported": 20}
        sink.wait_for(lambda: len(sink.logs) == 20)


@both_transports
def test_after_us_its_full_queue_makes_us_wait_and_nothing_is_lost(sink, over):
    queue = {"sending_queue": {"queue_size": 1, "num_consumers": 1}, "timeout": "60s"}
    sink.stall()
    with OtelCollector(exporter("grpc", sink.endpoint, **queue)) as theirs:
        with running_collector("--export", f"{over}://{getattr(theirs, over)}") as ours:
            for _ in range(4):
                send(ours, spans_request("generate", padding=600_000))  # too large to be joined
            wait_for(lambda: ours.metric("tensortap_export_retries_total"))
            sink.accept()
            assert settled(ours) == {"exported": 4}
        theirs.stop()
    assert len({span.span_id for span in sink.spans}) == len(sink.spans) == 4
