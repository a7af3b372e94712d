"""Reads all workers of the fleet, and adds up their models, GPUs and dropped records."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensortap_collector.analyze.peers import Replica
from tensortap_collector.analyze.replicas import readable_name
from tensortap_collector.analyze.variants import Lists, disputed_digests, without_equals
from tensortap_collector.store import Store
from tensortap_collector.store.fleet import (
    SeenWorker,
)
from tensortap_collector.store.heartbeats import StoredHeartbeat
from tensortap_proto.fleet_pb2 import Check, Gpu, Heartbeat
from tensortap_proto.stored_pb2 import Worker

UNKNOWN_STATE = "unknown"  # of a worker that sends no heartbeats
STATES = ("live", "vanished", "unreachable", "left", UNKNOWN_STATE)
LOST_STATES = ("vanished", "unreachable")

_SILENCE = 5 * 60 * 10**6  # after which one that sends no heartbeats is taken to have ended
_NO_HEARTBEAT = Heartbeat()

# How long a reading of the fleet may be reused: from so many workers on, for so many seconds.
Lifetimes = Sequence[tuple[int, float]]


@dataclass(frozen=True, slots=True)
class FleetWorker:
    """A worker with its latest heartbeat, and what lists sort and search it by."""

    worker: Worker
    state: str
    last_seen: int
    heartbeat: Heartbeat  # empty if it sends none
    stored: StoredHeartbeat | None
    models: Sequence[tuple[str, str]]  # each name and version
    faults: Sequence[str]  # of its GPUs
    impaired: Sequence[str]  # its checks that are partial or unavailable, as "probes partial"
    words: str  # what a search looks through, casefolded, each value between two newlines

    @property
    def name(self) -> str:
        return readable_name(self.worker)

    @property
    def is_recent(self) -> bool:
        return self.last_seen > time.time_ns() // 1000 - _SILENCE

    @property
    def urgency(self) -> tuple[bool, ...]:
        """Sorts lowest for those that need a look. One that left on purpose is history."""
        lost = self.state in LOST_STATES or self.heartbeat.crashed
        is_history = self.state == "left" and not lost
        return is_history, not self.faults, not lost, not self.heartbeat.dropped, not self.impaired


@dataclass(frozen=True, slots=True)
class ModelTotal:
    """One version of a model, added up over a service's running workers."""

    service: str
    name: str
    version: str
    workers: int
    steps: int
    uncompared: int  # workers whose layers are not compared, for want of equal weights


@dataclass(frozen=True, slots=True)
class GpuTotal:
    """The GPUs of one type, added up."""

    model: str
    count: int
    used_bytes: int
    total_bytes: int
    hottest: int | None
    faulty: int


def lifetime_of(size: int, lifetimes: Lifetimes) -> float:
    """In seconds, for a fleet of `size` workers."""
    return max((seconds for least, seconds in lifetimes if size >= least), default=0)


