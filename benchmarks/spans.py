"""Worker CPU per delivered span, beside the stock OpenTelemetry SDK: `python -m benchmarks.spans`.

Each library has a worker process, which records spans and flushes them over gRPC. The two take
short turns, so that a noisy machine slows both alike. The cost is the CPU time of all a worker's
threads, so it covers recording, encoding and sending. The run fails unless each span arrived
exactly once. A span that names a request also has the agent keep and send a record of that request,
which counts towards its cost, and must arrive too. Each of our spans also has its category as one
more attribute. The SDK is spared both.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.receiver import Receiver
from benchmarks.report import Result
from benchmarks.turns import Flush, Turn, cpu_per_record, main
from tensortap_proto import attributes as names

CHILDREN = 7  # of each root in the "nested" workload
# Spans in a turn: whole batches, and roughly equal times.
TURN = {"tensortap": 16384, "stock": 1024}
JOBS = itertools.count()
ID = "cmpl-5f3a9c41d7"  # With its number, a request's id is about as long as one of vLLM's.
TOKENS = 2048

Record = Callable[[int], None]


@dataclass(frozen=True)
class Workload:
    description: str
    target: float | None = None


WORKLOADS = {
    "nested": Workload("span, 3 repeating attributes, 8 to a trace", 22),
    "roots": Workload("span, 3 repeating attributes, 1 to a trace", 22),
    "unique": Workload("span, 3 repeating attributes and a unique one"),
    "requests": Workload("span, its own request id and a number", 12),
}


def _tensortap(endpoint: str) -> tuple[dict[str, Record], Flush]:
    import tensortap as tap

    tap.init(service="benchmark", endpoint=endpoint)

    def nested(spans: int) -> None:
        for _ in range(spans // (CHILDREN + 1)):
            with tap.event("session", "generate", model="gpt2", batch=8, cached=True):
                for layer in range(CHILDREN):
                    with tap.event("op", "attention", model="gpt2", layer=layer, cached=True):
                        pass

    def roots(spans: int) -> None:
        for _ in range(spans):
            with tap.event("op", "decode", model="gpt2", batch=8, cached=True):
                pass

    def unique(spans: int) -> None:
        for n in itertools.islice(JOBS, spans):
            with tap.event("op", "decode", model="gpt2", batch=8, cached=True, job=f"job-{n}"):
                pass

    def requests(spans: int) -> None:
        for n in itertools.islice(JOBS, spans):
            with tap.event("session", "generate", request_id=f"{ID}{n}", tokens=n % TOKENS):
                pass

    workloads = {"nested": nested, "roots": roots, "unique": unique, "requests": requests}
    return dict(workloads), lambda: tap.flush(60)


def _stock(endpoint: str) -> tuple[dict[str, Record], Flush]:
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    exporter = OTLPSpanExporter(f"http://{endpoint}")
    provider.add_span_processor(BatchSpanProcessor(exporter))
    span = provider.get_tracer("benchmark").start_as_current_span
    same: dict[str, Any] = {"model": "gpt2", "batch": 8, "cached": True}

    def nested(spans: int) -> None:
        for _ in range(spans // (CHILDREN + 1)):
            with span("generate", attributes=same):
                for layer in range(CHILDREN):
                    own: dict[str, Any] = {"model": "gpt2", "layer": layer, "cached": True}
                    with span("attention", attributes=own):
                        pass

    def roots(spans: int) -> None:
        for _ in range(spans):
            with span("decode", attributes=same):
                pass

    def unique(spans: int) -> None:
        for n in itertools.islice(JOBS, spans):
            with span("decode", attributes={**same, "job": f"job-{n}"}):
                pass

    def requests(spans: int) -> None:
        for n in itertools.islice(JOBS, spans):
            with span("generate", attributes={"request_id": f"{ID}{n}", "tokens": n % TOKENS}):
                pass

    workloads = {"nested": nested, "roots": roots, "unique": unique, "requests": requests}
    return dict(workloads), provider.force_flush


def _start_worker(library: str, workload: str, endpoint: str) -> Turn:
    workloads, flush = {"tensortap": _tensortap, "stock": _stock}[library](endpoint)

    def take_turn() -> None:
        workloads[workload](TURN[library])
        flush()

    return take_turn


def _ids(receiver: Receiver) -> list[bytes]:
    ids, named, recorded = [], [], []
    for span in receiver.spans():
        attributes = {pair.key: pair.value for pair in span.attributes}
        if span.name == names.REQUESTS_SPAN:
            recorded += [
                one.string_value for one in attributes[names.REQUESTS_IDS].array_value.values
            ]
            continue
        ids.append(span.span_id)
        if names.REQUEST_ID in attributes:
            named.append(attributes[names.REQUEST_ID].string_value)
    if set(named) != set(recorded):
        raise RuntimeError(f"{len(recorded)} request records arrived, for {len(named)} requests")
    return ids


def run(*, turns: int = 80) -> Iterator[Result]:
    for name, workload in WORKLOADS.items():
        cost = cpu_per_record("benchmarks.spans", name, TURN, turns, _ids)
        ours, stock = cost["tensortap"], cost["stock"]
        yield Result(workload.description, "µs", ours, "OpenTelemetry SDK", stock, workload.target)


if __name__ == "__main__":
    main(__doc__, run, _start_worker)
