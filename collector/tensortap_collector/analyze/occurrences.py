"""Finds the errors in log records and spans, and adds a batch's up for each issue.

Another SDK's warning that holds an exception is an occurrence, since OpenTelemetry sends a handled
exception that way. The agent's warnings never are. An exception on a span with status OK is one
too, but fails neither the span nor its request, unless it has `exception.escaped`.
"""

import copy
import dataclasses
import operator
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import xxhash
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tensortap_collector.analyze import (
    duplicates,
    grouping,
    last_steps,
    requests,
    tracebacks,
    values,
)
from tensortap_collector.analyze.duplicates import SpanFailure
from tensortap_collector.analyze.facts import Finding, IssueFacts
from tensortap_collector.analyze.grouping import Cause, IssueKey, Rule, cause_of
from tensortap_collector.analyze.replicas import COUNTED_ONCE
from tensortap_collector.analyze.resource import Origin, model_in
from tensortap_collector.analyze.spans import is_handled
from tensortap_collector.analyze.values import MAX_MESSAGE, MAX_STACK, Attributes, by_key, text
from tensortap_proto import attributes as names
from tensortap_proto.issue_kinds import VERDICTS, IssueKind
from tensortap_proto.stored_pb2 import ErrorStatus, IssueHead, Occurrence, Worker

MAX_COUNT = 10**9  # for one record, so that sums stay exact in Redis and Lua

_MAX_TITLE = 200
_MAX_CHOSEN_TITLE = 1_000  # it has to hold a parameter's full name
_MAX_FUNCTIONS = 32
_MAX_FINGERPRINT_PARTS = 16
_EXCEPTION_NAMES = {names.EXCEPTION_TYPE, names.EXCEPTION_MESSAGE, names.EXCEPTION_STACKTRACE}
# What `_occurrence` reads. A plain log line has none of them.
_DETAILS = _EXCEPTION_NAMES | {names.ERROR_TYPE, names.STATUS_CODE, names.LAST_STEPS}
_ERROR = IssueKind.ERROR.value


def is_echo(attributes: Attributes) -> bool:
    return names.ERROR_ECHO in attributes and attributes[names.ERROR_ECHO].bool_value


def is_exception(record: LogRecord, severity: int) -> bool:
    """OpenTelemetry sends a handled exception as a warning, and one that is no failure lower."""
    if 0 < severity < values.WARNING:
        return False
    attributes = by_key(record.attributes)
    is_named = values.event_name(record, attributes).rpartition(".")[2] == names.EXCEPTION_EVENT
    return is_named or not _EXCEPTION_NAMES.isdisjoint(attributes)


def in_log(
    record: LogRecord, time: int, origin: Origin, rules: Sequence[Rule]
) -> Iterator[Finding]:
    """The error that a record of an error or an exception reports, unless another record does."""
    attributes = by_key(record.attributes)
    if is_echo(attributes):
        return
    occurrence = _occurrence(attributes, time, record)
    body = text(record.body, MAX_STACK)
    error_type, said, stack = occurrence.type, occurrence.message, occurrence.stack
    if not (body or said or error_type or stack):
        body = values.event_name(record, attributes)
    if not said and not (error_type and stack):
        said, occurrence.message = body, values.clip(body, MAX_MESSAGE)
    elif body != said:
        occurrence.context = values.clip(body, MAX_MESSAGE)
    if (event := values.event_name(record, attributes)) and not occurrence.context:
        occurrence.context = event
    cause = cause_of(error_type, said, stack)
    if cause.depth and not stack:
        occurrence.context = values.clip(tracebacks.before(said), MAX_MESSAGE)
        occurrence.type = values.clip(cause.type)
        occurrence.message, occurrence.stack = cause.message, said
    finding = _finding(occurrence, cause, attributes, origin, rules, body=body)
    if finding.kind == _ERROR and (key := duplicates.key_of(finding, cause.origin, origin)):
        finding.failure_key, finding.failure_form = key, duplicates.log_form(cause.depth)
    yield finding


