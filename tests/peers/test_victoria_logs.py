"""VictoriaLogs as the store for our logs, set up as docs/deploying.md shows."""

import math

import pytest

import tensortap as tap
from tensortap_collector.otlp.batch import Signal
from tests.peers.servers import VictoriaLogs, settled
from tests.support.collector import running_collector, wait_for
from tests.support.otlp_client import logs_request, send, spans_request


@pytest.fixture
def store():
    with VictoriaLogs() as server:
        yield server


OPTIONS = 'signals = ["logs"]\nheaders = { VL-Stream-Fields = "service.name" }'


def exporting_to(store, options=OPTIONS):
    return running_collector(config=f'[[export]]\nendpoint = "{store.endpoint}"\n{options}')


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_workers_logs_are_found_by_request_severity_and_trace(store, compression):
    with exporting_to(store, f'{OPTIONS}\ncompression = "{compression}"') as collector:
        tap.init(service="llm", endpoint=collector.grpc)
        with tap.event("session", "generate", request_id="r1"):
            trace_id = tap.traceparent().split("-")[1]
            tap.logger("Cache").warning("naïve 🙂 at %d", 90, loss=math.nan, shape=[2, 8])
        with tap.event("session", "generate", request_id="r2"):
            try:
                raise KeyError("adapter")
            except KeyError as error:
                tap.capture_exception(error)
        assert tap.shutdown(timeout=30)
        assert settled(collector) == {"exported": collector.api("status")["stored"]["logs"]}

    (warning,) = store.query("service.name:=llm tensortap.request.id:=r1")
    assert (warning["_msg"], warning["loss"], warning["shape"]) == (
        "naïve 🙂 at 90",
        "NaN",
        "[2,8]",
    )
    assert warning["_stream"] == '{service.name="llm"}'
    assert store.query(f"trace_id:={trace_id}") == [warning]
    (error,) = store.query("service.name:=llm severity_number:>=17")
    assert (error["tensortap.request.id"], error["exception.type"]) == ("r2", "KeyError")
    assert 'raise KeyError("adapter")' in error["exception.stacktrace"]


def test_it_gets_each_record_once_over_its_restart(store):
    lines = [f"line {n:04}" for n in range(5000)]
    with exporting_to(store) as collector:
        send(collector, logs_request(*lines[:100]), signal=Signal.LOGS)
        assert settled(collector) == {"exported": 100}
        store.stop()
        send(collector, logs_request(*lines[100:]), signal=Signal.LOGS)
        wait_for(lambda: collector.metric("tensortap_export_retries_total"))
        store.start()
        assert settled(collector) == {"exported": 5000}
    assert sorted(record["_msg"] for record in store.query("line")) == lines


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_request_over_its_limit_is_halved_until_it_fits(compression):
    with (
        VictoriaLogs("-opentelemetry.maxRequestSize=100KB") as store,
        exporting_to(store, f'compression = "{compression}"') as collector,
    ):
        send(collector, logs_request(*["token " * 5000] * 20), signal=Signal.LOGS)
        assert settled(collector) == {"exported": 20}
        assert len(store.query("token")) == 20


def test_it_acknowledges_and_drops_a_record_that_is_older_than_its_retention(store):
    request = logs_request("line of last month", "line of today")
    request.resource_logs[0].scope_logs[0].log_records[0].time_unix_nano -= 30 * 86400 * 10**9
    with exporting_to(store) as collector:
        send(collector, request, signal=Signal.LOGS)
        assert settled(collector) == {"exported": 2}
    assert [record["_msg"] for record in store.query("line")] == ["line of today"]


def test_spans_that_it_has_no_use_for_are_parked_with_advice_and_do_not_hold_up_logs(store):
    with exporting_to(store, "") as collector:
        send(collector, spans_request("generate"))
        send(collector, logs_request("queue at 90"), signal=Signal.LOGS)
        assert settled(collector) == {"exported": 1, "parked": 1}
        assert "set the destination's `signals`" in collector.output()
    assert len(store.query("queue")) == 1
