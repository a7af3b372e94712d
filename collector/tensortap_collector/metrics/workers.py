"""What heartbeats say, as gauges: workers, their models' layers, and their GPUs."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import Metric

from tensortap_collector.analyze.measures import MAX_SERIES
from tensortap_collector.metrics.families import gauge, shortened, total
from tensortap_collector.store.fleet_beats import Beat, Pulse, latest
from tensortap_proto.fleet_pb2 import Gpu

_MAX_GPUS = 500
_GPU_LABELS = ("gpu", "gpu_model", "host")
_GPU_FIELDS = (
    ("temperature_celsius", "temperature_celsius", "The GPU's temperature."),
    ("memory_used_bytes", "memory_used_bytes", "The GPU's memory in use."),
    ("memory_total_bytes", "memory_total_bytes", "The GPU's memory."),
    ("ecc_corrected", "ecc_corrected_errors", "Corrected since the driver was loaded."),
    ("ecc_uncorrected", "ecc_uncorrected_errors", "Uncorrected since the driver was loaded."),
)


def of_workers(pulses: Iterable[Pulse], live: Sequence[Beat]) -> Iterator[Metric]:
    yield total(
        "tensortap_workers",
        "Workers that send heartbeats.",
        ["service", "state"],
        (((pulse.service, pulse.state.name.lower()), 1) for pulse in latest(pulses).values()),
        fixed=1,
    )
    yield total(
        "tensortap_model_workers",
        "Live workers that hold a model.",
        ["service", "model", "version"],
        (
            ((beat.pulse.service, *model), 1)
            for beat in live
            for model in {(each.name, each.version) for each in beat.heartbeat.models}
        ),
    )
    yield total(
        "tensortap_worker_dropped_records",
        "Records that live workers have lost since they started.",
        ["service"],
        (((beat.pulse.service,), beat.heartbeat.dropped) for beat in live),
    )
    yield total(
        "tensortap_worker_spool_bytes",
        "What waits on live workers' disks.",
        ["service"],
        (((beat.pulse.service,), beat.heartbeat.spool_bytes) for beat in live),
    )
    yield _layers(live)
    yield from _gpus(live)


def _layers(live: Sequence[Beat]) -> Metric:
    found: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    depths: dict[tuple[str, str, str], int] = {}
    for beat in live:
        for model in beat.heartbeat.models:
            service, name = beat.pulse.service, model.name
            for depth, layer in enumerate(model.layers):
                if layer.rms and math.isfinite(rms := layer.rms[-1]):
                    found[key := (service, name, layer.name)].append(rms)
                    depths.setdefault(key, depth)
    return gauge(
        "tensortap_tensor_rms",
        "A layer's root mean square in the latest window.",
        ["service", "model", "layer", "replica"],
        (
            ((*shortened(key), replica), pick(found[key]))
            for key in heapq.nsmallest(MAX_SERIES, found, key=lambda key: (depths[key], key))
            for replica, pick in (("lowest", min), ("highest", max))
        ),
    )


def _gpus(live: Sequence[Beat]) -> Iterator[Metric]:
    # Workers may share a GPU, and the last one heard knows best.
    gpus = {
        gpu.uuid: (shortened((gpu.uuid, gpu.model, beat.worker.host)), gpu)
        for beat in sorted(live, key=lambda beat: beat.pulse.seen)
        for gpu in beat.heartbeat.gpus
    }.values()
    counts = (((gpu.model,), 1) for _, gpu in gpus)
    yield total("tensortap_gpus", "GPUs of live workers.", ["gpu_model"], counts)
    worst = heapq.nlargest(_MAX_GPUS, gpus, key=lambda pair: _concern(pair[1]))
    for field, name, meaning in _GPU_FIELDS:
        points = ((key, getattr(gpu, field)) for key, gpu in worst if gpu.HasField(field))
        yield gauge(f"tensortap_gpu_{name}", meaning, _GPU_LABELS, points)
    xids = ((key, max(g.xids, key=lambda xid: xid.time_unix_micro)) for key, g in worst if g.xids)
    yield gauge(
        "tensortap_gpu_last_xid_timestamp_seconds",
        "When the GPU's latest Xid was reported.",
        [*_GPU_LABELS, "xid"],
        (((*key, str(xid.code)), xid.time_unix_micro / 1e6) for key, xid in xids),
    )


def _concern(gpu: Gpu) -> tuple[int, int, int]:
    last_xid = max((xid.time_unix_micro for xid in gpu.xids), default=0)
    return last_xid, gpu.ecc_uncorrected, gpu.temperature_celsius