def in_span(
    span: Span, received: int, origin: Origin, rules: Sequence[Rule]
) -> list[SpanFailure] | None:
    """None when the span shows no failure, and empty when it only echoes one."""
    events = [event for event in span.events if event.name == names.EXCEPTION_EVENT]
    if not events and span.status.code != Status.STATUS_CODE_ERROR:
        return None
    inherited = by_key(span.attributes)
    if is_echo(inherited):
        return []
    if not events:
        return _in_status(span, inherited, received, origin, rules)
    check_count(len(events))
    found = []
    for event in events:
        if is_echo(own := by_key(event.attributes)):
            continue
        attributes = {**inherited, **own}
        time = values.believable_time(event.time_unix_nano or span.end_time_unix_nano, received)
        occurrence = _occurrence(attributes, time, span)
        occurrence.context = values.clip(span.name)
        cause = cause_of(occurrence.type, occurrence.message, occurrence.stack)
        finding = _finding(occurrence, cause, attributes, origin, rules)
        finding.is_handled = is_handled(span, event)
        found.append(SpanFailure(finding, span, cause.origin, is_status=False))
    return found


def _in_status(
    span: Span, attributes: Attributes, received: int, origin: Origin, rules: Sequence[Rule]
) -> list[SpanFailure]:
    if any(is_echo(by_key(event.attributes)) for event in span.events):
        return []  # an error logged within the span is its failure
    time = values.believable_time(span.end_time_unix_nano, received)
    occurrence = _occurrence(attributes, time, span)
    occurrence.context = values.clip(span.name)
    occurrence.message = occurrence.message or values.clip(span.status.message, MAX_MESSAGE)
    cause = cause_of(occurrence.type, occurrence.message, occurrence.stack)
    finding = _finding(occurrence, cause, attributes, origin, rules, span_name=occurrence.context)
    return [SpanFailure(finding, span, cause.origin, is_status=True)]


