"""OTLP requests as a fleet of 50 workers would send them. No two are alike."""

import random
import time
from collections.abc import Iterator

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_ERROR
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_proto import attributes as names

SPANS_A_TRACE = 32
_LAYERS = [
    Span(attributes=[KeyValue(key="layer", value=AnyValue(int_value=layer))]).SerializeToString()
    for layer in range(SPANS_A_TRACE)
]
_MESSAGES = (
    "CUDA out of memory. Tried to allocate {} MiB",
    "request timed out after {} ms",
    "prompt of {} tokens is longer than the context",
    "KV cache block {} is already free",
    "NCCL watchdog: collective {} did not finish",
)


def spans(count: int, rng: random.Random, *, failed: float = 0) -> bytes:
    """20 names, 5 attributes, random ids and times. A trace's spans are its first's children."""
    request = ExportTraceServiceRequest()
    add = request.resource_spans.add(resource=_worker(rng)).scope_spans.add().spans.add
    clock = time.time_ns()
    for number in range(count):
        if (place := number % SPANS_A_TRACE) == 0:
            shared = Span(
                trace_id=rng.randbytes(16),
                kind=Span.SPAN_KIND_INTERNAL,
                attributes=_of_request(rng),
            )
            encoded = shared.SerializeToString()
        took = int(rng.lognormvariate(12, 1.5))
        span = add()
        # Merged from bytes, since building each attribute would take most of a benchmark's time.
        span.MergeFromString(encoded + _LAYERS[place])
        span.span_id, span.name = rng.randbytes(8), f"op{rng.randrange(20)}"
        span.start_time_unix_nano, span.end_time_unix_nano = clock, clock + took
        if failed and rng.random() < failed:
            span.status.code, span.status.message = span.status.STATUS_CODE_ERROR, _message(rng)
        if place == 0:
            encoded += Span(parent_span_id=span.span_id).SerializeToString()
        clock += took + rng.getrandbits(14)
    return request.SerializeToString()


def error_logs(count: int, rng: random.Random) -> bytes:
    """5 kinds of error with varying numbers, each record in a request and trace of its own."""
    request = ExportLogsServiceRequest()
    add = request.resource_logs.add(resource=_worker(rng)).scope_logs.add().log_records.add
    now = time.time_ns()
    for number in range(count):
        add(
            time_unix_nano=now + 1000 * number,
            severity_number=SEVERITY_NUMBER_ERROR,
            trace_id=rng.randbytes(16),
            span_id=rng.randbytes(8),
            body=AnyValue(string_value=_message(rng)),
            attributes=[*_of_request(rng), *_pairs({"layer": number % 32})],
        )
    return request.SerializeToString()


def _message(rng: random.Random) -> str:
    return rng.choice(_MESSAGES).format(rng.randrange(100_000))


def _of_request(rng: random.Random) -> Iterator[KeyValue]:
    return _pairs(
        {
            names.CATEGORY: "op",
            names.MODEL_NAME: "llm",
            names.REQUEST_ID: f"r-{rng.getrandbits(32):08x}",
            "batch": rng.randrange(1, 65),
        }
    )


def _worker(rng: random.Random) -> Resource:
    number = rng.randrange(50)
    attributes: dict[str, str | int] = {
        names.SERVICE_NAME: "llm",
        names.SERVICE_INSTANCE_ID: f"worker-{number}",
        names.HOST_NAME: f"node-{number // 8}",
        names.RANK: number % 8,
    }
    return Resource(attributes=_pairs(attributes))


def _pairs(attributes: dict[str, str | int]) -> Iterator[KeyValue]:
    for key, value in attributes.items():
        typed = (
            AnyValue(int_value=value) if isinstance(value, int) else AnyValue(string_value=value)
        )
        yield KeyValue(key=key, value=typed)
