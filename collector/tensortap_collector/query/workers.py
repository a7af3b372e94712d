"""The routes about workers and their models, and their shapes."""

from collections.abc import Iterator

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.peers import Replica
from tensortap_collector.analyze.replicas import readable_name, replica_of
from tensortap_collector.analyze.variants import Lists, without_equals
from tensortap_collector.query import canaries, step_times
from tensortap_collector.query.fleet import lists_to_compare, state_of
from tensortap_collector.query.params import (
    PAGING,
    Json,
    Parameters,
    listed,
    route,
)
from tensortap_collector.query.shapes import optionals, texts, timestamp
from tensortap_collector.store import Store
from tensortap_collector.store.fleet import (
    Location,
    SeenModel,
    SeenWorker,
)
from tensortap_collector.store.heartbeats import State, StoredHeartbeat
from tensortap_proto.fleet_pb2 import Check, Gpu, GpuReading, Model
from tensortap_proto.gpu_readings import throttle_reasons
from tensortap_proto.stored_pb2 import Worker

_STATES = {state.name.lower(): state for state in State}
_LATEST_TIME = 2**57  # microseconds, and within the years that a date can show


def routes(store: Store) -> list[Route]:
    return [
        route(store, "workers", _workers),
        route(store, "models", _models),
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
