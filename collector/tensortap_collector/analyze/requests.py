"""Finds what a batch says about requests: in agents' records, spans, logs and failures."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import xxhash
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.analyze import values
from tensortap_collector.analyze.facts import (
    ALIAS,
    FROM_EVENT,
    FROM_SPAN,
    UNATTRIBUTED,
    Finding,
    RequestGap,
    RequestPart,
    Sender,
)
from tensortap_collector.analyze.values import Attributes, believable_time
from tensortap_collector.otlp.columns import AttributeNames, ScopeColumns
from tensortap_proto import attributes as names
from tensortap_proto import request_ids
from tensortap_proto import request_records as wire
from tensortap_proto.issue_kinds import IssueKind
from tensortap_proto.request_records import FAILED, NO_USAGE, STEP_TRACE, UNTIMED, Quality, Usage
from tensortap_proto.stalls import CAUSES, REQUEST_STALL
from tensortap_proto.stored_pb2 import Worker

# Of healthy parts, and again of failed ones. It bounds the time for which one batch holds Redis.
MAX_PARTS = 25_000
_MAX_LOG_KEYS = 16  # A log record that names more requests is about a batch.
_NO_TRACE = bytes(16)
_OUTPUT = IssueKind.OUTPUT.value

# The parts of a row, as `request_records.ROW` describes them.
_TIMES_AND_STEPS, _USAGE = slice(0, 6), slice(6, 12)
_LABELS_AND_FLAGS, _QUALITY = slice(12, 15), slice(15, None)
_make = tuple.__new__  # A NamedTuple's own constructors took half the time of reading a row.

_RANKS = {name: rank for rank, name in enumerate(request_ids.ATTRIBUTES)}
_WANTED = AttributeNames(
    [*_RANKS, *wire.USAGE_ATTRIBUTES, names.REQUESTED_MODEL, names.REQUEST_RECORDED]
)


def may_name_requests(data: bytes) -> bool:
    """A quick test of a batch's bytes: each of `request_ids.ATTRIBUTES` has one of these."""
    return b"equest" in data or b"gen_ai.response.id" in data


def ids_in(attributes: Attributes) -> list[str]:
    """The requests that a record belongs to, by the first of its attributes that names any."""
    for name in request_ids.ATTRIBUTES:
        if name in attributes and (found := _ids(name, attributes[name])):
            return found
    return []


def ids_of_log(record: LogRecord) -> list[str]:
    pairs = (pair for pair in record.attributes if pair.key in _RANKS)
    return [one for pair in pairs for one in _ids(pair.key, pair.value)]


def failed_in(attributes: Attributes) -> dict[str, bytes]:
    """The requests that an error record names, each with its own trace id or b""."""
    found = dict.fromkeys(ids_in(attributes), b"")
    if names.ERROR_TRACE_IDS in attributes:
        most = names.ERROR_MAX_REQUESTS
        ids = values.elements(attributes.get(names.REQUEST_ID), most)
        traces = values.elements(attributes[names.ERROR_TRACE_IDS], most)
        for request_id, trace_id in zip(map(values.text, ids), traces, strict=False):
            if request_id and not found.get(request_id):
                found[request_id] = _from_hex(trace_id.string_value)
    return found


def dropped_in(attributes: Attributes) -> int:
    """How many more requests an error record stands for than `failed_in` names."""
    dropped = max(values.integer(attributes.get(names.ERROR_REQUESTS_DROPPED)) or 0, 0)
    for name in (names.REQUEST_ID, names.ANOMALY_REQUEST_IDS):
        if name in attributes:
            dropped += max(len(attributes[name].array_value.values) - names.ERROR_MAX_REQUESTS, 0)
    return dropped


def log_key(request_id: str) -> bytes:
    """Stands in for a trace id in the index of logs, for records that have only a request's id."""
    return xxhash.xxh3_128_digest(request_ids.spellings(request_id)[-1].encode())


