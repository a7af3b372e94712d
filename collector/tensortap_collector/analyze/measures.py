"""What a batch adds to the fleet's counters and histograms. Each label set has a row of numbers."""

import enum
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.analyze import values
from tensortap_collector.analyze.findings import Finding
from tensortap_collector.analyze.origin import Origin
from tensortap_collector.analyze.values import by_key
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
        self._has_profile = _PROFILE in data
        # Reading each span's attributes would double the cost of a batch; searching it does not.
        self._scopes = _encoded_spans(data) if self._has_profile or _MODEL in data else None

    def tables(self, spans: Sequence[Span], origin: Origin) -> Iterable[Mapping[str, list[float]]]:
        """For each span, its model's rows by event name. Call it for every scope, in order."""
        usual = self._table(origin.source.service, origin.source.model)
        if self._scopes is None:
            return itertools.repeat(usual)
        return self._tables_by_model(spans, next(self._scopes), usual, origin)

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

    def _tables_by_model(
        self, spans: Sequence[Span], encoded: Iterable[bytes], usual: "_Table", origin: Origin
    ) -> Iterator[Mapping[str, list[float]]]:
        known: dict[bytes, _Table] = {}
        has_profile, skip = self._has_profile, len(_MODEL)
        for index, data in enumerate(encoded):
            if has_profile and _PROFILE in data:
                self._ignored.clear()
                yield self._ignored
            elif (at := data.find(_MODEL)) < 0:
                yield usual
            else:
                # The value after its length. What follows a key is only a hint, since the match
                # may be inside some text, so the first span with each is read properly.
                rest = data[at + skip : at + skip + 1]
                value = data[at + skip : at + skip + 1 + rest[0]] if rest else rest
                if (table := known.get(value)) is None:
                    attributes = by_key(spans[index].attributes)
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


def weight_of(trace_state: str) -> float:
    """How many spans a sampled one stands for, by OpenTelemetry's threshold of rejection."""
    if not (found := _THRESHOLD.search(trace_state)):
        return 1
    return 2**56 / (2**56 - int(found[1].ljust(14, "0"), 16))


def stands_for_repeats(span: Span) -> bool:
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


def _empty_row() -> list[float]:
    return [0] * (FAILED + 1)


def _encoded_spans(data: bytes) -> Iterator[Iterable[bytes]]:
    for resource in _Outline.FromString(data).inner:
        for scope in resource.inner:
            yield scope.inner


def _outline_type() -> Any:
    """A trace request whose spans stay bytes."""
    file = descriptor_pb2.FileDescriptorProto(name="outline.proto")
    field = descriptor_pb2.FieldDescriptorProto
    for name, number, inner in (("Scope", 2, ""), ("Resource", 2, "Scope"), ("All", 1, "Resource")):
        file.message_type.add(name=name).field.add(
            name="inner",
            number=number,
            label=field.LABEL_REPEATED,
            type=field.TYPE_MESSAGE if inner else field.TYPE_BYTES,
            type_name=inner or None,
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("All"))


_Outline = _outline_type()
