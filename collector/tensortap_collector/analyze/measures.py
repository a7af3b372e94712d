"""What a batch adds to the fleet's counters and histograms. Each label set has a row of numbers."""

import enum
import itertools
import operator
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tensortap_collector.analyze import values
from tensortap_collector.analyze.findings import Finding
from tensortap_collector.analyze.origin import Origin
from tensortap_collector.analyze.values import by_key
from tensortap_collector.outline import Scope
from tensortap_proto import attributes as names

OTHER = "(other)"
MAX_LABEL = values.MAX_NAME
MAX_SERIES = 1_000  # of one family
LONGEST = 30 * 86400 * 10**9  # beyond it a span lacks its start, and would ruin the sum for good

# An event's row: its buckets, then these.
SUM = len(names.DURATION_BOUNDS) + 1  # nanoseconds
FAILED = SUM + 1

_NOT_EVENTS = frozenset(
    {names.TENSOR_STATS_SPAN, names.ANOMALY_REQUESTS_SPAN, names.INVENTORY_SPAN, names.UNSENT_SPAN}
)
_THRESHOLD = re.compile(r"(?:^|,)\s*ot=(?:[^,]*;)?th:([0-9a-f]{1,14})\s*(?:[;,]|$)")
_MODEL = names.MODEL_NAME.encode() + b"\x12"  # an attribute's key, and the tag of its value
_PROFILE = names.PROFILE_KIND.encode() + b"\x12"


class Family(enum.StrEnum):
    """Stored by value."""

    EVENTS = "events"  # by event name
    ERRORS = "errors"  # by kind of issue
    ANOMALIES = "anomalies"  # by kind of anomaly
    STEPS = "steps"


class Series(NamedTuple):
    family: str
    service: str
    model: str
    name: str


Rows = Mapping[Series, Sequence[float]]


class Measures:
    """Of one batch."""

    def __init__(self, data: bytes) -> None:
        self.rows: dict[Series, list[float]] = {}
        self._tables: dict[tuple[str, str], _Table] = {}
        self._ignored: dict[str, list[float]] = defaultdict(_empty_row)
        # Reading each span's attributes would double the cost of a batch; searching it does not.
        self._has_profile = _PROFILE in data
        self._first_model = _model_mark(data)
        self._has_one_model = False
        if self._first_model and not self._has_profile:
            self._has_one_model = data.count(_MODEL) == data.count(self._first_model)

    def add_scope(self, scope: Scope, origin: Origin) -> Iterator[Span]:
        """Count its spans, and yield those that may say more than their duration."""
        tables = self._tables_of(scope, origin)
        if not scope.lines_up:
            for index, table in enumerate(itertools.islice(tables, len(scope.encoded))):
                span = scope.span(index)
                _add_unusual(table[span.name], span, origin)
                yield span
            return
        events = scope.names
        rows = list(map(operator.getitem, tables, events))
        # Our agent tallies what it leaves out, so a caller's threshold must not count too.
        unusual = scope.unusual(with_state=not origin.marks_echoes)
        if names.INVENTORY_SPAN in events:
            unusual.update(i for i, name in enumerate(events) if name == names.INVENTORY_SPAN)
        counted = _empty_row()
        for index in sorted(unusual):
            _add_unusual(rows[index], span := scope.span(index), origin)
            rows[index] = counted
            yield span
        _add_usual(rows, map(operator.sub, scope.ends, scope.starts))

    def add_unsent(self, span: Span, origin: Origin) -> None:
        for event in span.events:
            attributes = by_key(event.attributes)
            buckets = values.integers(attributes.get(names.UNSENT_BUCKETS))
            rest = (attributes.get(key) for key in (names.UNSENT_DURATION, names.UNSENT_FAILED))
            figures = [*buckets, *(values.integer(value) or 0 for value in rest)]
            if len(buckets) == SUM and min(figures) >= 0:
                source = origin.source_of(attributes)
                row = self._table(source.service, source.model)[event.name]
                for index, figure in enumerate(figures):
                    row[index] += figure

    def add_steps(self, service: str, model: str, steps: int) -> None:
        self.row(Series(Family.STEPS, service, model, ""), 1)[0] += max(steps, 0)

    def row(self, series: Series, width: int) -> list[float]:
        if len(self.rows) >= MAX_SERIES and series not in self.rows:
            series = Series(series.family, OTHER, OTHER, OTHER)
        return self.rows.setdefault(series, [0] * width)

    def _table(self, service: str, model: str) -> "_Table":
        if (table := self._tables.get((service, model))) is None:
            table = self._tables[service, model] = _Table(self, service, model)
        return table

    def _tables_of(self, scope: Scope, origin: Origin) -> Iterable[Mapping[str, list[float]]]:
        """For each span, its model's rows by event name."""
        usual = self._table(origin.source.service, origin.source.model)
        if not (self._first_model or self._has_profile):
            return itertools.repeat(usual)
        if self._has_one_model:
            # Not `in`, which first tries the needle as an integer and takes twice as long.
            places = list(map(bytes.rfind, scope.encoded, itertools.repeat(_MODEL)))
            first = next((index for index, place in enumerate(places) if place >= 0), None)
            if first is None:
                return itertools.repeat(usual)
            if names.MODEL_NAME in (attributes := by_key(scope.span(first).attributes)):
                table = self._table(origin.source.service, origin.source_of(attributes).model)
                if -1 not in places:
                    return itertools.repeat(table)
                return [usual if place < 0 else table for place in places]
        return self._tables_by_model(scope, usual, origin)

    def _tables_by_model(
        self, scope: Scope, usual: "_Table", origin: Origin
    ) -> Iterator[Mapping[str, list[float]]]:
        known: dict[bytes, _Table] = {}
        has_profile = self._has_profile
        for index, data in enumerate(scope.encoded):
            if has_profile and _PROFILE in data:
                self._ignored.clear()
                yield self._ignored
            elif not (value := _model_mark(data)):
                yield usual
            else:
                # A mark may be inside some text, so the first span with each is read properly.
                if (table := known.get(value)) is None:
                    attributes = by_key(scope.span(index).attributes)
                    table = self._table(origin.source.service, origin.source_of(attributes).model)
                    if names.MODEL_NAME in attributes:
                        known[value] = table
                yield table