def _occurrence(attributes: Attributes, time: int, record: LogRecord | Span) -> Occurrence:
    if _DETAILS.isdisjoint(attributes):
        trace_id, span_id = record.trace_id[:16], record.span_id[:8]
        return Occurrence(time_unix_micro=time, trace_id=trace_id, span_id=span_id)
    get = attributes.get
    return Occurrence(
        time_unix_micro=time,
        type=text(get(names.EXCEPTION_TYPE)) or text(get(names.ERROR_TYPE)),
        message=text(get(names.EXCEPTION_MESSAGE), MAX_MESSAGE),
        stack=text(get(names.EXCEPTION_STACKTRACE), MAX_STACK),
        trace_id=record.trace_id[:16],
        span_id=record.span_id[:8],
        error_status=_status(attributes),
        last_steps=last_steps.read(get(names.LAST_STEPS)),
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


def _finding(
    occurrence: Occurrence,
    cause: Cause,
    attributes: Attributes,
    origin: Origin,
    rules: Sequence[Rule],
    *,
    body: str = "",
    span_name: str = "",
) -> Finding:
    get, worker = attributes.get, origin.worker
    if gpu := text(get(names.GPU_ID)):  # a worker may have several, and an Xid names one
        worker = copy.copy(worker)
        worker.gpu = gpu
    occurrence.worker, occurrence.host = origin.source.worker, worker.host
    kind, title = _ERROR, _title(occurrence, cause, span_name)
    earlier_id = ""
    fingerprint = get(names.FINGERPRINT)
    if fingerprint and (parts := values.texts(fingerprint)[:_MAX_FINGERPRINT_PARTS]):
        group = grouping.by_fingerprint(worker.service, parts)
        if (chosen := text(get(names.ISSUE_KIND))) in VERDICTS:
            kind, title = chosen, values.clip(_first_line(body), _MAX_CHOSEN_TITLE) or title
    elif rules and (matched := _first_match(rules, worker.service, occurrence, cause)):
        rule, captured = matched
        parts = [values.clip(part) for part in (rule.fingerprint, *captured)]
        group = grouping.by_fingerprint(worker.service, parts, source="rule")
        title = rule.title or title
    else:
        group = _computed_group(origin.source.service, occurrence, cause, span_name)
        if cause.listed and not occurrence.HasField("error_status"):
            earlier_id = grouping.earlier_id(worker.service, cause, span_name=span_name)
    finding = Finding(
        issue_id=group.issue_id,
        kind=kind,
        title=title,
        worker=worker,
        model=model_in(attributes) or origin.source.model,
        model_version=text(get(names.MODEL_VERSION)) or origin.source.version,
        occurrence=occurrence,
        specificity=0 if span_name else 1,  # a failed span says less than an exception or a log
        grouped_by=group.grouped_by,
        earlier_id=earlier_id,
        tensor=text(get(names.ISSUE_TENSOR), _MAX_CHOSEN_TITLE),
    )
    add_repeats(finding, attributes, requests.failed_in(attributes))
    return finding


def add_repeats(finding: Finding, attributes: Attributes, failed: Mapping[str, bytes]) -> None:
    """Give a finding its requests, and the repeats that its record stands for."""
    if failed:
        finding.requests = failed
        finding.occurrence.request_ids.extend(islice(failed, values.MAX_ELEMENTS))
    if len(failed) > 1 or names.ERROR_REQUESTS_DROPPED in attributes:
        finding.requests_dropped = min(requests.dropped_in(attributes), MAX_COUNT)
    if names.ERROR_COUNT not in attributes and names.ERROR_FIRST_TIME not in attributes:
        return
    if (count := values.integer(attributes.get(names.ERROR_COUNT))) is not None:
        least = 0 if count == 0 and (failed or finding.requests_dropped) else 1
        finding.count = min(max(count, least), MAX_COUNT)
    first = (values.integer(attributes.get(names.ERROR_FIRST_TIME)) or 0) // 1000
    if 0 < first < finding.occurrence.time_unix_micro:
        finding.first_time = first


def _first_match(
    rules: Sequence[Rule], service: str, occurrence: Occurrence, cause: Cause
) -> tuple[Rule, list[str]] | None:
    """A rule may name a wrapper's type, or the type of what it wraps."""
    for error_type in dict.fromkeys(((cause.listed or cause).type, cause.type)):
        texts = (error_type, occurrence.message, occurrence.stack)
        if matched := grouping.first_match(rules, service, *texts):
            return matched
    return None


def issues_of_sample(service: str, sample: Occurrence) -> set[str]:
    """Where a stored occurrence would go today. It does not say whether it was a span's status."""
    cause = cause_of(sample.type, sample.message, sample.stack)
    return {_computed_group(service, sample, cause, name).issue_id for name in ("", sample.context)}


def _computed_group(service: str, occurrence: Occurrence, cause: Cause, span_name: str) -> IssueKey:
    # Another SDK sends ONNX Runtime's exception without a Status, and it is the same issue.
    if occurrence.HasField("error_status") and cause.normalized.library != "ONNX Runtime":
        return grouping.by_status(service, occurrence.error_status)
    return grouping.by_cause(service, cause, span_name=span_name)


def _title(occurrence: Occurrence, cause: Cause, span_name: str) -> str:
    error_type, summary = cause.type, _first_line(cause.message)
    if occurrence.HasField("error_status"):
        status = occurrence.error_status
        error_type = f"{status.code} in {status.operator}" if status.operator else status.code
        summary = _first_line(status.description).removeprefix(f"{error_type}: ")
    elif span_name and not summary:
        error_type, summary = f"{span_name} failed", error_type
    has_both = error_type and summary and error_type != summary
    title = f"{error_type}: {summary}" if has_both else error_type or summary
    return values.clip(title, _MAX_TITLE) or "Error without a message"


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0].rstrip()


_OF_ONE_MODEL = frozenset(
    {IssueKind.TENSOR, IssueKind.WEIGHTS, IssueKind.DIVERGENCE, IssueKind.CANARY, IssueKind.OUTPUT}
    | {IssueKind.SLOW}
)
MINUTE = 60_000_000
RECENT_SAMPLES = 5
_TIME_OF = operator.attrgetter("occurrence.time_unix_micro")
MAX_ISSUES_PER_BATCH = 2_000  # bounds the time for which one batch holds Redis
MAX_FINDINGS = 50_000  # each takes kilobytes, though its record may be a few bytes


class TooManyErrors(Exception):
    def __init__(self) -> None:
        super().__init__(f"a request holds at most {MAX_FINDINGS:,} errors; send smaller batches")


def check_count(findings: int) -> None:
    if findings > MAX_FINDINGS:
        raise TooManyErrors


