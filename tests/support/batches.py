"""Builds OTLP batches, and opens a store with its API, for tests of the collector's data side."""

import contextlib
import itertools
import random
import time

import httpx
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from starlette.applications import Starlette

from tensortap_collector.analyze import analyze
from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_collector.query import routes
from tensortap_collector.store import Retention, Store
from tensortap_proto import attributes as names
from tensortap_proto.request_records import NO_QUALITY, NO_USAGE, ROW

SECOND = 10**9
START = 1_750_000_000 * SECOND  # 2025-06-15T15:06:40Z

_ids = itertools.count(1)


def value(plain):
    if isinstance(plain, list):
        return AnyValue(array_value=ArrayValue(values=map(value, plain)))
    field = {str: "string", bool: "bool", int: "int", float: "double", bytes: "bytes"}[type(plain)]
    return AnyValue(**{f"{field}_value": plain})


def pairs(attributes):
    return [KeyValue(key=key, value=value(plain)) for key, plain in (attributes or {}).items()]


def trace_id(number):
    return number.to_bytes(16)


def span(name="step", *, trace=1, parent=None, at=START, attributes=None, **fields):
    return Span(
        name=name,
        trace_id=trace_id(trace),
        span_id=next(_ids).to_bytes(8),
        parent_span_id=parent.span_id if parent else b"",
        start_time_unix_nano=max(at - SECOND, 0),
        end_time_unix_nano=at,
        attributes=pairs(attributes),
        **fields,
    )


def exception(message="boom", error_type="ValueError", attributes=None):
    described = {names.EXCEPTION_TYPE: error_type, names.EXCEPTION_MESSAGE: message}
    return Span.Event(name="exception", attributes=pairs(described | (attributes or {})))


def tensor(name, *, typical_rms=None, **statistics):
    described = {names.TENSOR_NAME: name, names.TENSOR_DTYPE: "float32", names.TENSOR_SHAPE: [1, 8]}
    measured = {names.TENSOR_STATISTICS[key]: figure for key, figure in statistics.items()}
    if typical_rms is not None:
        measured[names.TENSOR_TYPICAL_RMS] = float(typical_rms)
    return Span.Event(name=name, attributes=pairs(described | measured))


def window(*tensors, model="gpt2", version="1", at=START, step_kind=None):
    attributes = {names.MODEL_NAME: model, names.MODEL_VERSION: version, names.STEPS: 7}
    if step_kind:
        attributes[names.STEP_KIND] = step_kind
    return span(names.TENSOR_STATS_SPAN, at=at, attributes=attributes, events=tensors)


def anomaly(name, *, block="h.3", kind="nan", model="gpt2", at=START, attributes=None):
    described = {
        names.MODEL_NAME: model,
        names.MODEL_VERSION: "1",
        names.ANOMALY_KIND: kind,
        names.ANOMALY_TENSOR: name,
        names.ANOMALY_BLOCK: block,
    }
    return span(
        names.TENSOR_STATS_SPAN,
        at=at,
        attributes=described | (attributes or {}),
        events=[tensor("h.2", max=3.5, nan=0), tensor(name, max=float("inf"), nan=8)],
        status=Status(code=Status.STATUS_CODE_ERROR, message=f"{kind} in {name}"),
    )


def log(message="hello", *, severity=9, at=START, trace=None, attributes=None, **fields):
    return LogRecord(
        body=value(message),
        severity_number=severity,
        time_unix_nano=at,
        observed_time_unix_nano=at and START + next(_ids),  # makes each batch distinct
        trace_id=trace_id(trace) if trace else b"",
        attributes=pairs(attributes),
        **fields,
    )


def error(message="boom", **options):
    return log(message, severity=17, **options)


def request_row(request_id, start, end, *, sizes=(), trace=0, flags=0, usage=NO_USAGE, model=""):
    """For `request_summary`. `sizes` are those of its steps' batches."""
    steps = (len(sizes), sum(sizes), max(sizes, default=0))
    numbers = (start, end, trace_id(trace), *steps, *usage[:-1])
    return request_id, numbers, (usage.finish_reason, model), flags


def request_summary(*rows):
    """The span in which an agent sends its records of requests."""
    labels = list(dict.fromkeys(["", *(label for _, _, own, _ in rows for label in own)]))
    packed = (
        ROW.pack(*numbers, *map(labels.index, own), flags, *NO_QUALITY)
        for _, numbers, own, flags in rows
    )
    attributes = {
        names.REQUESTS_IDS: [row[0] for row in rows],
        names.REQUESTS_ROWS: b"".join(packed),
        names.REQUESTS_LABELS: labels[1:],
    }
    return span(names.REQUESTS_SPAN, trace=10**9 + next(_ids), attributes=attributes)


def bulky_span(size=5_000, **options):
    return span(attributes={"noise": random.Random(next(_ids)).randbytes(size)}, **options)


def batch(*records, service="llm", worker="w1", resource=None):
    described = {names.SERVICE_NAME: service, names.SERVICE_INSTANCE_ID: worker} | (resource or {})
    owner = {"attributes": pairs(described)}
    if isinstance(records[0], Span):
        signal, request = Signal.TRACES, Signal.TRACES.request_type()
        request.resource_spans.add(resource=owner).scope_spans.add(spans=records)
    else:
        signal, request = Signal.LOGS, Signal.LOGS.request_type()
        request.resource_logs.add(resource=owner).scope_logs.add(log_records=records)
    return Batch(signal, request.SerializeToString(), request)


def facts_of(sent):
    return analyze(sent, time.time_ns())


class OpenStore:
    """A `Store`, and a client of its JSON API in this process."""

    def __init__(self, store, http):
        self.store = store
        self.http = http

    async def add(self, sent):
        return await self.store.add(sent, facts_of(sent))

    async def send(self, *records, **origin):
        return await self.add(batch(*records, **origin))

    async def get(self, path, /, **parameters):
        response = await self.http.get(path, params=parameters)
        assert response.status_code == 200, response.text
        return response.json()

    async def set_status(self, issue_id, status):
        response = await self.http.post(f"issues/{issue_id}/status", json={"status": status})
        return response.raise_for_status().json()

    async def all(self, name, /, **parameters):
        """Every page of a list."""
        items = []
        while True:
            page = await self.get(name, **parameters)
            items += page[name]
            if not page["next_cursor"]:
                return items
            parameters["cursor"] = page["next_cursor"]


@contextlib.asynccontextmanager
async def opened(url, *destinations, **retention):
    store = await Store.open(url, retention=Retention(**retention), destinations=destinations)
    transport = httpx.ASGITransport(Starlette(routes=routes(store)))
    try:
        async with httpx.AsyncClient(transport=transport, base_url="http://test/api/v1") as http:
            yield OpenStore(store, http)
    finally:
        await store.close()
