"""Tells the copies of one failure from separate failures.

A stock SDK records an exception on each span that it passes up through, marks those spans as
failed, and sends any log record about it in another batch. Copies among a batch's spans are
dropped here. For the rest, findings get a key and a form, by which the store counts them once.

A hop that lost an acknowledgement may send the same records again in other batches. So each record
that shows a failure has a key too, by which the store knows it again.

Some cases cannot be told apart. A log record counts separately if it has no trace id, or rewords
the exception and has no traceback. So does a failed ancestor that comes in another batch without
the exception's text. Equal exceptions count once if they come in different batches, under different
parents that did not fail. Of copies that belong to different issues, the first to arrive counts.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii as _quote
from typing import NamedTuple

import xxhash
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tensortap_collector.analyze import requests, values
from tensortap_collector.analyze.facts import Finding
from tensortap_collector.analyze.resource import Origin
from tensortap_collector.otlp.columns import ResourceColumns


class SpanFailure(NamedTuple):
    """A failure as one span shows it."""

    finding: Finding
    span: Span
    text: str  # of the exception that began it
    is_status: bool  # the span only says that it failed


class RecordKeys:
    """The keys of one batch's records. Each begins with its worker's hash, which picks a shard."""

    def __init__(self) -> None:
        self.all: set[bytes] = set()
        self._twins: dict[bytes, int] = {}
        self._ambiguous = {b""}

    @property
    def telling(self) -> set[bytes]:
        """Those that mean a copy when they come again."""
        return self.all - self._ambiguous

    def of_span(self, span: Span, origin: Origin) -> bytes:
        """Not by its attributes, which a hop may add to."""
        times = (span.start_time_unix_nano, span.end_time_unix_nano)
        said = f"{times}{span.name}{span.status.message}".encode()
        return _record_key(origin, _id(span) + said)

    def of_log(self, record: LogRecord, origin: Origin) -> bytes:
        """Empty if its times are too coarse to tell a copy from the next failure."""
        if not (record.time_unix_nano % 10**9 or record.observed_time_unix_nano % 10**9):
            return b""
        key = _record_key(origin, record.SerializeToString())
        # Equal records in one batch are separate failures within one tick of a clock.
        self._twins[key] = twins = self._twins.get(key, 0) + 1
        if twins == 1:
            return key
        if record.time_unix_nano % 10**6 or record.observed_time_unix_nano % 10**6:
            return _record_key(origin, b"%d" % twins + key)
        # A storm fills a millisecond with equal records, and a batch may end in the middle of one.
        self._ambiguous.add(key)
        return b""


def _record_key(origin: Origin, data: bytes) -> bytes:
    return (origin.hash >> 32).to_bytes(4) + xxhash.xxh3_64_digest(data, origin.hash)


def key_of(finding: Finding, text: str, origin: Origin) -> bytes:
    """Empty where no copy can be recognised, or where the sender marks its copies itself."""
    trace_id = finding.occurrence.trace_id
    if origin.marks_echoes or not any(trace_id) or not text or finding.count != 1:
        return b""
    # Stored, and what `json.dumps` makes of them, without the encoder that it sets up each time.
    said = f"[{_quote(origin.source.service)}, {_quote(origin.source.worker)}, {_quote(text)}]"
    return xxhash.xxh3_128_digest(trace_id + said.encode())


def log_form(depth: int) -> bytes:
    """Logged again by a caller, an exception has a deeper stack. A repeat has the same."""
    return b"log%d" % depth


def distinct(
    failures: list[SpanFailure], failed: list[Span], spans: ResourceColumns, origin: Origin
) -> Iterator[Finding]:
    """A finding for each failure. `failed` has every span that shows one, even as an echo."""
    tree = _Tree(spans, {failure.span.trace_id for failure in failures})
    # A span's bare status adds nothing to a failure below it, or to an exception just above it.
    explained = tree.above(s for s in failed if s.status.code != Status.STATUS_CODE_OK)
    raised = {_id(s.span) for s in failures if not (s.is_status or s.finding.is_handled)}
    alike: dict[tuple[bytes, str], list[SpanFailure]] = defaultdict(list)
    for failure in failures:
        span = failure.span
        if failure.is_status and (
            _id(span) in explained or (not span.status.message and _parent_id(span) in raised)
        ):
            continue
        alike[span.trace_id, failure.text].append(failure)
    for group in alike.values():
        kept = _innermost(group, tree)
        # Siblings share a form, so they add up. A span's ancestors each have another.
        parents = {failure.span.parent_span_id[:8] for failure in kept}
        form = b"span" + parents.pop() if len(parents) == 1 else b"cousins"
        is_handled = all(failure.finding.is_handled for failure in group)
        for finding, span, text, _ in kept:
            finding.is_handled = is_handled  # not if it went on to fail a span further up
            if not finding.requests and (inherited := tree.request_ids(span)):
                finding.requests = dict.fromkeys(inherited, b"")
                finding.occurrence.request_ids.extend(inherited[: values.MAX_ELEMENTS])
            if key := key_of(finding, text, origin):
                finding.failure_key, finding.failure_form = key, form
            yield finding


def _innermost(group: list[SpanFailure], tree: "_Tree") -> list[SpanFailure]:
    if len(group) == 1:
        return group
    # An exception has a stack, so it stands for the statuses below it unless they are more.
    raised = [failure for failure in group if not failure.is_status]
    return max(_leaves(raised, tree), _leaves(group, tree), key=len) or group[:1]


def _leaves(group: list[SpanFailure], tree: "_Tree") -> list[SpanFailure]:
    above = tree.above(failure.span for failure in group)
    # Recorded by hand and again as it leaves the span, it has two stacks. Retries have one.
    by_span: dict[bytes, dict[str, list[SpanFailure]]] = defaultdict(lambda: defaultdict(list))
    for failure in group:
        if (span_id := _id(failure.span)) not in above:
            by_span[span_id][failure.finding.occurrence.stack].append(failure)
    return [kept for stacks in by_span.values() for kept in max(stacks.values(), key=len)]


def _id(span: Span) -> bytes:
    return span.trace_id + span.span_id


def _parent_id(span: Span) -> bytes:
    return span.trace_id + span.parent_span_id


class _Tree:
    """The spans of the traces that have failures."""

    _MAX_STEPS = 20  # for each span, so that a deep trace with many errors takes linear time

    def __init__(self, spans: ResourceColumns, traces: set[bytes]) -> None:
        self._spans: dict[bytes, bytes] = {}
        for scope in spans.scopes:
            self._spans |= scope.of_traces(traces)
        self._decoded = functools.cache(Span.FromString)
        self._steps = 10_000 + self._MAX_STEPS * len(self._spans)
        self._request_ids: dict[bytes, list[str]] = {}

    def above(self, spans: Iterable[Span]) -> set[bytes]:
        """Their ancestors. Each is visited once, which also ends a cycle."""
        found: set[bytes] = set()
        for start in spans:
            span: Span | None = start
            while span and span.parent_span_id and (parent := _parent_id(span)) not in found:
                found.add(parent)
                self._steps -= 1
                encoded = self._spans.get(parent) if self._steps > 0 else None
                span = None if encoded is None else self._decoded(encoded)
        return found

    def request_ids(self, start: Span) -> list[str]:
        """Those of the nearest ancestor that has any."""
        path: list[bytes] = []
        found: list[str] = []
        span = start
        while not found and (parent := _parent_id(span)) in self._spans:
            if parent in self._request_ids:
                found = self._request_ids[parent]
                break
            self._request_ids[parent] = []
            path.append(parent)
            span = self._decoded(self._spans[parent])
            found = requests.ids_in(values.by_key(span.attributes))
        self._request_ids.update(dict.fromkeys(path, found))
        return found
