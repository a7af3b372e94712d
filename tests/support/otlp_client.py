"""Small OTLP requests, and one way to send them over either transport."""

import gzip
import os
import time
from dataclasses import dataclass

import grpc
from google.rpc import error_details_pb2, status_pb2

from tensortap_collector.otlp.batch import SERVICES, Signal

_NO_CREDENTIAL = bytes.maketrans(b"=:", b"\0\1")  # which megabytes of noise would spell at times


def spans_request(*names, padding=0):
    """One new trace with a span for each name. `padding` adds so many random bytes to each."""
    request = Signal.TRACES.request_type()
    spans = request.resource_spans.add().scope_spans.add().spans
    trace_id, now = os.urandom(16), time.time_ns()
    for name in names:
        span = spans.add(name=name, trace_id=trace_id, span_id=os.urandom(8))
        span.start_time_unix_nano, span.end_time_unix_nano = now, now + 1000
        if padding:
            noise = os.urandom(padding).translate(_NO_CREDENTIAL)
            span.attributes.add(key="padding").value.bytes_value = noise
    return request


def logs_request(*bodies, severity=9):
    request = Signal.LOGS.request_type()
    records = request.resource_logs.add().scope_logs.add().log_records
    for body in bodies:
        record = records.add(time_unix_nano=time.time_ns(), severity_number=severity)
        record.body.string_value = body
    return request


def spans_of(request):
    return [span for r in request.resource_spans for s in r.scope_spans for span in s.spans]


@dataclass(frozen=True)
class Answer:
    status: grpc.StatusCode | int
    response: object = None  # the OTLP response, when accepted
    message: str = ""
    retry_seconds: int | None = None


def send(collector, request, *, over="grpc", signal=Signal.TRACES, compress=False):
    """Send a message or its bytes once, over "grpc" or "http", and return the `Answer`."""
    payload = request if isinstance(request, bytes) else request.SerializeToString()
    return {"grpc": _send_grpc, "http": _send_http}[over](collector, signal, payload, compress)


def _send_grpc(collector, signal, payload, compress):
    service = SERVICES[signal]
    compression = grpc.Compression.Gzip if compress else None
    with grpc.insecure_channel(collector.grpc, compression=compression) as channel:
        try:
            reply = channel.unary_unary(f"/{service.name}/Export")(payload, timeout=30)
        except grpc.RpcError as error:
            details = dict(error.trailing_metadata()).get("grpc-status-details-bin", b"")
            retry = error_details_pb2.RetryInfo()
            asked = any(
                each.Unpack(retry) for each in status_pb2.Status.FromString(details).details
            )
            delay = retry.retry_delay.seconds if asked else None
            return Answer(error.code(), message=error.details(), retry_seconds=delay)
    return Answer(grpc.StatusCode.OK, service.response_type.FromString(reply))


def _send_http(collector, signal, payload, compress):
    headers = {"content-type": "application/x-protobuf"}
    if compress:
        headers["content-encoding"], payload = "gzip", gzip.compress(payload)
    reply = collector.client.post(f"/v1/{signal}", content=payload, headers=headers)
    assert reply.headers["content-type"] == "application/x-protobuf"
    if reply.is_success:
        return Answer(reply.status_code, SERVICES[signal].response_type.FromString(reply.content))
    delay = reply.headers.get("retry-after")
    message = status_pb2.Status.FromString(reply.content).message
    return Answer(reply.status_code, message=message, retry_seconds=delay and int(delay))