class RequestParts:
    """Collects the parts of one batch."""

    def __init__(self, received: int) -> None:
        self.log_keys: set[bytes] = set()
        self._received = received
        self._parts: dict[Sender, list[RequestPart]] = defaultdict(list)
        self._gaps: dict[tuple[Sender, bool], RequestGap] = {}
        self._logged: set[tuple[Sender, str, bytes]] = set()
        self._room = [MAX_PARTS, MAX_PARTS]

    def parts(self) -> dict[Sender, list[RequestPart]]:
        return dict(self._parts)

    def gaps(self) -> list[RequestGap]:
        return list(self._gaps.values())

    def read_summary(self, span: Span, worker: Worker) -> None:
        """Read an agent's `requests.summary` span."""
        sender, get = _sender(worker), values.by_key(span.attributes).get
        ids = values.elements(get(names.REQUESTS_IDS), MAX_PARTS)
        labels = ["", *map(values.text, values.elements(get(names.REQUESTS_LABELS), MAX_PARTS))]
        rows = (get(names.REQUESTS_ROWS) or AnyValue()).bytes_value
        dropped = max(values.integer(get(names.REQUESTS_DROPPED)) or 0, 0)
        if len(rows) != len(ids) * wire.ROW.size:  # A processor on the way has cut one of them.
            dropped, ids, rows = dropped + max(len(ids), 1), [], b""
        if dropped:
            start, end = self._times(span.start_time_unix_nano, span.end_time_unix_nano)
            self._note_gap(RequestGap(sender, start, end, dropped, of_failures=False))
        found, stalls = [], _stalls((get(names.REQUESTS_STALLS) or AnyValue()).bytes_value)
        for at, (value, row) in enumerate(zip(ids, wire.ROW.iter_unpack(rows), strict=True)):
            reason, model, flags = row[_LABELS_AND_FLAGS]
            if (request_id := values.text(value)) and max(reason, model) < len(labels):
                start, end, trace_id, steps, batch_sum, largest = row[_TIMES_AND_STEPS]
                start, end = self._times(start, end)
                part = (
                    *(request_id, start, end, flags, _trace(trace_id), ""),
                    *(steps, batch_sum, largest, labels[model]),
                    _make(Usage, (*row[_USAGE], labels[reason])),
                    _make(Quality, row[_QUALITY]),
                    tuple(stalls[at].items()) if at in stalls else (),
                )
                found.append(_make(RequestPart, part))
        self._add(sender, found)

    def read_spans(self, scope: ScopeColumns, failed: set[int], worker: Worker) -> None:
        """Make a part for each request and trace. `failed` has the indexes of failed spans."""
        named: list[tuple[int, list[str], list[int]]] = []
        usages: dict[int, dict[str, object]] = defaultdict(dict)
        for pair, indexes in scope.attributes(_WANTED):
            if (key := pair.key) not in _RANKS:
                for index in indexes:
                    usages[index][key] = values.plain(pair.value)
            elif ids := _ids(key, pair.value):
                named.append((_RANKS[key], ids, indexes))
        recorded = {i for i, found in usages.items() if found.get(names.REQUEST_RECORDED) is True}
        if recorded := recorded - failed:
            named = [(rank, ids, [i for i in own if i not in recorded]) for rank, ids, own in named]
            named = [one for one in named if one[2]]
        if not named:
            return
        # A span with ids of several kinds is one request: the first kind names it.
        shown: dict[int, tuple[int, str]] = {}
        if len({rank for rank, _, _ in named}) > 1:
            for rank, ids, indexes in sorted(named, key=lambda one: -one[0]):
                shown.update(dict.fromkeys(indexes, (rank, ids[0])))
        trace_ids, starts, ends = scope.traces_and_times()
        sender = _sender(worker)
        for rank, ids, indexes in named:
            source = FROM_SPAN | FROM_EVENT if rank == _RANKS[names.REQUEST_ID] else FROM_SPAN
            found: list[RequestPart] = []
            for trace_id, own in _by_trace(indexes, trace_ids):
                times = self._times(
                    min(map(starts.__getitem__, own)), max(map(ends.__getitem__, own))
                )
                flags, link, model, usage = source, "", "", NO_USAGE
                if len(ids) > 1:
                    flags |= STEP_TRACE
                elif not failed.isdisjoint(own):
                    flags |= FAILED
                if shown and (first := shown[own[0]])[0] != rank and first[1] not in ids:
                    flags, link = flags | ALIAS, first[1]
                for index in own if usages and len(ids) == 1 else ():
                    if index in usages:
                        usage = usage.updated(wire.usage_in(usages[index]))
                        model = values.clip(str(usages[index].get(names.REQUESTED_MODEL) or model))
                found += (
                    RequestPart(i, *times, flags, trace_id, link, model=model, usage=usage)
                    for i in ids
                )
            self._add(sender, found)

    def read_log(self, record: LogRecord, time: int, worker: Worker, *, failed: bool) -> None:
        """With `failed`, the record's finding will lead to its requests."""
        trace_id = _trace(record.trace_id)
        if (failed and trace_id) or not 0 < len(ids := ids_of_log(record)) <= _MAX_LOG_KEYS:
            return
        sender = _sender(worker)
        for request_id in ids:
            if not trace_id:
                self.log_keys.add(log_key(request_id))
            if not failed and (seen := (sender, request_id, trace_id)) not in self._logged:
                self._logged.add(seen)
                self._add(sender, [RequestPart(request_id, time, time, UNTIMED, trace_id)])

    def read_findings(self, findings: Iterable[Finding]) -> None:
        """Link each failed request to its issue. A failure that names none is kept by its trace."""
        senders: dict[int, Sender] = {}
        linked: set[tuple[Sender, str, bytes, str]] = set()
        for finding in findings:
            occurrence, requests = finding.occurrence, finding.requests
            time, usual = occurrence.time_unix_micro, _trace(occurrence.trace_id)
            if not (requests or (usual and not finding.is_handled) or finding.requests_dropped):
                continue
            if (sender := senders.get(id(finding.worker))) is None:
                sender = senders[id(finding.worker)] = _sender(finding.worker)
            if dropped := finding.requests_dropped:
                first = finding.first_time or time
                self._note_gap(RequestGap(sender, first, time, dropped, of_failures=True))
            # Degenerate answers and handled exceptions lead to their issue, but are no failures.
            has_failed = finding.kind != _OUTPUT and not finding.is_handled
            flags, shared = FAILED | UNTIMED if has_failed else UNTIMED, 0
            if len(requests) > 1:
                shared = STEP_TRACE
                if occurrence.anomaly.HasField("attributed") and not occurrence.anomaly.attributed:
                    flags |= UNATTRIBUTED
            found = []
            for request_id, own in (requests or ({"": b""} if usual else {})).items():
                if (seen := (sender, request_id, own or usual, finding.issue_id)) not in linked:
                    linked.add(seen)
                    marks = flags if own else flags | shared
                    found.append(
                        RequestPart(request_id, time, time, marks, own or usual, finding.issue_id)
                    )
            self._add(sender, found)

    def _add(self, sender: Sender, parts: Iterable[RequestPart]) -> None:
        for part in parts:
            has_failed = bool(part.flags & FAILED)
            if self._room[has_failed]:
                self._room[has_failed] -= 1
                self._parts[sender].append(part)
            else:
                self._note_gap(RequestGap(sender, part.start, part.end, 1, has_failed))

    def _note_gap(self, gap: RequestGap) -> None:
        if known := self._gaps.get((gap.sender, gap.of_failures)):
            gap = gap._replace(
                start=min(gap.start, known.start),
                end=max(gap.end, known.end),
                requests=gap.requests + known.requests,
            )
        self._gaps[gap.sender, gap.of_failures] = gap

    def _times(self, start_ns: int, end_ns: int) -> tuple[int, int]:
        end = believable_time(end_ns, self._received)
        return min(start_ns // 1000 or end, end), end


def _ids(name: str, value: AnyValue) -> list[str]:
    text = value.string_value
    found = [values.clip(text)] if text else values.texts(value, names.ERROR_MAX_REQUESTS)
    return found if name == names.REQUEST_ID else [*map(request_ids.without_prompt_number, found)]


def _stalls(packed: bytes) -> dict[int, dict[int, int]]:
    """By row and cause. Of bytes that were cut on the way, the whole entries count."""
    found: dict[int, dict[int, int]] = defaultdict(dict)
    whole = min(len(packed) // REQUEST_STALL.size, MAX_PARTS) * REQUEST_STALL.size
    for row, cause, micros in REQUEST_STALL.iter_unpack(packed[:whole]):
        if cause < len(CAUSES):
            found[row][cause] = micros
    return found


def _by_trace(indexes: list[int], trace_ids: Sequence[bytes]) -> Iterable[tuple[bytes, list[int]]]:
    if len(traces := set(map(trace_ids.__getitem__, indexes))) == 1:
        return [(_trace(traces.pop()), indexes)]
    found = defaultdict(list)
    for index in indexes:
        found[_trace(trace_ids[index])].append(index)
    return found.items()


def _sender(worker: Worker) -> Sender:
    return Sender(worker.service, worker.id, worker.rank)


def _trace(trace_id: bytes) -> bytes:
    return trace_id if len(trace_id) == 16 and trace_id != _NO_TRACE else b""


def _from_hex(digits: str) -> bytes:
    try:
        return _trace(bytes.fromhex(digits))
    except ValueError:
        return b""
