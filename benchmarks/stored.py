"""Fills a collector's store through its OTLP port, as a fleet of 200 workers would."""

import collections
import itertools
import random
import struct
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import httpx
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, SeverityNumber
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span

from tensortap_proto import attributes as names

TRACE_SPANS = 32

_BATCH_SPANS = 512
_AT_ONCE = 4  # requests, so that this process, the collector and Redis do not wait for each other
_WORKERS, _SERVICES = 200, 4
_ISSUES_IN_A_BATCH = 10
_OCCURRENCES = 3  # of each issue, each on another worker
_TIME = struct.Struct("<Q").pack
_FRAME = '  File "/srv/engine/{0}.py", line 120, in {0}\n    output = self.layer(hidden, cache)\n'
_CALLERS = ("serve", "schedule", "step", "execute", "run_model", "forward", "attend")
_MESSAGES = (
    "probability tensor contains either inf, nan or an element below 0 in {}",
    "mat1 and mat2 shapes cannot be multiplied (8x4096 and 1024x4096) in {}",
    "Expected all tensors to be on the same device, but {} found cuda:0 and cpu",
    "the block table of {} has no free slot",
)


@dataclass(frozen=True, slots=True)
class Contents:
    traces: list[str]
    issues: list[str]


def fill(client: httpx.Client, *, spans: int, issues: int) -> Contents:
    """Of the issues, a tenth are resolved and a hundredth muted."""
    chance, traces = random.Random(spans), list[str]()
    _send(client, "traces", _span_batches(spans, chance, traces))
    _send(client, "logs", _log_batches(issues, chance, traces))
    ids = list(_issue_ids(client))
    stored = client.get("/api/v1/status").raise_for_status().json()["held"]["spans"]
    if (stored, len(ids)) != (spans, issues):
        raise RuntimeError(f"the store holds {stored} spans and {len(ids)} issues")
    for n, issue in enumerate(chance.sample(ids, issues * 11 // 100)):
        status = "resolved" if n % 11 else "muted"
        client.post(f"/api/v1/issues/{issue}/status", json={"status": status}).raise_for_status()
    return Contents(traces, ids)


def _send(client: httpx.Client, signal: str, bodies: Iterable[bytes]) -> None:
    headers = {"content-type": "application/x-protobuf"}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        sent: collections.deque[Future[httpx.Response]] = collections.deque()
        for body in bodies:
            sent.append(pool.submit(client.post, f"/v1/{signal}", content=body, headers=headers))
            if len(sent) > _AT_ONCE:
                sent.popleft().result().raise_for_status()
        for answer in sent:
            answer.result().raise_for_status()


def _issue_ids(client: httpx.Client) -> Iterator[str]:
    query = {"limit": "500"}
    while True:
        page = client.get("/api/v1/issues", params=query).raise_for_status().json()
        yield from (issue["id"] for issue in page["issues"])
        if not page["next_cursor"]:
            return
        query["cursor"] = page["next_cursor"]


def _pairs(attributes: dict[str, str]) -> list[KeyValue]:
    return [KeyValue(key=k, value=AnyValue(string_value=v)) for k, v in attributes.items()]


def _resource(worker: int) -> Resource:
    described = {
        names.SERVICE_NAME: f"service-{worker % _SERVICES}",
        names.SERVICE_INSTANCE_ID: f"worker-{worker}",
        names.HOST_NAME: f"node-{worker // 8}",
        names.GPU_ID: f"GPU-{worker:08x}",
        names.RANK: str(worker % 8),
    }
    return Resource(attributes=_pairs(described))


def _span_batches(count: int, chance: random.Random, traces: list[str]) -> Iterator[bytes]:
    """Appends each trace's id to `traces`."""
    # Setting the fields of each span would take longer than the collector takes to store it.
    templates = [_trace_template(first) for first in range(0, _BATCH_SPANS, TRACE_SPANS)]
    for batch, sent in enumerate(range(0, count, _BATCH_SPANS)):
        request = ExportTraceServiceRequest()
        scope = request.resource_spans.add(resource=_resource(batch % _WORKERS)).scope_spans.add()
        for template in templates[: (count - sent) // TRACE_SPANS]:
            trace, root, now = chance.randbytes(16), chance.randbytes(8), time.time_ns()
            traces.append(trace.hex())
            fields = [trace, root, _TIME(now), _TIME(now + 1000 * TRACE_SPANS)]
            for start in range(now + 1000, now + 1000 * TRACE_SPANS, 1000):
                fields += (trace, chance.randbytes(8), root, _TIME(start), _TIME(start + 1000))
            scope.MergeFromString(template % tuple(fields))
        yield request.SerializeToString()


def _trace_template(first: int) -> bytes:
    """A scope's encoded spans, with %b for each of their ids and times. The first is the root."""
    shared = {names.MODEL_NAME: "llm", names.MODEL_VERSION: "7", "phase": "decode", "dtype": "bf16"}
    blank = b"?" * 8
    spans = [
        Span(
            trace_id=blank * 2,
            span_id=blank,
            parent_span_id=blank if n else b"",
            name=f"op{(first + n) % 20}",
            start_time_unix_nano=int.from_bytes(blank),
            end_time_unix_nano=int.from_bytes(blank),
            attributes=_pairs({**shared, "layer": f"h.{n}"}),
        )
        for n in range(TRACE_SPANS)
    ]
    encoded = ScopeSpans(spans=spans).SerializeToString().replace(b"%", b"%%")
    return encoded.replace(blank * 2, b"%b").replace(blank, b"%b")


def _log_batches(issues: int, chance: random.Random, traces: list[str]) -> Iterator[bytes]:
    """Each error comes after two info records of its trace."""
    # Letters, because grouping takes a number for a value that varies within one issue.
    functions = ["fused_" + "".join(each) for each in itertools.product("klmnpqrstv", repeat=5)]
    firsts = range(0, issues, _ISSUES_IN_A_BATCH)
    for turn, (batch, first) in itertools.product(range(_OCCURRENCES), enumerate(firsts)):
        request = ExportLogsServiceRequest()
        owner = request.resource_logs.add(resource=_resource((batch + turn * _SERVICES) % _WORKERS))
        records = owner.scope_logs.add().log_records
        for function in functions[first : first + _ISSUES_IN_A_BATCH]:
            trace = bytes.fromhex(chance.choice(traces))
            records.extend(_record(text, trace) for text in ("request admitted", "prefill done"))
            records.append(_error(function, _MESSAGES[batch // 7 % len(_MESSAGES)], trace))
        yield request.SerializeToString()


def _record(text: str, trace: bytes) -> LogRecord:
    return LogRecord(
        time_unix_nano=time.time_ns(),
        severity_number=SeverityNumber.SEVERITY_NUMBER_INFO,
        body=AnyValue(string_value=text),
        trace_id=trace,
    )


def _error(function: str, template: str, trace: bytes) -> LogRecord:
    message = template.format(function)
    frames = "".join(map(_FRAME.format, (*_CALLERS, function)))
    record = _record("the step failed", trace)
    record.severity_number = SeverityNumber.SEVERITY_NUMBER_ERROR
    described = {
        names.EXCEPTION_TYPE: "RuntimeError",
        names.EXCEPTION_MESSAGE: message,
        names.EXCEPTION_STACKTRACE: (
            f"Traceback (most recent call last):\n{frames}RuntimeError: {message}\n"
        ),
        names.REQUEST_ID: f"request-{trace.hex()[:12]}",
    }
    record.attributes.extend(_pairs(described))
    return record
