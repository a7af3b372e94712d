"""Each parser as a function of any bytes, which may raise nothing but the parser's own error."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from tensortap._base.records import FullSpan
from tensortap._delivery.encode import Limits, SpanEncoder
from tensortap._delivery.spool import files
from tensortap.profiler.chrome_trace import ProfileError, parse_profile
from tensortap_collector.analyze import analyze, tracebacks
from tensortap_collector.analyze.grouping import cause_of
from tensortap_collector.otlp.batch import Batch, Request, Signal
from tensortap_collector.otlp.columns import has_plain_ids
from tensortap_collector.otlp.json import from_json, to_json
from tensortap_collector.receive import validate
from tensortap_collector.receive.admission import Malformed
from tensortap_collector.receive.validate import remove_invalid_ids
from tensortap_collector.store import Retention, ingest, scripts
from tensortap_collector.store.requests import RequestRecords
from tensortap_proto import attributes as names
from tensortap_proto.wire import halves

_DATA = Path(__file__).parents[1] / "tests" / "data"
_REQUESTS = RequestRecords([None], Retention())  # it only encodes, so needs no Redis
_FRAME_BREAK = b"<frame>"
_TRACEBACK = """\
Traceback (most recent call last):
  File "/app/model.py", line 7, in forward
    return self.fc(x)
RuntimeError: CUDA error: an illegal memory access was encountered

The above exception was the direct cause of the following exception:

  + Exception Group Traceback (most recent call last):
  |   File "/usr/lib/python3.11/asyncio/taskgroups.py", line 145, in __aexit__
  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)
"""
_MESSAGES = (
    _TRACEBACK,
    "java.lang.IllegalStateException: closed\n\tat com.app.Pool.take(Pool.java:41)",
    "TypeError: no\n    at async run (/app/node_modules/a/index.js:3:9)",
    "[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : Non-zero status code returned while running "
    "Gather node. Name:'/embed/Gather' Status Message: indices element out of data bounds, idx=9",
    "(Worker pid=12) ERROR 01-02 03:04:05 [core.py:9] ValueError('shape [2, 3] at 0x7f3a')",
    "[rank3]: NCCL error in: /src/a.cpp:19, unhandled system error. Tried to allocate 2.00 GiB",
)


@dataclass(frozen=True)
class Target:
    parse: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]


def _otlp(data: bytes) -> None:
    for signal in Signal:
        try:
            validate.check(data, signal.request_type)
            batch = Batch.decode(signal, data)
        except (Malformed, DecodeError):
            continue
        if signal is Signal.TRACES and has_plain_ids(batch.columns):
            _encode(batch)
        _take(signal, batch.request)


def _otlp_json(data: bytes) -> None:
    for signal in Signal:
        try:
            request = from_json(data, signal.request_type, keep_bad_ids=True)
        except ValueError:
            continue
        _take(signal, request)


def _take(signal: Signal, request: Request) -> None:
    """All that a collector does with a request before it calls Redis, and when it shows one."""
    remove_invalid_ids(signal, request)
    batch = Batch(signal, request.SerializeToString(), request)
    _encode(batch)
    json.dumps(to_json(request), allow_nan=False)


def _encode(batch: Batch) -> None:
    facts = analyze(batch, time.time_ns())
    encoded = ingest.encode(batch, facts, b"", _REQUESTS.encode(facts))
    scripts.pack(ingest.joined([encoded]))


def _traceback(data: bytes) -> None:
    text = data.decode(errors="ignore")
    tracebacks.chain_in(text)
    tracebacks.place(tracebacks.frames_in(text))


def _message(data: bytes) -> None:
    text = data.decode(errors="ignore")
    cause_of.__wrapped__("", text)
    cause_of.__wrapped__("RuntimeError", text[:100], text[100:])


def _profile(data: bytes) -> None:
    try:
        profile = parse_profile(data, max_spans=10)
    except ProfileError:
        return
    spans = [FullSpan(span.record, bytes(16), bytes(8), b"") for span in profile.tree(lambda: 1)]
    limits = Limits(count=128, length=512)
    SpanEncoder(limits, limits, lambda: None).encode(spans)


def _spool(data: bytes) -> None:
    # Also with checksums that hold, which a fuzzer would not find by itself.
    framed = files.MAGIC + b"".join(files.frame(part, 1) for part in data.split(_FRAME_BREAK))
    for content in (data, framed):
        batch, _ = files.parse(content)
        if batch:
            halves(batch.payload)


def _spool_files() -> list[bytes]:
    payloads = [request.SerializeToString() for request in _requests()]
    whole = [files.MAGIC + files.frame(payload, 1) for payload in payloads]
    return whole + [payload + _FRAME_BREAK + b"\x12\x02\x10\x11" for payload in payloads]


def _requests() -> list[Request]:
    values = {
        names.EXCEPTION_STACKTRACE: AnyValue(string_value=_TRACEBACK),
        names.ERROR_COUNT: AnyValue(int_value=3),
        names.ANOMALY_KIND: AnyValue(string_value="nan"),
        names.ANOMALY_LIMIT: AnyValue(double_value=1.5),
        names.REQUEST_ID: AnyValue(array_value={"values": [{"bytes_value": b"r1"}]}),
    }
    attributes = [KeyValue(key=key, value=value) for key, value in values.items()]
    record = {"trace_id": b"t" * 16, "span_id": b"s" * 8, "attributes": attributes}
    event = {"name": names.EXCEPTION_EVENT, "time_unix_nano": 10**18}
    spans = [
        {**record, "name": name, "status": {"code": 2}, "events": [event]}
        for name in ("op", names.TENSOR_STATS_SPAN, names.INVENTORY_SPAN)
    ]
    logs = [{**record, "severity_number": 17, "body": {"string_value": "failed"}}]
    metrics = [{"gauge": {"data_points": [{"as_double": 1.0, "exemplars": [{"span_id": b"s"}]}]}}]
    return [
        Signal.TRACES.request_type(resource_spans=[{"scope_spans": [{"spans": spans}]}]),
        Signal.LOGS.request_type(resource_logs=[{"scope_logs": [{"log_records": logs}]}]),
        Signal.METRICS.request_type(resource_metrics=[{"scope_metrics": [{"metrics": metrics}]}]),
    ]


def _texts() -> list[bytes]:
    return [message.encode() for message in _MESSAGES]


TARGETS = {
    "otlp": Target(_otlp, lambda: [request.SerializeToString() for request in _requests()]),
    "otlp_json": Target(_otlp_json, lambda: [json.dumps(to_json(r)).encode() for r in _requests()]),
    "traceback": Target(_traceback, _texts),
    "message": Target(_message, _texts),
    "spool": Target(_spool, _spool_files),
    "profile": Target(
        _profile, lambda: [(_DATA / f"{n}.json").read_bytes() for n in ("kineto", "onnxruntime")]
    ),
}