class _Table(dict[str, list[float]]):
    def __init__(self, measures: Measures, service: str, model: str) -> None:
        # Not `measures` itself: a cycle would leave every batch to the garbage collector.
        self._rows, self._service, self._model = measures.rows, service, model

    def __missing__(self, name: str) -> list[float]:
        if name in _NOT_EVENTS:
            row = _empty_row()
        else:
            series = Series(Family.EVENTS, self._service, self._model, name)
            if len(self._rows) >= MAX_SERIES and series not in self._rows:
                series = Series(Family.EVENTS, OTHER, OTHER, OTHER)
            row = self._rows.setdefault(series, _empty_row())
        self[name] = row
        return row


def _add_usual(rows: Iterable[list[float]], durations: Iterable[int]) -> None:
    """For spans that all count once, and of which none failed."""
    bounds = names.DURATION_BOUNDS
    for row, took in zip(rows, durations, strict=True):
        if 0 <= took < LONGEST:
            row[bisect_left(bounds, took)] += 1
            row[SUM] += took
        else:
            row[0] += 1


def _add_unusual(row: list[float], span: Span, origin: Origin) -> None:
    weight = 1 if origin.marks_echoes else weight_of(span.trace_state)
    if span.status.code == Status.STATUS_CODE_ERROR:
        if origin.marks_echoes and _stands_for_repeats(span):
            weight = 0
        row[FAILED] += weight
    if not 0 <= (took := span.end_time_unix_nano - span.start_time_unix_nano) < LONGEST:
        took = 0
    row[bisect_left(names.DURATION_BOUNDS, took)] += weight
    row[SUM] += took * weight


def weight_of(trace_state: str) -> float:
    """How many spans a sampled one stands for, by OpenTelemetry's threshold of rejection."""
    if not (found := _THRESHOLD.search(trace_state)):
        return 1
    return 2**56 / (2**56 - int(found[1].ljust(14, "0"), 16))


def _stands_for_repeats(span: Span) -> bool:
    """Such a record of our agent's is no event: it tallies those that it folded."""
    owners: list[Span | Span.Event] = [span, *span.events[:1]]
    return any(pair.key == names.ERROR_COUNT for owner in owners for pair in owner.attributes)


def of_findings(findings: Iterable[Finding]) -> Rows:
    counts = Measures(b"")
    for finding in findings:
        service, model = finding.worker.service, finding.model
        counts.row(Series(Family.ERRORS, service, model, finding.kind), 1)[0] += finding.count
        if kind := finding.occurrence.anomaly.kind:
            counts.row(Series(Family.ANOMALIES, service, model, kind), 1)[0] += finding.count
    return counts.rows


def _model_mark(data: bytes) -> bytes:
    """The first model attribute's key with its value, as encoded, or nothing."""
    at = data.find(_MODEL, 0, len(data) - 1)
    return data[at : at + len(_MODEL) + 1 + data[at + len(_MODEL)]] if at >= 0 else b""


def _empty_row() -> list[float]:
    return [0] * (FAILED + 1)
