"""What a batch adds to the fleet's counters and histograms. Each label set has a row of numbers."""

import enum
import itertools
import operator
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tensortap_collector.analyze import values
from tensortap_collector.analyze.facts import Finding, Rows, Series
from tensortap_collector.analyze.resource import Origin
from tensortap_collector.analyze.values import by_key
from tensortap_collector.otlp.columns import ScopeColumns
from tensortap_proto import attributes as names

OTHER = "(other)"
MAX_LABEL = values.MAX_NAME
MAX_SERIES = 1_000  # of one family
LONGEST = 30 * 86400 * 10**9  # beyond it a span lacks its start, and would ruin the sum for good

# An event's row: its buckets, then these.
SUM = len(names.DURATION_BOUNDS) + 1  # nanoseconds
FAILED = SUM + 1

_NOT_EVENTS = frozenset(
    {
        names.TENSOR_STATS_SPAN,
        names.ANOMALY_REQUESTS_SPAN,
        names.INVENTORY_SPAN,
        names.UNSENT_SPAN,
        names.REQUESTS_SPAN,
    }
)
_ALWAYS_READ = frozenset({names.INVENTORY_SPAN, names.REQUESTS_SPAN})
_THRESHOLD = re.compile(r"(?:^|,)\s*ot=(?:[^,]*;)?th:([0-9a-f]{1,14})\s*(?:[;,]|$)")
_BOUNDS = np.array(names.DURATION_BOUNDS, np.uint64)
_MANY = 128  # spans; for fewer, NumPy's calls cost more than they save


class Family(enum.StrEnum):
    """What a series counts. Stored by value."""

    EVENTS = "events"  # by event name
    ERRORS = "errors"  # by kind of issue
    ANOMALIES = "anomalies"  # by kind of anomaly
    STEPS = "steps"


_EVENTS = Family.EVENTS


class Measures:
    """The rows that one batch adds to the series."""

    def __init__(self) -> None:
        self.rows: dict[Series, list[float]] = {}
        self._unread: list[float] = [0] * (FAILED + 1)  # for what is no event, or is counted apart

    def add_scope(
        self, scope: ScopeColumns, models: str | Sequence[str | None], origin: Origin
    ) -> Iterator[tuple[int, Span]]:
        """Count its spans, and yield those that may say more than their duration, by index."""
        service = origin.source.service
        if not scope.lines_up:
            for index in range(len(scope.encoded)):
                span = scope.span(index)
                model = models if isinstance(models, str) else models[index]
                _add_unusual(self._event_row(service, model, span.name), span, origin)
                yield index, span
            return

        # Each span gets the place of its row. The first row is for those that are counted apart.
        events, rows = scope.names, [self._unread]
        place_of: dict[Any, int] = defaultdict(itertools.count(1).__next__)
        if isinstance(models, str):
            places = list(map(place_of.__getitem__, events))
            rows += [self._event_row(service, models, name) for name in place_of]
        else:
            places = list(map(place_of.__getitem__, zip(models, events, strict=True)))
            rows += [self._event_row(service, *key) for key in place_of]

        # Our agent tallies what it leaves out, so a caller's threshold must not count too.
        unusual = scope.unusual(with_state=not origin.marks_echoes)
        if not _ALWAYS_READ.isdisjoint(events):
            unusual.update(i for i, name in enumerate(events) if name in _ALWAYS_READ)
        for index in sorted(unusual):
            _add_unusual(rows[places[index]], span := scope.span(index), origin)
            places[index] = 0
            yield index, span
        in_bulk = len(places) >= _MANY and len(rows) <= MAX_SERIES  # it makes a table of the rows
        (_add_many if in_bulk else _add_few)(rows, places, scope)

    def add_unsent(self, span: Span, origin: Origin) -> None:
        for event in span.events:
            attributes = by_key(event.attributes)
            buckets = values.integers(attributes.get(names.UNSENT_BUCKETS))
            rest = (attributes.get(key) for key in (names.UNSENT_DURATION, names.UNSENT_FAILED))
            figures = [*buckets, *(values.integer(value) or 0 for value in rest)]
            if len(buckets) == SUM and min(figures) >= 0:
                source = origin.source_of(attributes)
                row = self._event_row(source.service, source.model, event.name)
                for index, figure in enumerate(figures):
                    row[index] += figure

    def add_steps(self, service: str, model: str, steps: int) -> None:
        self.row(Series(Family.STEPS, service, model, ""), 1)[0] += max(steps, 0)

    def row(self, series: Series, width: int) -> list[float]:
        if (known := self.rows.get(series)) is not None:
            return known
        if len(self.rows) >= MAX_SERIES:
            series = Series(series.family, OTHER, OTHER, OTHER)
        return self.rows.setdefault(series, [0] * width)

    def _event_row(self, service: str, model: str | None, name: str) -> list[float]:
        if model is None or name in _NOT_EVENTS:
            return self._unread
        return self.row(Series(_EVENTS, service, model, name), FAILED + 1)


def _add_few(rows: Sequence[list[float]], places: Sequence[int], scope: ScopeColumns) -> None:
    """For spans that all count once, and of which none failed."""
    for place, start, end in zip(places, scope.starts[:], scope.ends[:], strict=True):
        took = end - start if 0 <= end - start < LONGEST else 0
        rows[place][bisect_left(names.DURATION_BOUNDS, took)] += 1
        rows[place][SUM] += took


def _add_many(rows: Sequence[list[float]], places: Sequence[int], scope: ScopeColumns) -> None:
    """The same through NumPy."""
    starts, ends = np.asarray(scope.starts, np.uint64), np.asarray(scope.ends, np.uint64)
    took = ends - starts
    took[(ends < starts) | (took >= LONGEST)] = 0
    of_row = np.fromiter(places, np.intp, len(places))
    counts = np.bincount(of_row * SUM + _BOUNDS.searchsorted(took), minlength=len(rows) * SUM)
    totals = np.bincount(of_row, took, len(rows))
    for row, buckets, total in zip(
        rows, counts.reshape(-1, SUM).tolist(), totals.tolist(), strict=True
    ):
        row[:SUM] = map(operator.add, row, buckets) if any(row) else buckets
        row[SUM] += total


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
    totals: dict[tuple[str, str, str, str], int] = defaultdict(int)
    for finding in findings:
        if finding.count:
            anomaly = finding.occurrence.anomaly.kind
            totals[finding.worker.service, finding.model, finding.kind, anomaly] += finding.count
    counts = Measures()
    for (service, model, kind, anomaly), total in totals.items():
        counts.row(Series(Family.ERRORS, service, model, kind), 1)[0] += total
        if anomaly:
            counts.row(Series(Family.ANOMALIES, service, model, anomaly), 1)[0] += total
    return counts.rows