class WorkerList:
    """Reads all workers, and caches them for callers that allow it: a large fleet takes seconds."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading = asyncio.Lock()
        self._members: Sequence[FleetWorker] = ()
        self._read_at = 0.0

    async def members(self, lifetimes: Lifetimes = ()) -> Sequence[FleetWorker]:
        """The most urgent first, and then by service and id."""
        if self._is_stale(lifetimes):  # Or else another's reading is not worth waiting for.
            async with self._reading:
                if self._is_stale(lifetimes):
                    self._members = await self._read()
                    self._read_at = time.monotonic()
        return self._members

    def _is_stale(self, lifetimes: Lifetimes) -> bool:
        return time.monotonic() - self._read_at >= lifetime_of(len(self._members), lifetimes)

    async def _read(self) -> list[FleetWorker]:
        members = (
            _member(seen, [(model.name, model.version) for model in held])
            for seen, held in await self._store.fleet.everyone()
        )
        return await asyncio.to_thread(sorted, members, key=lambda member: member.urgency)


def faults_of(gpu: Gpu) -> list[str]:
    faults = [f"Xid {code}" for code in sorted({xid.code for xid in gpu.xids})]
    return [*faults, f"{gpu.ecc_uncorrected:,} uncorrected ECC"] if gpu.ecc_uncorrected else faults


def state_of(check: Check) -> str:
    """A state that only a newer agent knows must not pass for one that is on."""
    known = check.state in Check.State.values()
    return Check.State.Name(check.state if known else Check.UNAVAILABLE).lower()


async def lists_to_compare(store: Store, replicas: Iterable[Replica]) -> Lists:
    """The checksums that tell whether replicas with no common digest are equal enough."""
    digests = await asyncio.to_thread(lambda: disputed_digests(without_equals(replicas, {})))
    return await store.fleet.parameters.read(digests)


def replicas_of(members: Iterable[FleetWorker]) -> Iterator[Replica]:
    for member in members:
        if member.state in ("live", UNKNOWN_STATE):
            yield from (Replica(member.worker, model) for model in member.heartbeat.models)


def model_totals(members: Sequence[FleetWorker], lists: Lists | None = None) -> list[ModelTotal]:
    workers: Counter[tuple[str, str, str]] = Counter()
    steps: Counter[tuple[str, str, str]] = Counter()
    for member in members:
        if member.state in ("live", UNKNOWN_STATE):
            service = member.worker.service
            workers.update({(service, *model) for model in member.models})
            for model in member.heartbeat.models:
                steps[service, model.name, model.version] += model.steps
    uncompared = Counter(
        (one.worker.service, one.model.name, one.model.version)
        for one in without_equals(replicas_of(members), lists or {})
    )
    return [ModelTotal(*key, workers[key], steps[key], uncompared[key]) for key in sorted(workers)]


def gpu_totals(members: Iterable[FleetWorker]) -> list[GpuTotal]:
    """A GPU that several workers share counts once, by its latest reading and all their Xids."""
    latest: dict[object, Gpu] = {}
    for member in sorted(members, key=lambda member: member.last_seen):
        for number, gpu in enumerate(member.heartbeat.gpus if member.state != "left" else ()):
            key = gpu.uuid or (member.worker.id, number)
            latest[key] = Gpu(xids=latest[key].xids if key in latest else ())
            latest[key].MergeFrom(gpu)
    by_model = defaultdict(list)
    for gpu in latest.values():
        by_model[gpu.model].append(gpu)
    return [gpu_total(by_model[model]) for model in sorted(by_model)]


def gpu_total(gpus: Sequence[Gpu]) -> GpuTotal:
    return GpuTotal(
        model=gpus[0].model,
        count=len(gpus),
        used_bytes=sum(gpu.memory_used_bytes for gpu in gpus),
        total_bytes=sum(gpu.memory_total_bytes for gpu in gpus),
        hottest=max(gpu.temperature_celsius for gpu in gpus) or None,
        faulty=sum(1 for gpu in gpus if gpu.xids or gpu.ecc_uncorrected),
    )


def drop_totals(members: Iterable[FleetWorker]) -> list[tuple[str, int, int]]:
    """Each cause with its count and its number of workers, the largest count first."""
    counts: Counter[str] = Counter()
    workers: Counter[str] = Counter()
    for member in members:
        for cause, count in member.heartbeat.counters.items():
            if count:
                counts[cause] += count
                workers[cause] += 1
    return [(cause, count, workers[cause]) for cause, count in counts.most_common()]


def _member(seen: SeenWorker, held: Sequence[tuple[str, str]]) -> FleetWorker:
    worker = seen.worker
    heartbeat = seen.latest.heartbeat if seen.latest else _NO_HEARTBEAT
    # The store forgets what a vanished worker held, but its last heartbeat says.
    models = held or sorted({(model.name, model.version) for model in heartbeat.models})
    faults = list(dict.fromkeys(fault for gpu in heartbeat.gpus for fault in faults_of(gpu)))
    unsound = (one for one in heartbeat.checks if one.state not in (Check.ON, Check.OFF))
    impaired = list(dict.fromkeys(f"{one.name} {state_of(one)}" for one in unsound))
    words = [worker.id, worker.host, worker.pod, worker.gpu, worker.gpu_model, worker.gpu_driver]
    words += (readable_name(worker), worker.replica, worker.role)
    words += (value for gpu in heartbeat.gpus for value in (gpu.uuid, gpu.model))
    words += (f"{one.name}:{state_of(one)}" for one in heartbeat.checks)
    words += (f"{name}:{version}" for name, version in models)
    words += (cause for cause, count in heartbeat.counters.items() if count)
    if impaired:
        words += ["impaired", *impaired]
    if heartbeat.crashed:
        words.append("crashed")
    return FleetWorker(
        worker=worker,
        state=seen.latest.header.state.name.lower() if seen.latest else UNKNOWN_STATE,
        last_seen=seen.last_seen,
        heartbeat=heartbeat,
        stored=seen.latest,
        models=models,
        faults=faults,
        impaired=impaired,
        words="\n".join(["", *words, *faults, ""]).casefold(),
    )
