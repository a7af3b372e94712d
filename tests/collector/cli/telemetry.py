"""What the commands' tests put in a collector, as OTLP JSON."""

import time

from tensortap_proto import attributes as names

NOW = time.time_ns() - 60 * 10**9
MS = 10**6
TRACE, LOOP_TRACE, HOSTILE_TRACE = "a1" * 16, "b2" * 16, "c3" * 16
LAYER = "language_model.model.layers.31.block_sparse_moe.shared-experts.gate_up_proj.base_layer"
HOSTILE = "[bold red]hi[/nope] :smile: \x1b]0;owned\x07\x1b[2J\x9b31m\r\u200f\u202eend"
NOISE = 1200


def attributes(values):
    def encode(value):
        if isinstance(value, list):
            return {"arrayValue": {"values": [encode(item) for item in value]}}
        return {{str: "stringValue", int: "intValue", float: "doubleValue"}[type(value)]: value}

    return [{"key": key, "value": encode(value)} for key, value in values.items()]


def span(name, number, *, parent=None, start=0, ms=1, trace=TRACE, values=None, **fields):
    return {
        "name": name,
        "traceId": trace,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "startTimeUnixNano": NOW + start * MS,
        "endTimeUnixNano": NOW + (start + ms) * MS,
        "attributes": attributes(values or {}),
        **fields,
    }


def event(name, values):
    return {"name": name, "timeUnixNano": NOW, "attributes": attributes(values)}


def tensor(name, **statistics):
    values = {names.TENSOR_STATISTICS[key]: value for key, value in statistics.items()}
    return event(name, {names.TENSOR_NAME: name, **values})


def exception(kind, message, stack):
    keys = (names.EXCEPTION_TYPE, names.EXCEPTION_MESSAGE, names.EXCEPTION_STACKTRACE)
    return event("exception", dict(zip(keys, (kind, message, stack), strict=True)))


def record(message, *, at=0, severity=9):
    body = {"stringValue": message}
    return {"timeUnixNano": NOW + at * MS, "severityNumber": severity, "body": body}


def send(collector, service, worker, *, spans=(), logs=()):
    identity = {names.SERVICE_NAME: service, names.SERVICE_INSTANCE_ID: worker}
    resource = {"resource": {"attributes": attributes(identity)}}
    if spans:
        body = {"resourceSpans": [{**resource, "scopeSpans": [{"spans": spans}]}]}
        collector.client.post("/v1/traces", json=body).raise_for_status()
    if logs:
        body = {"resourceLogs": [{**resource, "scopeLogs": [{"logRecords": logs}]}]}
        collector.client.post("/v1/logs", json=body).raise_for_status()


def fill(collector):
    model = {names.MODEL_NAME: "moe", names.MODEL_VERSION: "7"}
    anomaly = {
        names.ANOMALY_KIND: "nan",
        names.ANOMALY_TENSOR: LAYER,
        names.ANOMALY_BLOCK: "language_model.model.layers.31",
        names.ANOMALY_REQUEST_IDS: ["r-41"],
    }
    stack = 'Traceback (most recent call last):\n  File "serve.py", line 9\nKeyError: no adapter'
    request = [
        span("request", 1, ms=1500, values={names.REQUEST_ID: "r-41"}),
        span("decode", 3, parent=1, start=20, ms=900),
        span(
            "tokenize",
            2,
            parent=1,
            start=1,
            ms=12,
            events=[exception("KeyError", "no adapter", stack)],
        ),
        span(
            names.TENSOR_STATS_SPAN,
            4,
            parent=3,
            start=30,
            values=model | anomaly,
            status={"code": 2, "message": f"NaN in {LAYER}"},
            events=[tensor("embed", min=-1.5, max=2.5), tensor(LAYER, nan=3072)],
        ),
    ]
    send(
        collector,
        "llm",
        "w1",
        spans=request,
        logs=[record("first"), record("second", at=1, severity=13)],
    )
    for window, (worker, top) in enumerate([("w1", 1.0), ("w1", 64.0), ("w2", 3.0)], start=1):
        summary = span(
            names.TENSOR_STATS_SPAN,
            window,
            trace=f"{window:032x}",
            start=window * 10_000,
            values=model | {names.STEPS: 100 * window},
            events=[tensor(name, max=top, absmax=top) for name in ("embed", LAYER, "a_head")],
        )
        send(collector, "llm", worker, spans=[summary])

    tangle = [(1, 2), (2, 1), (3, 99), (4, 4)]
    spans = [span(f"knot{n}", n, parent=parent, trace=LOOP_TRACE) for n, parent in tangle]
    send(
        collector,
        "noise",
        "w3",
        spans=spans,
        logs=[record(f"line {n}", at=n) for n in range(NOISE)],
    )

    spans = [
        span(HOSTILE, 1, trace=HOSTILE_TRACE, events=[exception("Bad", HOSTILE, HOSTILE)]),
        span(
            names.TENSOR_STATS_SPAN,
            2,
            trace=HOSTILE_TRACE,
            values={names.MODEL_NAME: HOSTILE},
            events=[tensor(HOSTILE, max=1.0)],
        ),
    ]
    send(collector, "hostile", HOSTILE, spans=spans, logs=[record(HOSTILE)])
