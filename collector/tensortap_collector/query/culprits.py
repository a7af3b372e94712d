"""Tells which workers and GPUs a replica's trouble comes from, and whether to drain them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensortap_collector.analyze.replicas import runs_model
from tensortap_collector.query.fleet import FleetWorker
from tensortap_proto.fleet_pb2 import Gpu

GPU_FAULT = "gpu_fault"

_DRAINED_SHARE = 4  # One in so many replicas of a version may be drained at once.
# After these a GPU needs a reset or a repair. The others are contained, or warn of wear.
_GRAVE_XIDS = frozenset({48, 64, 74, 79, 95, 119, 120})


class Reason(NamedTuple):
    """One reason why a replica is not healthy."""

    health: str  # that it leads to
    code: str  # for programs; the kind of issue, where there is one
    text: str
    worker: str | None = None
    issue: str | None = None
    blames: bool = False  # The worker is the cause, and does not merely show the trouble.
    gpu: str = ""  # the UUID, if it is about one


class Culprit(NamedTuple):
    """A worker that causes its replica's trouble."""

    member: FleetWorker
    gpu: Gpu | None  # None if it has none, or several of which none stands out
    reason: str  # a code
    drain: bool


class DrainLimit:
    """Decides whether a troubled replica may be drained, by how many others are troubled too.

    Trouble that many replicas of a version share lies in the version or its traffic. Draining them
    would take the service down and cure nothing. So would draining its only replica.
    """

    def __init__(self) -> None:
        self._running: Counter[object] = Counter()
        self._troubled: Counter[object] = Counter()

    def add(self, members: Sequence[FleetWorker], *, is_troubled: bool) -> None:
        if any(one.state == "live" for one in members):
            self._running[version := version_of(members)] += 1
            self._troubled[version] += is_troubled

    def allows(self, members: Sequence[FleetWorker]) -> bool:
        running = self._running[version := version_of(members)]
        return running > 1 and self._troubled[version] <= max(running // _DRAINED_SHARE, 1)


def culprits_of(
    members: Sequence[FleetWorker], reasons: Sequence[Reason], *, may_drain: bool
) -> list[Culprit]:
    """A GPU's own fault is drained whatever else is wrong."""
    by_id, found = {one.worker.id: one for one in members}, {}
    for reason in reasons:
        if reason.blames and (member := by_id.get(reason.worker or "")):
            gpus = [gpu for gpu in gpus_of(member) if reason.gpu in ("", gpu.uuid)]
            gpu = gpus[0] if len(gpus) == 1 else None
            drain = may_drain or reason.code == GPU_FAULT
            found[reason.worker, reason.gpu, reason.code] = Culprit(member, gpu, reason.code, drain)
    return list(found.values())


def gpus_of(member: FleetWorker) -> Sequence[Gpu]:
    """A front end may watch every GPU that it can see, and uses none."""
    worker, watched = member.worker, member.heartbeat.gpus
    if not runs_model(worker):
        return ()
    return list(watched) or ([Gpu(uuid=worker.gpu)] if worker.gpu else [])


def is_broken(gpu: Gpu) -> bool:
    return bool(gpu.ecc_uncorrected) or any(xid.code in _GRAVE_XIDS for xid in gpu.xids)


def version_of(members: Sequence[FleetWorker]) -> frozenset[tuple[str, ...]]:
    """Equal for the replicas that run the same thing."""
    return frozenset(
        (one.worker.service, one.worker.service_version, *model)
        for one in members
        if runs_model(one.worker)
        for model in one.models or [("", "")]
    )
