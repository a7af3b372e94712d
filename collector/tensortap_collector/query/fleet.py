"""The routes about the fleet: its workers, with their models and GPUs, and live settings."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.peers import Replica
from tensortap_collector.analyze.replicas import readable_name, replica_of
from tensortap_collector.analyze.values import MAX_NAME
from tensortap_collector.analyze.variants import Lists, disputed_digests, without_equals
from tensortap_collector.query import canaries, step_times
from tensortap_collector.query.params import (
    PAGING,
    BadParameter,
    Json,
    NotFound,
    Parameters,
    json_body,
    listed,
    route,
)
from tensortap_collector.query.shapes import optionals, texts, timestamp
from tensortap_collector.store import Store
from tensortap_collector.store.fleet import (
    MAX_SETTINGS,
    LiveSetting,
    Location,
    SeenModel,
    SeenWorker,
)
from tensortap_collector.store.heartbeats import State, StoredHeartbeat
from tensortap_proto.fleet_pb2 import Check, Gpu, GpuReading, Heartbeat, Model, Setting
from tensortap_proto.gpu_readings import throttle_reasons
from tensortap_proto.stored_pb2 import Worker

UNKNOWN_STATE = "unknown"  # of a worker that sends no heartbeats
STATES = ("live", "vanished", "unreachable", "left", UNKNOWN_STATE)
LOST_STATES = ("vanished", "unreachable")

_LARGE = 1000
_SILENCE = 5 * 60 * 10**6  # after which one that sends no heartbeats is taken to have ended
_NO_HEARTBEAT = Heartbeat()


@dataclass(frozen=True, slots=True)
class FleetWorker:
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
    service: str
    name: str
    version: str
    workers: int
    steps: int
    uncompared: int  # workers whose layers are not compared, for want of equal weights


@dataclass(frozen=True, slots=True)
class GpuTotal:
    """Of one GPU model."""

    model: str
    count: int
    used_bytes: int
    total_bytes: int
    hottest: int | None
    faulty: int


class WorkerList:
    """Reads the fleet. A large one takes seconds, so it is kept; a small one is never stale."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading = asyncio.Lock()
        self._members: Sequence[FleetWorker] = ()
        self._read_at = 0.0

    async def members(self, *, max_age: float) -> Sequence[FleetWorker]:
        """The most urgent first, and then by service and id. `max_age` is in seconds."""
        if self._is_stale(max_age):  # Or else another's reading is not worth waiting for.
            async with self._reading:
                if self._is_stale(max_age):
                    self._members = await self._read()
                    self._read_at = time.monotonic()
        return self._members

    def _is_stale(self, max_age: float) -> bool:
        return len(self._members) < _LARGE or time.monotonic() - self._read_at > max_age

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


_STATES = {state.name.lower(): state for state in State}
_LATEST_TIME = 2**57  # microseconds, and within the years that a date can show


def routes(store: Store) -> list[Route]:
    return [
        route(store, "workers", _workers),
        route(store, "models", _models),
        *_setting_routes(store),
    ]


async def _workers(store: Store, request: Request) -> Json:
    """The workers. `configuration`, `step_times` and the canary's verdict come only with `worker`.

    workers: `id`, `name`, `service`, `service_version`, `replica`, `role`, `host`, `pod`, `pid`,
        `rank`, `gpu`, `gpu_model`, `gpu_driver`, `last_seen`, `state`, `configuration`, `checks`
        (`name`, `model`, `state`, `reason`).
    workers.heartbeat: `started_at`, `steps`, `stuck`, `crashed`, `dropped`, `counters`,
        `spool_bytes`, `settings`, `relay`, `collector`.
    heartbeat.models: `name`, `version`, `steps`, `step_kind`, and the weights' `digest`, `bytes`,
        `shard`, `revision`, `updating`.
    models.canary: `runs`, `age_seconds`, `dtype`, `layers`, `loss`, `state` (`sound`, `wrong`,
        `unknown`), `reason`, `layer`.
    models.step_times: `hardware`, `waiting_share`, and `recent` and `all` buckets with `phase`,
        `tokens`, `sequences`, `context`, `attended`, `load`, `clock`, `steps`, `graph_steps`,
        `eager_steps`, `typical_seconds`, `mean_seconds`.
    heartbeat.gpus: `uuid`, `index`, `model`, `memory_used_bytes`, `memory_total_bytes`,
        `temperature_celsius`, `ecc_corrected`, `ecc_uncorrected`, `xids` (`code`, `time`).
    gpus.reading, gpus.usual: `utilization_percent`, `throttle_reasons`, `sm_clock_mhz`,
        `memory_clock_mhz`, `power_watts`, `power_limit_watts`, `pcie_generation`, `pcie_width`,
        `pcie_replays`, `nvlinks`, `nvlink_errors`.
    """
    given = Parameters(request, "service", "worker", "state", *PAGING)
    page = await store.fleet.workers(
        service=given.text("service"),
        worker=given.text("worker"),
        states={_STATES[name] for name in given.choices("state", list(_STATES))},
        limit=given.limit(),
        after=given.cursor(),
    )
    answer = listed("workers", page, full_worker_shape if given.text("worker") else worker_shape)
    for worker in answer["workers"] if given.text("worker") else ():
        await canaries.add_verdicts(store, worker)
        await step_times.add_to(store, worker)
    return answer


