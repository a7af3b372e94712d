"""Other people's OTLP senders and receivers understand ours, and ours understand theirs."""

import json
import random
import time
from dataclasses import replace

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.grpc import log_exporter as grpc_logs
from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as grpc_metrics
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_traces
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http import log_exporter as http_logs
from opentelemetry.exporter.otlp.proto.http import metric_exporter as http_metrics
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_traces
from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import tensortap as tap
from tensortap._delivery.destination import read_destination
from tensortap._delivery.transport import Client
from tensortap_collector.otlp.batch import Signal
from tensortap_collector.otlp.json import from_json
from tensortap_proto.otlp import Accepted, Objection
from tests.support.collector import running_collector
from tests.support.otlp_client import logs_request, send, spans_of
from tests.support.otlp_sink import attributes, value
from tests.support.rotel import running_rotel

ATTRIBUTES = {
    "prompt": "naïve 🙂",
    "tokens": 2**53 + 1,
    "top_p": 0.95,
    "hit": True,
    "shape": [2, 8],
}
RESOURCE = {"service.name": "stock", "service.instance.id": "w0"}

both_transports = pytest.mark.parametrize("over", ["grpc", "http"])


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


def stock_exporters(collector, over):
    if over == "grpc":
        options = {"endpoint": f"http://{collector.grpc}", "compression": grpc.Compression.Gzip}
        return (
            grpc_traces.OTLPSpanExporter(**options),
            grpc_logs.OTLPLogExporter(**options),
            grpc_metrics.OTLPMetricExporter(**options),
        )
    return (
        http_traces.OTLPSpanExporter(f"{collector.url}/v1/traces", compression=Compression.Gzip),
        http_logs.OTLPLogExporter(f"{collector.url}/v1/logs"),
        http_metrics.OTLPMetricExporter(f"{collector.url}/v1/metrics"),
    )


def stock_trace(*exporters):
    """Record a parent and a child with the stock SDK, and return them as it encodes them."""
    provider, memory = TracerProvider(resource=Resource(RESOURCE)), InMemorySpanExporter()
    for exporter in (memory, *exporters):
        provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("interop")
    with (
        tracer.start_as_current_span("generate", kind=trace.SpanKind.SERVER) as parent,
        tracer.start_as_current_span("prefill", attributes=ATTRIBUTES) as child,
    ):
        child.add_event("first token", {"index": 0})
        child.add_link(parent.get_span_context())
    provider.shutdown()
    return encode_spans(memory.get_finished_spans())


def by_name(spans):
    return sorted(spans, key=lambda span: span.name)


@both_transports
def test_the_stock_sdks_spans_reach_our_collector_intact(collector, over):
    sent = spans_of(stock_trace(stock_exporters(collector, over)[0]))
    document = collector.api(f"traces/{sent[0].trace_id.hex()}")
    stored = from_json(json.dumps(document).encode(), Signal.TRACES.request_type)

    parent, child = by_name(spans_of(stored))
    assert [parent, child] == by_name(sent)
    assert (child.parent_span_id, attributes(child)) == (parent.span_id, ATTRIBUTES)
    assert all(attributes(group.resource) == RESOURCE for group in stored.resource_spans)


@both_transports
def test_the_stock_sdks_logs_and_metrics_reach_our_collector(collector, over):
    _, log_exporter, metric_exporter = stock_exporters(collector, over)
    logs = LoggerProvider(resource=Resource({"service.name": f"stock-{over}"}))
    logs.add_log_record_processor(SimpleLogRecordProcessor(log_exporter))
    logs.get_logger("interop").emit(body="CUDA out of memory", severity_number=SeverityNumber.ERROR)
    logs.shutdown()
    (issue,) = collector.api("issues", service=f"stock-{over}")["issues"]
    assert "CUDA out of memory" in issue["title"]

    before = collector.metric("tensortap_receive_items_total", signal="metrics")
    metrics = MeterProvider([PeriodicExportingMetricReader(metric_exporter)])
    metrics.get_meter("interop").create_counter("tokens").add(7)
    metrics.shutdown()
    assert collector.metric("tensortap_receive_items_total", signal="metrics") == before + 1


def test_our_agents_spans_and_logs_pass_through_rotel_intact(sink):
    with running_rotel(sink.endpoint) as rotel:
        tap.init(service="llm", endpoint=rotel.grpc)
        try:
            before = time.time_ns()
            with tap.event("session", "generate"), tap.event("op", "prefill", **ATTRIBUTES):
                _, trace_id, span_id, _ = tap.traceparent().split("-")
                tap.logger("scheduler").warning("queue at %d", 90)
            after = time.time_ns()
            assert tap.flush(timeout=20)
        finally:
            tap.shutdown()
        sink.wait_for(lambda: len(sink.spans) == 2 and sink.logs)

    parent, child, (log,) = sink.span("generate"), sink.span("prefill"), sink.logs
    assert (child.trace_id.hex(), child.span_id.hex()) == (trace_id, span_id)
    assert (parent.trace_id, parent.span_id) == (child.trace_id, child.parent_span_id)
    assert parent.parent_span_id == b""
    assert attributes(child).items() >= ATTRIBUTES.items()
    assert (log.trace_id, log.span_id) == (child.trace_id, child.span_id)
    assert (value(log.body), log.severity_number) == ("queue at 90", 13)
    times = [
        *(before, parent.start_time_unix_nano, child.start_time_unix_nano, log.time_unix_nano),
        *(child.end_time_unix_nano, parent.end_time_unix_nano, after),
    ]
    assert times == sorted(times)
    assert {resource["service.name"] for resource in sink.resources} == {"llm"}


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_large_requests_reach_rotel_and_one_over_its_limit_is_refused_for_size(sink, compression):
    noise = random.Random(0).randbytes
    with running_rotel(sink.endpoint) as rotel:
        to = replace(read_destination("logs", rotel.grpc), gzip=compression == "gzip")
        client = Client(to)
        outcomes = [
            client.send(logs_request(noise(size).hex()).SerializeToString())
            for size in (1 << 20, 5 << 20, 1 << 20, 1 << 20)
        ]
        client.close()
    assert outcomes.pop(1).objection is Objection.SIZE
    assert outcomes == [Accepted()] * 3


@both_transports
def test_our_collectors_export_passes_through_rotel_intact(sink, over):
    traces, logs = stock_trace(), logs_request("queue at 90")
    (log,) = logs.resource_logs[0].scope_logs[0].log_records
    log.trace_id, log.span_id = spans_of(traces)[0].trace_id, spans_of(traces)[0].span_id
    with running_rotel(sink.endpoint) as rotel:
        config = f'[[export]]\nendpoint = "{over}://{getattr(rotel, over)}"\ncompression = "gzip"'
        with running_collector(config=config) as collector:
            assert send(collector, traces).status == grpc.StatusCode.OK
            assert send(collector, logs, signal=Signal.LOGS).status == grpc.StatusCode.OK
            sink.wait_for(lambda: len(sink.spans) == 2 and sink.logs)

    assert by_name(sink.spans) == by_name(spans_of(traces))
    assert sink.logs == [log]
    assert RESOURCE in sink.resources
