"""The routes about the fleet: its workers and their models."""

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.query.answers import PAGING, Json, listed, route
from tensortap_collector.query.parameters import Parameters
from tensortap_collector.query.shapes import texts, timestamp
from tensortap_collector.store import Store
from tensortap_collector.store.fleet import Location, SeenModel, SeenWorker
from tensortap_proto.stored_pb2 import Worker


def routes(store: Store) -> list[Route]:
    return [route(store, "workers", _workers), route(store, "models", _models)]


async def _workers(store: Store, request: Request) -> Json:
    given = Parameters(request, "service", *PAGING)
    page = await store.fleet.workers(
        service=given.text("service"), limit=given.limit(), after=given.cursor()
    )
    return listed("workers", page, _worker)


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


def _worker(found: SeenWorker) -> Json:
    return {
        **texts(found.worker, *(field.name for field in Worker.DESCRIPTOR.fields)),
        "last_seen": timestamp(found.last_seen),
    }


def _model(found: SeenModel) -> Json:
    return {
        "name": found.name,
        "version": found.version or None,
        "service": found.service,
        "workers": len(found.locations),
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