async def _models(store: Store, request: Request) -> Json:
    """The models that are loaded. `uncompared` counts workers whose weights vary too much to
    compare.

    models: `name`, `version`, `service`, `workers`, `uncompared`, `outputs`, `last_seen`,
        `locations` (`worker`, `host`, `pod`, `rank`, `gpu`, `providers`, `loaded_at`).
    """
    given = Parameters(request, "service", "model", "worker", *PAGING)
    page = await store.fleet.models(
        service=given.text("service"),
        model=given.text("model"),
        worker=given.text("worker"),
        limit=given.limit(),
        after=given.cursor(),
    )
    replicas = (replica for found in page.items for replica in _live_replicas(found))
    lists = await lists_to_compare(store, replicas)
    return listed("models", page, lambda found: _model(found, lists))


def worker_shape(found: SeenWorker) -> Json:
    return {
        **texts(found.worker, *(field.name for field in Worker.DESCRIPTOR.fields)),
        "name": readable_name(found.worker),
        "replica": replica_of(found.worker),
        "last_seen": timestamp(found.last_seen),
        "state": found.latest and found.latest.header.state.name.lower(),
        "checks": [_check(one) for one in found.latest.heartbeat.checks] if found.latest else [],
        "heartbeat": found.latest and _heartbeat(found.latest),
    }


def full_worker_shape(found: SeenWorker) -> Json:
    """With its configuration, which would dwarf the rest of a list."""
    settings = found.latest.settings() if found.latest else None
    return {**worker_shape(found), "configuration": settings or None}


def _check(check: Check) -> Json:
    return {
        "name": check.name,
        "model": check.model or None,
        "state": state_of(check),
        "reason": check.reason or None,
    }


def _heartbeat(found: StoredHeartbeat) -> Json:
    heartbeat = found.heartbeat
    return {
        "started_at": _workers_time(heartbeat.started_unix_micro),
        "crashed": heartbeat.crashed,
        "stuck": heartbeat.stuck,
        "steps": heartbeat.steps,
        "models": [_watched(model) for model in heartbeat.models],
        "dropped": heartbeat.dropped,
        "counters": dict(sorted(heartbeat.counters.items())),
        "spool_bytes": heartbeat.spool_bytes,
        "gpus": [_gpu(gpu) for gpu in heartbeat.gpus],
        "settings": list(heartbeat.settings),
        "relay": heartbeat.relay or None,
        "collector": found.header.collector,
    }


def _watched(model: Model) -> Json:
    weights = model.weights
    return {
        **texts(model, "name", "version"),
        "steps": model.steps,
        "digest": f"{weights.digest:016x}" if weights.digest else None,
        "bytes": weights.bytes or None,
        **texts(weights, "shard", "revision"),
        "updating": weights.updating,
        **texts(model, "step_kind"),
        "canary": canaries.shape(model),
    }


def _gpu(gpu: Gpu) -> Json:
    return {
        **texts(gpu, "uuid", "model"),
        **optionals(gpu, "memory_used_bytes", "memory_total_bytes", "temperature_celsius"),
        **optionals(gpu, "ecc_corrected", "ecc_uncorrected", "index"),
        "reading": _reading(gpu.readings[-1]) if gpu.readings else None,
        "usual": _reading(gpu.usual) if gpu.HasField("usual") else None,
        "xids": [
            {"code": xid.code, "time": _workers_time(xid.time_unix_micro)} for xid in gpu.xids
        ],
    }


def _reading(reading: GpuReading) -> Json:
    shown = optionals(reading, *(field.name for field in GpuReading.DESCRIPTOR.fields))
    if reading.HasField("throttle_reasons"):
        shown["throttle_reasons"] = throttle_reasons(reading)
    return shown


def _workers_time(microseconds: int) -> str | None:
    return timestamp(microseconds) if 0 < microseconds < _LATEST_TIME else None


def _live_replicas(found: SeenModel) -> Iterator[Replica]:
    return (
        Replica(place.worker, model)
        for place in found.locations
        if place.latest and place.latest.header.state is State.LIVE
        for model in place.latest.heartbeat.models
        if (model.name, model.version) == (found.name, found.version)
    )


