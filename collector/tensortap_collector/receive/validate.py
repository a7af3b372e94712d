"""Checks a message's shape on its bytes, and mends invalid trace and span ids.

Size alone does not bound memory: an empty span is 2 bytes on the wire and 150 once decoded.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tensortap_collector.otlp.batch import SERVICES, Request, Response, Signal
from tensortap_collector.otlp.text import mended
from tensortap_collector.receive.admission import Malformed, TooLarge

M = TypeVar("M", bound=Message)
T = TypeVar("T")

MAX_PARTS = 1_000_000  # messages within a request: records, events, attributes and their values
MAX_DEPTH = 100  # protobuf's own limit

# Slow work on large bodies, which must not stall other requests and the probes.
# One thread, since a parsed document is many times the size of its text.
DECODER = ThreadPoolExecutor(1, thread_name_prefix="otlp-decode")

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_NOT_A_MESSAGES_TAG = bytes(byte for byte in range(256) if byte & 7 != _DELIMITED)

_Schema = dict[int, "_Schema"]  # of each field that holds messages, by its tag


async def decode(data: bytes, message_type: type[M], what: str) -> M:
    """Raise `TooLarge` or `Malformed`, which says that the data is not `what`."""
    return await decode_with(message_type.FromString, data, message_type, what)


async def decode_with(
    parse: Callable[[bytes], T], data: bytes, message_type: type[Message], what: str
) -> T:
    # Every part begins with such a byte, so few requests need an exact count.
    if len(data) > 2 * MAX_PARTS and len(data.translate(None, _NOT_A_MESSAGES_TAG)) > MAX_PARTS:
        await asyncio.get_running_loop().run_in_executor(DECODER, check, data, message_type)
    try:
        return parse(data)
    except DecodeError as error:
        reason = str(error)
    # Protobuf does not always say that the depth was the cause.
    await asyncio.get_running_loop().run_in_executor(DECODER, check, data, message_type)
    if issubclass(message_type, Request):
        with contextlib.suppress(DecodeError):
            loop = asyncio.get_running_loop()
            return parse(await loop.run_in_executor(DECODER, mended, data, message_type))
    raise Malformed(f"not {what}: {reason}")


def check_json(text: bytes) -> None:
    if text.count(b"{") + text.count(b"[") > MAX_PARTS:
        raise TooLarge(
            f"a JSON request holds at most {MAX_PARTS:,} opening brackets; send smaller batches"
        )


def check(data: bytes, message_type: type[Message]) -> None:
    """Refuse too many parts, or too deep a nesting. Anything else is left to the real parser."""
    schema, end, at, parts = _schema_of(message_type.DESCRIPTOR), len(data), 0, 0
    above: list[tuple[_Schema, int]] = []
    try:
        while True:
            while at >= end:
                if not above:
                    return
                schema, end = above.pop()
            tag, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
            kind = tag & 7
            if kind == _DELIMITED:
                size, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
                if tag not in schema:
                    at += size
                    continue
                above.append((schema, end))
                schema, end = schema[tag], at + size
                parts += 1
                if parts > MAX_PARTS:
                    raise TooLarge(
                        f"a request holds at most {MAX_PARTS:,} records, events, attributes and"
                        " values in all; send smaller batches"
                    )
                if len(above) > MAX_DEPTH:
                    raise Malformed(f"messages are nested more than {MAX_DEPTH} deep")
            elif kind == _VARINT:
                _, at = _varint(data, at)
            elif kind in (_FIXED64, _FIXED32):
                at += 8 if kind == _FIXED64 else 4
            # What remains marks a group, which has no length and whose fields follow.
    except IndexError:
        return


def _varint(data: bytes, start: int) -> tuple[int, int]:
    number = 0
    for offset in range(10):
        byte = data[start + offset]
        number |= (byte & 127) << 7 * offset
        if byte < 128:
            break
    return number, start + offset + 1


@cache
def _schema_of(root: Any) -> _Schema:
    known: dict[str, _Schema] = {}

    def visit(descriptor: Any) -> _Schema:
        if descriptor.full_name not in known:
            schema = known[descriptor.full_name] = {}
            for field in descriptor.fields:
                if field.message_type:
                    schema[field.number << 3 | _DELIMITED] = visit(field.message_type)
        return known[descriptor.full_name]

    return visit(root)


_NO_TRACE = bytes(16)
_NO_SPAN = bytes(8)
_VALID = "a trace id is 16 bytes and a span id 8, not all zero, and hexadecimal in JSON"


def remove_invalid_ids(signal: Signal, request: Request) -> Response:
    """Change the request in place. The response has a `partial_success` if anything changed."""
    rejected = 0
    if isinstance(request, ExportTraceServiceRequest):
        rejected, linked = _remove_spans(request)
        links = (link for scope in linked for span in scope.spans for link in span.links)
        cleared, owners = _clear(links), "links"
    elif isinstance(request, ExportLogsServiceRequest):
        scopes = (scope for resource in request.resource_logs for scope in resource.scope_logs)
        cleared, owners = _clear(r for scope in scopes for r in scope.log_records), "log records"
    else:
        cleared, owners = _clear(_exemplars(request)), "exemplars"
    response = SERVICES[signal].response_type()
    if rejected or cleared:
        setattr(response.partial_success, SERVICES[signal].rejected_field, rejected)
        action = "rejected spans" if rejected else f"cleared {owners}' ids"
        response.partial_success.error_message = f"{action} because {_VALID}"
    return response


def _remove_spans(request: ExportTraceServiceRequest) -> tuple[int, list[Any]]:
    """Return how many were removed, and the scopes whose spans have links."""
    removed = 0
    linked: list[Any] = []
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            invalid, has_links = bytearray(len(scope.spans)), False
            for index, span in enumerate(scope.spans):
                if (
                    len(trace_id := span.trace_id) != 16
                    or len(span_id := span.span_id) != 8
                    or trace_id == _NO_TRACE
                    or span_id == _NO_SPAN
                    or len(span.parent_span_id) not in (0, 8)
                ):
                    invalid[index] = 1
                elif span.links:
                    has_links = True
            if count := invalid.count(1):
                # Rebuilt, since deleting one by one takes quadratic time.
                valid = [span for index, span in enumerate(scope.spans) if not invalid[index]]
                del scope.spans[:]
                scope.spans.extend(valid)
                removed += count
            if has_links:
                linked.append(scope)
    return removed, linked


def _clear(owners: Iterator[Any]) -> int:
    """OTLP keeps what only refers to a span, as referring to none. Return how many changed."""
    cleared = 0
    for owner in owners:
        if len(owner.trace_id) not in (0, 16) or len(owner.span_id) not in (0, 8):
            owner.trace_id = owner.span_id = b""
            cleared += 1
    return cleared


def _exemplars(request: ExportMetricsServiceRequest) -> Iterator[Any]:
    for resource in request.resource_metrics:
        for scope in resource.scope_metrics:
            for metric in scope.metrics:
                if (kind := metric.WhichOneof("data")) and kind != "summary":
                    for point in getattr(metric, kind).data_points:
                        yield from point.exemplars
