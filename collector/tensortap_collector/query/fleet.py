"""The routes about the fleet: its workers, their models and their live settings."""

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.replicas import Replica, without_equals
from tensortap_collector.query import fleet_settings
from tensortap_collector.query.answers import PAGING, Json, listed, route
from tensortap_collector.query.parameters import Parameters
from tensortap_collector.query.roster import state_of
from tensortap_collector.query.shapes import optionals, texts, timestamp
from tensortap_collector.store import Store
from tensortap_collector.store.fleet import Location, SeenModel, SeenWorker
from tensortap_collector.store.fleet_beats import Beat, State
from tensortap_proto.fleet_pb2 import Check, Gpu, Model
from tensortap_proto.stored_pb2 import Worker

_STATES = {state.name.lower(): state for state in State}
_LATEST_TIME = 2**57  # microseconds, and within the years that a date can show


def routes(store: Store) -> list[Route]:
    return [
        route(store, "workers", _workers),
        route(store, "models", _models),
        *fleet_settings.routes(store),
    ]


async def _workers(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", "worker", "state", *PAGING)
    page = await store.fleet.workers(
        service=given.text("service"),
        worker=given.text("worker"),
        states={_STATES[name] for name in given.choices("state", list(_STATES))},
        limit=given.limit(),
        after=given.cursor(),
    )
    return listed("workers", page, worker_shape)


async def _models(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", "model", "worker", *PAGING)
    page = await store.fleet.models(
        service=given.text("service"),
        model=given.text("model"),
        worker=given.text("worker"),
        limit=given.limit(),
        after=given.cursor(),
    )
    return listed("models", page, _model)


def worker_shape(found: SeenWorker) -> Json:
    return {
        **texts(found.worker, *(field.name for field in Worker.DESCRIPTOR.fields)),
        "last_seen": timestamp(found.last_seen),
        "state": found.beat and found.beat.pulse.state.name.lower(),
        "checks": [_check(one) for one in found.beat.heartbeat.checks] if found.beat else [],
        "heartbeat": found.beat and _heartbeat(found.beat),
    }


def _check(check: Check) -> Json:
    return {
        "name": check.name,
        "model": check.model or None,
        "state": state_of(check),
        "reason": check.reason or None,
    }


def _heartbeat(found: Beat) -> Json:
    heartbeat = found.heartbeat
    return {
        "started_at": _workers_time(heartbeat.started_unix_micro),
        "crashed": heartbeat.crashed,
        "steps": heartbeat.steps,
        "models": [_watched(model) for model in heartbeat.models],
        "dropped": heartbeat.dropped,
        "counters": dict(sorted(heartbeat.counters.items())),
        "spool_bytes": heartbeat.spool_bytes,
        "gpus": [_gpu(gpu) for gpu in heartbeat.gpus],
        "settings": list(heartbeat.settings),
        "relay": heartbeat.relay or None,
        "collector": found.pulse.collector,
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
    }


def _gpu(gpu: Gpu) -> Json:
    return {
        **texts(gpu, "uuid", "model"),
        **optionals(gpu, "memory_used_bytes", "memory_total_bytes", "temperature_celsius"),
        **optionals(gpu, "ecc_corrected", "ecc_uncorrected"),
        "xids": [
            {"code": xid.code, "time": _workers_time(xid.time_unix_micro)} for xid in gpu.xids
        ],
    }


def _workers_time(microseconds: int) -> str | None:
    return timestamp(microseconds) if 0 < microseconds < _LATEST_TIME else None


def _model(found: SeenModel) -> Json:
    replicas = (
        Replica(place.worker, model)
        for place in found.locations
        if place.beat and place.beat.pulse.state is State.LIVE
        for model in place.beat.heartbeat.models
        if (model.name, model.version) == (found.name, found.version)
    )
    return {
        "name": found.name,
        "version": found.version or None,
        "service": found.service,
        "workers": len(found.locations),
        "uncompared": len(without_equals(replicas)),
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