def _model(found: SeenModel, lists: Lists) -> Json:
    return {
        "name": found.name,
        "version": found.version or None,
        "service": found.service,
        "workers": len(found.locations),
        "uncompared": len(without_equals(_live_replicas(found), lists)),
        "outputs": next(
            (list(one.model.outputs) for one in found.locations if one.model.outputs), []
        ),
        "last_seen": timestamp(max(place.last_seen for place in found.locations)),
        "locations": [_location(place) for place in found.locations],
    }


def _location(found: Location) -> Json:
    since = found.model.since
    return {
        "worker": found.worker.id,
        **texts(found.worker, "host", "pod", "rank", "gpu"),
        "providers": list(found.model.providers),
        "loaded_at": None if since is None else timestamp(since),
        "last_seen": timestamp(found.last_seen),
    }


_SETTING_VALUES = ("log_level", "sample_ratio", "probe_depth", "profile_steps")
_MAX_WILDCARDS = 4  # agents ignore a pattern with more
_REASONS = {  # where pydantic's own would speak of Python
    "extra_forbidden": "unknown field",
    "model_type": 'must be an object such as {"pattern": "*", "level": "info"}',
}
_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _LogLevel(_Strict):
    pattern: _Name = "*"
    level: Literal["verbose", "info", "warning", "error", "fatal"]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pattern.count("*") > _MAX_WILDCARDS:
            raise ValueError(f"a pattern takes at most {_MAX_WILDCARDS} wildcards")
        return self


class _NewSetting(_Strict):
    service: _Name | None = None
    model: _Name | None = None
    worker: _Name | None = None
    seconds: float = Field(default=900, ge=1, le=24 * 3600)
    log_level: _LogLevel | None = None
    sample_ratio: float | None = Field(default=None, ge=0, le=1)
    probe_depth: Literal["blocks", "leaves"] | None = None
    profile_steps: int | None = Field(default=None, ge=1, le=100)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.service or self.model or self.worker):
            raise ValueError("say whom it is for: a service, a model or a worker")
        if sum(getattr(self, name) is not None for name in _SETTING_VALUES) != 1:
            raise ValueError(f"give exactly one of {', '.join(_SETTING_VALUES)}")
        return self


def _setting_routes(store: Store) -> list[Route]:
    return [
        route(store, "settings", _settings),
        route(store, "settings", _add_setting, method="POST"),
        route(store, "settings/{id}", _remove_setting, method="DELETE"),
    ]


async def _settings(store: Store, request: Request) -> Json:
    """The live `settings`, each with `id`, `created_at`, `expires_at` and how many `workers` have
    applied it.
    """
    # There are few, so one page holds them all.
    Parameters(request)
    settings = await store.fleet.settings.all()
    live = await store.fleet.heartbeats.live() if settings else []
    applied = Counter(one for stored in live for one in set(stored.heartbeat.settings))
    shaped = [_setting(one) | {"workers": applied[one.setting.id]} for one in settings]
    return {"settings": shaped, "next_cursor": None}


async def _add_setting(store: Store, request: Request) -> Json:
    """Add a live setting. The body has targets (`service`, `model`, `worker`), `seconds`, and one
    of `log_level` (`pattern`, `level`), `sample_ratio`, `probe_depth`, `profile_steps`.
    """
    Parameters(request)
    try:
        wanted = _NewSetting.model_validate(await json_body(request))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        reason = _REASONS.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
        raise BadParameter(f"{where!a}: {reason}" if where else reason) from None
    added = await store.fleet.settings.add(
        Setting(**wanted.model_dump(include={"model", *_SETTING_VALUES}, exclude_none=True)),
        service=wanted.service or "",
        worker=wanted.worker or "",
        seconds=wanted.seconds,
    )
    if added is None:
        raise BadParameter(f"there are {MAX_SETTINGS} live settings already; remove one first")
    return _setting(added)


async def _remove_setting(store: Store, request: Request) -> Json:
    """End a live setting."""
    Parameters(request)
    removed = await store.fleet.settings.remove(request.path_params["id"].lower())
    if removed is None:
        raise NotFound("there is no such setting; it may have expired")
    return _setting(removed)


def _setting(live: LiveSetting) -> Json:
    setting = live.setting
    chosen = setting.WhichOneof("value")
    values = {name: getattr(setting, name) if name == chosen else None for name in _SETTING_VALUES}
    if level := values["log_level"]:
        values["log_level"] = {"pattern": level.pattern, "level": level.level}
    return {
        "id": setting.id,
        "service": live.service or None,
        "model": setting.model or None,
        "worker": live.worker or None,
        **values,
        "created_at": timestamp(live.created * 1000),
        "expires_at": timestamp(live.expires * 1000),
    }
