"""The route that puts two versions of a model side by side."""

import asyncio
from collections.abc import Iterable, Sequence

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze import comparison
from tensortap_collector.analyze.comparison import Row, Side
from tensortap_collector.analyze.releases import (
    UNVERSIONED,
    Release,
    by_replica,
    matching,
    names_of,
)
from tensortap_collector.query.params import BadParameter, Json, NotFound, Parameters, route
from tensortap_collector.query.shapes import timestamp
from tensortap_collector.store import Store

PARAMETERS = ("model", "a", "b", "service")

_MAX_NAMED = 20  # in an error
_MAX_DIFFERENCES = 1000  # of a row


def routes(store: Store) -> list[Route]:
    return [route(store, "compare", _compare)]


async def _compare(store: Store, request: Request) -> Json:
    """Two versions of a model side by side, with the conclusion in `sentence`.

    a, b: `name`, `versions`, `service_versions`, `replicas`, `live_replicas`, `first_seen`,
        `last_seen`.
    rows: `name`, `verdict`, `reason`, `differences`, and for `a` and `b` a `text` with figures such
        as `rate`, `ratio`, `loss`.
    """
    given = Parameters(request, *PARAMETERS)
    model, a, b, service = map(given.text, PARAMETERS)
    if not (model and a and b):
        raise BadParameter("give a model, and two of its versions as a and b")
    releases = await store.fleet.releases.read(service=service, model=model)
    if not releases:
        raise await unknown_model(store, model, service)
    return await compared(store, releases, a, b)


async def unknown_model(store: Store, model: str, service: str | None) -> NotFound:
    known = await store.fleet.releases.all_keys()
    names = {key.model for key in known if service in (None, key.service)}
    where = f" in the service {service!r}" if service else ""
    return NotFound(f"no heartbeat has named a model {model!r}{where}; known: {_named(names)}")


async def compared(store: Store, releases: Sequence[Release], a: str, b: str) -> Json:
    """`releases` are those of one model, in any services."""
    service = _service(releases, a, b)
    own = [one for one in releases if one.key.service == service]
    (old, old_shape), (new, new_shape) = _side(a, own), _side(b, own)
    if not {id(one) for one in old.members}.isdisjoint(map(id, new.members)):
        raise BadParameter(f"{a!r} and {b!r} have workers in common; known: {_versions(own)}")
    lists = await store.fleet.parameters.read(comparison.digests_to_compare(old, new))
    rows = await asyncio.to_thread(comparison.compare, old, new, lists)
    return {
        "model": own[0].key.model,
        "service": service,
        "a": old_shape,
        "b": new_shape,
        "rows": list(map(_row, rows)),
        "sentence": comparison.sentence(old, new, rows),
    }


def _service(releases: Sequence[Release], a: str, b: str) -> str:
    """The one that has both versions. Services differ in traffic, so they are not mixed."""
    found = {}
    for service in {one.key.service for one in releases}:
        keys = [one.key for one in releases if one.key.service == service]
        found[service] = bool(matching(a, keys)) + bool(matching(b, keys))
    best = [service for service, count in found.items() if count == max(found.values())]
    if len(best) == 1:
        return best[0]
    if found[best[0]] == 2:
        raise BadParameter(f"several services have these versions; say which: {_named(best)}")
    raise NotFound(f"no service has both {a!r} and {b!r}; known: {_versions(releases)}")


def _side(name: str, releases: Sequence[Release]) -> tuple[Side, Json]:
    keys = [one.key for one in releases]
    meant = matching(name, keys)
    if not meant:
        raise NotFound(f"{keys[0].model!r} has no version {name!r}; known: {_versions(releases)}")
    if len(meant) > 1:
        begun = {key.full_name for own in meant for key in own}
        raise BadParameter(f"{name!r} begins several versions: {_named(begun)}")
    own = [one for one in releases if one.key in meant[0]]
    members = [member for one in own for member in one.members]
    versions = {one.key.version for one in own}
    service_versions = {one.key.service_version for one in own}
    first = own[0].key  # Several have either its version or its service's.
    shared = (first.version or UNVERSIONED) if len(versions) == 1 else first.service_version
    side = Side(names_of(keys)[first] if len(own) == 1 else shared, members)
    return side, {
        "name": side.name,
        "versions": sorted(versions - {""}),
        "service_versions": sorted(service_versions - {""}),
        "replicas": len(by_replica(members)),
        "live_replicas": len(by_replica(one for one in members if one.is_live)),
        "first_seen": timestamp(min(one.began for one in own) * 1000),
        "last_seen": timestamp(max(one.seen for one in own) * 1000),
    }


def _row(row: Row) -> Json:
    return {
        "name": row.name,
        "verdict": row.verdict,
        "reason": row.reason,
        "a": {"text": row.a.text, **row.a.figures},
        "b": {"text": row.b.text, **row.b.figures},
        "differences": row.differences[:_MAX_DIFFERENCES],
    }


def _versions(releases: Sequence[Release]) -> str:
    keys = [one.key for one in releases]
    if len({key.service for key in keys}) > 1:
        return _named(f"{key.full_name} in {key.service}" for key in keys)
    return _named(key.full_name for key in keys)


def _named(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = f" and {len(listed) - _MAX_NAMED:,} more" if listed[_MAX_NAMED:] else ""
    return (", ".join(listed[:_MAX_NAMED]) or "none yet") + more
