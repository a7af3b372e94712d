"""Finds errors in log records and in spans' exception events."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span

from tensortap_collector.analyze import grouping, values
from tensortap_collector.analyze.findings import Finding
from tensortap_collector.analyze.origin import Origin
from tensortap_collector.analyze.values import MAX_MESSAGE, MAX_STACK, Attributes, by_key, text
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import ErrorStatus, Occurrence

_MAX_TITLE = 200
_MAX_FUNCTIONS = 32


def is_echo(attributes: Attributes) -> bool:
    return bool(values.boolean(attributes.get(names.ERROR_ECHO)))


def in_log(record: LogRecord, time: int, origin: Origin) -> Iterator[Finding]:
    """The error that a record of error severity reports, unless another record does."""
    attributes = by_key(record.attributes)
    if is_echo(attributes):
        return
    occurrence = _occurrence(attributes, time, record)
    body = text(record.body, MAX_MESSAGE)
    if not occurrence.message:
        occurrence.message = body
    elif body != occurrence.message:
        occurrence.context = body
    yield _finding(occurrence, attributes, origin)


def in_span(span: Span, received: int, origin: Origin) -> Iterator[Finding]:
    for event in span.events:
        if event.name != names.EXCEPTION_EVENT:
            continue
        own, inherited = by_key(event.attributes), by_key(span.attributes)
        if is_echo(own) or is_echo(inherited):
            continue
        attributes = {**inherited, **own}
        time = values.believable_time(event.time_unix_nano or span.end_time_unix_nano, received)
        occurrence = _occurrence(attributes, time, span)
        occurrence.context = values.clip(span.name)
        yield _finding(occurrence, attributes, origin)


def innermost(findings: list[Finding], spans: ResourceSpans) -> Iterable[Finding]:
    """Drops the copies that an SDK records on each span which an exception passes up through."""
    alike: dict[tuple[bytes, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        occurrence = finding.occurrence
        alike[occurrence.trace_id, occurrence.type, occurrence.message].append(finding)
    traces = {trace_id for (trace_id, _, _), group in alike.items() if len(group) > 1}
    if not traces:
        return findings
    parents: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)
    for scope in spans.scope_spans:
        for span in scope.spans:
            if span.trace_id in traces and span.parent_span_id:
                parents[span.trace_id][span.span_id] = span.parent_span_id
    return [kept for key, group in alike.items() for kept in _leaves(group, parents[key[0]])]


def _leaves(group: list[Finding], parents: dict[bytes, bytes]) -> list[Finding]:
    by_span = {finding.occurrence.span_id: finding.occurrence for finding in group}
    # The request ids at or above each ancestor. Each is visited once, which also ends a cycle.
    ancestors: dict[bytes, list[str]] = {}
    for span_id in by_span:
        path = []
        while (span_id := parents.get(span_id, b"")) and span_id not in ancestors:
            ancestors[span_id] = []
            path.append(span_id)
        request_ids = ancestors.get(span_id, [])
        for ancestor in reversed(path):
            if ancestor in by_span and by_span[ancestor].request_ids:
                request_ids = list(by_span[ancestor].request_ids)
            ancestors[ancestor] = request_ids
    leaves = [f for f in group if f.occurrence.span_id not in ancestors] or group[:1]
    for leaf in leaves:
        if not leaf.occurrence.request_ids:
            parent = parents.get(leaf.occurrence.span_id, b"")
            leaf.occurrence.request_ids.extend(ancestors.get(parent, ()))
    return leaves


def _occurrence(attributes: Attributes, time: int, record: LogRecord | Span) -> Occurrence:
    get = attributes.get
    return Occurrence(
        time_unix_micro=time,
        type=text(get(names.EXCEPTION_TYPE)) or text(get(names.ERROR_TYPE)),
        message=text(get(names.EXCEPTION_MESSAGE), MAX_MESSAGE),
        stack=text(get(names.EXCEPTION_STACKTRACE), MAX_STACK),
        trace_id=record.trace_id[:16],
        span_id=record.span_id[:8],
        request_ids=values.texts(get(names.REQUEST_ID)),
        error_status=_status(attributes),
    )


def _status(attributes: Attributes) -> ErrorStatus | None:
    get = attributes.get
    if not (code := text(get(names.STATUS_CODE))):
        return None
    return ErrorStatus(
        code=code,
        description=text(get(names.STATUS_DESCRIPTION), MAX_MESSAGE),
        file=text(get(names.STATUS_FILE)),
        line=values.integer(get(names.STATUS_LINE)),
        function=text(get(names.STATUS_FUNCTION)),
        node_index=values.integer(get(names.STATUS_NODE_INDEX)),
        node_name=text(get(names.STATUS_NODE_NAME)),
        operator=text(get(names.STATUS_OPERATOR)),
        input_name=text(get(names.STATUS_INPUT_NAME)),
        function_stack=values.texts(get(names.STATUS_FUNCTION_STACK))[:_MAX_FUNCTIONS],
    )


def _finding(occurrence: Occurrence, attributes: Attributes, origin: Origin) -> Finding:
    worker = origin.worker
    occurrence.worker, occurrence.host = worker.id, worker.host
    if occurrence.HasField("error_status"):
        status = occurrence.error_status
        error_type = f"{status.code} in {status.operator}" if status.operator else status.code
        message = status.description
        issue_id = grouping.status_issue_id(worker.service, status)
    else:
        error_type, message = occurrence.type, occurrence.message
        issue_id = grouping.error_issue_id(worker.service, error_type, message)
    summary = message.strip().partition("\n")[0].rstrip()
    if error_type and not summary.startswith(f"{error_type}:") and summary != error_type:
        summary = f"{error_type}: {summary}" if summary else error_type
    return Finding(
        issue_id=issue_id,
        kind="error",
        title=values.clip(summary, _MAX_TITLE) or "Error without a message",
        worker=worker,
        model_version=text(attributes.get(names.MODEL_VERSION)) or origin.source.version,
        occurrence=occurrence,
    )
