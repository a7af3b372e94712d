"""The counters and histograms that the store keeps, and its own state."""

import itertools
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tensortap_collector.analyze.measures import FAILED, SUM, Family, Rows
from tensortap_collector.metrics.families import gauge
from tensortap_collector.store.status import Status
from tensortap_proto.attributes import DURATION_BOUNDS

_BOUNDS = [*(floatToGoString(bound / 1e9) for bound in DURATION_BOUNDS), "+Inf"]  # type: ignore[no-untyped-call]
_STATES = ("backlog", "parked", "exported", "lost", "dropped")


def of_series(rows: Rows) -> Iterator[Metric]:
    def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(name, meaning, labels=["service", "model", *labels])

    durations = HistogramMetricFamily(
        "tensortap_event_duration_seconds",
        "How long events took, those that sampling left out included.",
        labels=["service", "model", "event"],
    )
    failures = counter("tensortap_event_errors", "Events that ended with an error.", "event")
    plain: dict[str, CounterMetricFamily] = {
        Family.ERRORS: counter("tensortap_errors", "Occurrences of issues.", "kind"),
        Family.ANOMALIES: counter("tensortap_tensor_anomalies", "Anomalies reported.", "kind"),
        Family.STEPS: counter("tensortap_tensor_steps", "Steps in healthy summaries."),
    }
    for (family, *labels), row in sorted(rows.items()):
        if family == Family.EVENTS:
            buckets = list(zip(_BOUNDS, itertools.accumulate(row[:SUM]), strict=True))
            durations.add_metric(labels, buckets, row[SUM] / 1e9)
            failures.add_metric(labels, row[FAILED])
        elif family in plain:  # a newer collector may have stored others
            plain[family].add_metric(labels[:2] if family == Family.STEPS else labels, row[0])
    yield from (durations, failures, *plain.values())


def of_status(status: Status) -> Iterator[Metric]:
    stored = CounterMetricFamily(
        "tensortap_stored_items", "Spans, log records and data points accepted.", labels=["signal"]
    )
    for signal, items in status.stored.items():
        stored.add_metric([signal.value], items)
    yield stored
    yield gauge(
        "tensortap_store_bytes", "What the store spends of its budget.", [], [((), status.bytes)]
    )
    yield gauge("tensortap_store_limit_bytes", "The store's budget.", [], [((), status.max_bytes)])
    yield gauge(
        "tensortap_destination_items",
        "Spans, log records and data points by what became of them.",
        ["destination", "state"],
        (((d.name, state), getattr(d, state)) for d in status.destinations for state in _STATES),
    )