def fold(findings: Iterable[Finding]) -> list[IssueFacts]:
    groups: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if len(groups) >= MAX_ISSUES_PER_BATCH and finding.issue_id not in groups:
            finding = dataclasses.replace(
                finding,
                issue_id=grouping.overflow_issue_id(finding.worker.service),
                kind=IssueKind.ERROR,
                title="Too many distinct errors in one batch",
                grouped_by=f"the batch had more than {MAX_ISSUES_PER_BATCH:,} distinct issues",
            )
        groups[finding.issue_id].append(finding)
    return [_summarise(group) for group in groups.values()]


def _summarise(group: list[Finding]) -> IssueFacts:
    times = [finding.occurrence.time_unix_micro + finding.skew for finding in group]
    orders = [(-finding.specificity, time) for finding, time in zip(group, times, strict=True)]
    first = min(orders)
    best = min((f for f, order in zip(group, orders, strict=True) if order == first), key=_rank)
    # The others only repeat what their worker has reported, or add requests.
    counted = [finding for finding in group if finding.count or finding.shared]
    recent = sorted(counted, key=_TIME_OF, reverse=True)[:RECENT_SAMPLES]
    minutes: dict[int, int] = defaultdict(int)
    for finding, time in zip(group, times, strict=True):
        if finding.count:
            minutes[time // MINUTE] += finding.count
    best_sample = _sample(best)
    return IssueFacts(
        id=best.issue_id,
        count=sum(finding.count for finding in group),
        first_seen=min(times + [f.first_time + f.skew for f in group if f.first_time]),
        last_seen=max(times),
        rank=_rank(best),
        head=IssueHead(
            title=best.title,
            kind=best.kind,
            service=best.worker.service,
            grouped_by=best.grouped_by,
            model=best.model if best.kind in _OF_ONE_MODEL else "",
        ),
        best=best_sample,
        recent=[best_sample if finding is best else _sample(finding) for finding in recent],
        breakdowns=_breakdowns(counted),
        workers={finding.worker.id for finding in counted},
        requests={request_id for finding in group for request_id in finding.requests},
        minutes=minutes,
        findings=group,
    )


def _sample(finding: Finding) -> Occurrence:
    sample = Occurrence(
        count=finding.count if finding.count > 1 else 0,
        tensor=finding.tensor,
        sender=finding.worker,
        model=finding.model,
        model_version=finding.model_version,
    )
    sample.MergeFrom(finding.occurrence)
    return sample


def _rank(finding: Finding) -> bytes:
    """A total order, so that any order of arrival picks the same: most specific, then earliest."""
    return struct.pack(
        ">BQQ",
        255 - min(finding.specificity, 255),
        finding.occurrence.time_unix_micro,
        xxhash.xxh3_64_intdigest(finding.occurrence.SerializeToString()),
    )


def worker_dimensions(worker: Worker) -> tuple[tuple[str, str], ...]:
    """What a worker is counted under, in an issue's breakdowns and in the fleet's worker counts."""
    return (
        ("worker", worker.id),
        ("replica", worker.replica),
        ("pod", worker.pod),
        ("host", worker.host),
        ("gpu", worker.gpu),
        ("gpu_model", worker.gpu_model),
        ("gpu_driver", worker.gpu_driver),
        ("rank", worker.rank),
        ("service_version", worker.service_version),
    )


def place_of(sample: Occurrence) -> dict[str, str]:
    """What a stored sample was counted under, as far as it tells."""
    version = sample.model_version or sample.anomaly.version
    own = {"worker": sample.worker, "host": sample.host, "model_version": version}
    return dict(worker_dimensions(sample.sender)) | own


def _breakdowns(findings: list[Finding]) -> Counter[tuple[str, str]]:
    # Those of one resource share its Worker, so few findings differ in what they count under.
    alike: dict[tuple[int, str, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        tensor = finding.tensor or finding.occurrence.anomaly.tensor
        node = finding.occurrence.error_status.node_name
        alike[id(finding.worker), finding.model_version, tensor, node].append(finding)
    breakdowns: Counter[tuple[str, str]] = Counter()
    for (_, version, tensor, node), group in alike.items():
        count = sum(finding.count for finding in group)
        reports = count + sum(finding.shared for finding in group)
        own = (("model_version", version), ("tensor", tensor), ("node", node))
        for pair in (*worker_dimensions(group[0].worker), *own):
            if pair[1] and (added := count if pair[0] in COUNTED_ONCE else reports):
                breakdowns[pair] += added
    return breakdowns
