"""The metric families of replicas' health, for alerts and for whatever drains hosts."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from tensortap_collector.analyze.replicas import runs_model
from tensortap_collector.metrics.fleet import Point, gauge, shortened, total
from tensortap_collector.query.culprits import gpus_of
from tensortap_collector.query.fleet import FleetWorker
from tensortap_collector.query.replicas import FleetReplica
from tensortap_proto.fleet_pb2 import Gpu

_MAX_SERIES = 2000  # of each family
_REPLICA = ("service", "replica")
_PLACE = ("host", "pod", "rank", "gpu", "gpu_index")


def of_replicas(replicas: Sequence[FleetReplica]) -> Iterator[Metric]:
    """`replicas` has the worst first, so those are the last to be left out."""
    # What has ended stays listed for days, and would keep its alerts firing.
    present = [one for one in replicas if one.is_present and one.health != "stopped"]
    yield total(
        "tensortap_replicas",
        "Replicas that run, or that failed in the last 10 minutes.",
        ["service", "health"],
        (((one.service, one.health), 1) for one in present),
        fixed=1,
    )
    left_out: list[Point] = []

    def family(name: str, meaning: str, labels: Sequence[str], points: list[Point]) -> Metric:
        left_out.append(((name,), max(len(points) - _MAX_SERIES, 0)))
        kept = ((shortened(key), value) for key, value in points[:_MAX_SERIES])
        return gauge(name, meaning, [*_REPLICA, *labels], kept)

    yield family(
        "tensortap_replica_health",
        "1 for each GPU or rank of a replica, with the whole replica's health.",
        ["health", *_PLACE],
        [
            ((one.service, one.id, one.health, *_place(member, gpu)), 1)
            for one in present
            for member in [each for each in one.members if runs_model(each.worker)] or one.members
            for gpu in gpus_of(member) or [Gpu()]
        ],
    )
    yield family(
        "tensortap_replica_reason",
        "1 for each reason why a replica is not healthy.",
        ["health", "reason"],
        [
            ((one.service, one.id, *pair), 1)
            for one in present
            for pair in dict.fromkeys((reason.health, reason.code) for reason in one.reasons)
        ],
    )
    culprits = [(one, culprit) for one in present for culprit in one.culprits]
    yield family(
        "tensortap_replica_culprit",
        "The worker and GPU that a replica's trouble comes from: 1 to drain it, and 0 not to.",
        ["reason", *_PLACE],
        [
            ((one.service, one.id, found.reason, *_place(found.member, found.gpu)), found.drain)
            for one, found in sorted(culprits, key=lambda pair: not pair[1].drain)
        ],
    )
    ratios: list[Point] = [
        ((one.service, one.id, pace.model, pace.version), pace.factor)
        for one in present
        for pace in one.paces
        if pace.factor is not None
    ]
    yield family(
        "tensortap_replica_step_time_ratio",
        "A replica's step time over its peers' at the same load.",
        ["model", "version"],
        sorted(ratios, key=lambda point: -point[1]),
    )
    meaning = "Series of a replica metric that its limit leaves out."
    yield gauge("tensortap_replica_series_left_out", meaning, ["metric"], left_out)


def _place(member: FleetWorker, gpu: Gpu | None) -> tuple[str, ...]:
    worker = member.worker
    index = str(gpu.index) if gpu and gpu.HasField("index") else ""
    return worker.host, worker.pod, worker.rank, gpu.uuid if gpu else "", index
