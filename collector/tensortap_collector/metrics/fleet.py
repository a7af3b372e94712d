"""The fleet's metric families: the store's counters, issues, and what heartbeats say."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tensortap_collector.analyze.facts import Rows
from tensortap_collector.analyze.gpu_causes import throttled_share
from tensortap_collector.analyze.metrics import (
    FAILED,
    MAX_LABEL,
    MAX_SERIES,
    OTHER,
    SUM,
    Family,
)
from tensortap_collector.analyze.values import clip
from tensortap_collector.store import Status
from tensortap_collector.store.heartbeats import HeartbeatHeader, StoredHeartbeat, latest
from tensortap_collector.store.issue_parts import IssueState, IssueStatus
from tensortap_proto.attributes import DURATION_BOUNDS
from tensortap_proto.fleet_pb2 import Gpu
from tensortap_proto.gpu_readings import THROTTLE_REASONS

_BOUNDS = [*(floatToGoString(bound / 1e9) for bound in DURATION_BOUNDS), "+Inf"]  # type: ignore[no-untyped-call]
_STATES = ("backlog", "parked", "exported", "lost", "dropped")
_LISTED = 20  # of each kind, so that a flood of errors hides no tensor issue
_MAX_GPUS = 500
_GPU_LABELS = ("gpu", "gpu_model", "host")
_GPU_FIELDS = (
    ("temperature_celsius", "temperature_celsius", "The GPU's temperature."),
    ("memory_used_bytes", "memory_used_bytes", "The GPU's memory in use."),
    ("memory_total_bytes", "memory_total_bytes", "The GPU's memory."),
    ("ecc_corrected", "ecc_corrected_errors", "ECC errors that were corrected."),
    ("ecc_uncorrected", "ecc_uncorrected_errors", "ECC errors that were not corrected."),
)
_READING_FIELDS = (  # with the factor to the metric's unit
    ("utilization_percent", "utilization_ratio", 0.01, "The share of time in which a kernel ran."),
    ("sm_clock_mhz", "sm_clock_hertz", 1e6, "The clock of the GPU's multiprocessors."),
    ("memory_clock_mhz", "memory_clock_hertz", 1e6, "The clock of the GPU's memory."),
    ("power_watts", "power_watts", 1, "What the GPU draws."),
    ("power_limit_watts", "power_limit_watts", 1, "The power limit that is enforced."),
    ("pcie_generation", "pcie_generation", 1, "The PCIe generation. An idle GPU lowers it."),
    ("pcie_width", "pcie_lanes", 1, "The width of the PCIe link."),
    ("pcie_replays", "pcie_replays", 1, "PCIe replays so far."),
    ("nvlinks", "nvlinks", 1, "NVLinks that are up."),
    ("nvlink_errors", "nvlink_errors", 1, "NVLink errors so far."),
)
_BRAKING = ("hardware_slowdown", "thermal", "hardware_thermal", "power_brake")

Point = tuple[Sequence[str], float]


def gauge(name: str, meaning: str, labels: Sequence[str], points: Iterable[Point]) -> Metric:
    """A gauge with these points, which the caller bounds. Of equal labels, the first stands."""
    found: dict[tuple[str, ...], float] = {}
    for key, value in points:
        found.setdefault(tuple(key), value)
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for key, value in found.items():
        family.add_sample(name, dict(zip(labels, key, strict=True)), value)
    return family


def total(
    name: str, meaning: str, labels: Sequence[str], points: Iterable[Point], *, fixed: int = 0
) -> Metric:
    """A gauge that adds its points up. Past the limit, only the last `fixed` labels are kept."""
    sums: dict[tuple[str, ...], float] = {}
    free = len(labels) - fixed
    for given, value in points:
        key = shortened(given)
        if len(sums) >= MAX_SERIES and key not in sums:
            key = (OTHER,) * free + key[free:]
        sums[key] = sums.get(key, 0) + value
    return gauge(name, meaning, labels, sums.items())


def shortened(labels: Iterable[str]) -> tuple[str, ...]:
    return tuple(clip(label, MAX_LABEL) for label in labels)


def of_series(rows: Rows) -> Iterator[Metric]:
    def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(name, meaning, labels=["service", "model", *labels])

    durations = HistogramMetricFamily(
        "tensortap_event_duration_seconds",
        "How long events took, unsampled ones included. Other SDKs' are estimated from tracestate.",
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
    yield CounterMetricFamily(
        "tensortap_store_index_errors",
        "Batches that were stored, but that queries or issue counts miss a part of.",
        value=status.index_errors,
    )
    yield gauge(
        "tensortap_store_bytes", "How much of its budget the store uses.", [], [((), status.bytes)]
    )
    yield gauge("tensortap_store_limit_bytes", "The store's budget.", [], [((), status.max_bytes)])
    yield gauge(
        "tensortap_destination_items",
        "Spans, log records and data points: backlog, parked, exported, lost or dropped.",
        ["destination", "state"],
        (((d.name, state), getattr(d, state)) for d in status.destinations for state in _STATES),
    )


def of_issues(states: Mapping[str, IssueState], public_url: str | None) -> Iterator[Metric]:
    latest = sorted(states.items(), key=lambda pair: -pair[1].last_seen)
    yield total(
        "tensortap_issues",
        "Issues in the store.",
        ["service", "kind", "status"],
        (((state.head.service, state.head.kind, state.status), 1) for _, state in latest),
        fixed=2,
    )
    listed: Counter[str] = Counter()
    points: list[Point] = []
    for issue_id, state in latest:
        head = state.head
        if state.status in (IssueStatus.OPEN, IssueStatus.REGRESSED):
            listed[head.kind] += 1
            if listed[head.kind] <= _LISTED:
                labels = shortened((head.service, head.kind, state.status, issue_id, head.title))
                url = f"{public_url}/issues/{issue_id}" if public_url else ""
                points.append(((*labels, url), state.last_seen / 1e6))
    yield gauge(
        "tensortap_issue_last_seen_timestamp_seconds",
        "When each of the latest open or regressed issues last occurred.",
        ["service", "kind", "status", "issue", "title", "url"],
        points,
    )


def of_workers(
    headers: Iterable[HeartbeatHeader], live: Sequence[StoredHeartbeat]
) -> Iterator[Metric]:
    yield total(
        "tensortap_workers",
        "Workers that send heartbeats.",
        ["service", "state"],
        (((header.service, header.state.name.lower()), 1) for header in latest(headers).values()),
        fixed=1,
    )
    yield total(
        "tensortap_model_workers",
        "Live workers that hold a model.",
        ["service", "model", "version"],
        (
            ((stored.header.service, *model), 1)
            for stored in live
            for model in {(each.name, each.version) for each in stored.heartbeat.models}
        ),
    )
    yield total(
        "tensortap_worker_dropped_records",
        "Records that live workers have lost since they started.",
        ["service"],
        (((stored.header.service,), stored.heartbeat.dropped) for stored in live),
    )
    yield total(
        "tensortap_worker_spool_bytes",
        "What waits on live workers' disks.",
        ["service"],
        (((stored.header.service,), stored.heartbeat.spool_bytes) for stored in live),
    )
    yield _layers(live)
    yield from _gpus(live)


def _layers(live: Sequence[StoredHeartbeat]) -> Metric:
    found: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    depths: dict[tuple[str, str, str], int] = {}
    for stored in live:
        for model in stored.heartbeat.models:
            service, name = stored.header.service, model.name
            for depth, layer in enumerate(model.layers):
                if layer.rms and math.isfinite(rms := layer.rms[-1]):
                    found[key := (service, name, layer.name)].append(rms)
                    depths.setdefault(key, depth)
    return gauge(
        "tensortap_tensor_rms",
        "A layer's latest root mean square, on the lowest and the highest replica.",
        ["service", "model", "layer", "replica"],
        (
            ((*shortened(key), replica), pick(found[key]))
            for key in heapq.nsmallest(MAX_SERIES, found, key=lambda key: (depths[key], key))
            for replica, pick in (("lowest", min), ("highest", max))
        ),
    )


def _gpus(live: Sequence[StoredHeartbeat]) -> Iterator[Metric]:
    # Workers may share a GPU, and the last one heard knows best.
    gpus = {
        gpu.uuid: (shortened((gpu.uuid, gpu.model, stored.worker.host)), gpu)
        for stored in sorted(live, key=lambda stored: stored.header.seen)
        for gpu in stored.heartbeat.gpus
    }.values()
    counts = (((gpu.model,), 1) for _, gpu in gpus)
    yield total("tensortap_gpus", "GPUs of live workers.", ["gpu_model"], counts)
    worst = heapq.nlargest(_MAX_GPUS, gpus, key=lambda pair: _concern(pair[1]))
    for field, name, meaning in _GPU_FIELDS:
        points = ((key, getattr(gpu, field)) for key, gpu in worst if gpu.HasField(field))
        yield gauge(f"tensortap_gpu_{name}", meaning, _GPU_LABELS, points)
    read = [(key, gpu.readings) for key, gpu in worst if gpu.readings]
    for field, name, factor, meaning in _READING_FIELDS:
        last = ((key, readings[-1]) for key, readings in read if readings[-1].HasField(field))
        scaled = ((key, getattr(reading, field) * factor) for key, reading in last)
        yield gauge(f"tensortap_gpu_{name}", meaning, _GPU_LABELS, scaled)
    yield gauge(
        "tensortap_gpu_throttled_ratio",
        "The share of the GPU's latest readings with this throttle reason, if there are any.",
        [*_GPU_LABELS, "reason"],
        (
            ((*key, reason), share)
            for key, readings in read
            for reason in THROTTLE_REASONS
            if (share := throttled_share(readings, reason))
        ),
    )


def of_xids(heard: Iterable[StoredHeartbeat]) -> Iterator[Metric]:
    """Of all that have used a GPU: a worker that replaces one that an Xid ended has seen none."""
    times: dict[tuple[str, ...], int] = {}
    for stored in heard:
        for gpu in stored.heartbeat.gpus:
            for xid in gpu.xids:
                key = shortened((gpu.uuid, gpu.model, stored.worker.host, str(xid.code)))
                times[key] = max(times.get(key, 0), xid.time_unix_micro)
    newest = heapq.nlargest(_MAX_GPUS, times, key=times.__getitem__)
    yield gauge(
        "tensortap_gpu_last_xid_timestamp_seconds",
        "When the GPU last reported this Xid.",
        [*_GPU_LABELS, "xid"],
        ((key, times[key] / 1e6) for key in newest),
    )


def _concern(gpu: Gpu) -> tuple[int, int, bool, int]:
    last_xid = max((xid.time_unix_micro for xid in gpu.xids), default=0)
    is_braked = any(throttled_share(gpu.readings, reason) for reason in _BRAKING)
    return last_xid, gpu.ecc_uncorrected, is_braked, gpu.temperature_celsius
