"""The live workers' canaries, and what a worker's page shows of its own."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tensortap_collector.analyze.canary_verdicts import Subject, digests_to_read, judge
from tensortap_collector.query.params import Json
from tensortap_collector.store import Store
from tensortap_collector.store.heartbeats import StoredHeartbeat
from tensortap_proto.canaries import read_runs
from tensortap_proto.fleet_pb2 import Check, Model

_MAX_PEERS = 64


def subjects_of(live: Iterable[StoredHeartbeat], now: int) -> list[Subject]:
    return [
        Subject(
            worker=stored.worker,
            model=model,
            settings=stored.settings(model),
            silence_millis=now - stored.header.seen,
            is_checksummed=bool(model.weights.digest) and not _is_partial(stored, model),
        )
        for stored in live
        # A worker with two copies has one vote.
        for model in {(one.name, one.version): one for one in stored.heartbeat.models}.values()
        if len(model.canary.runs) >= 2 and not model.weights.updating
    ]


def _is_partial(stored: StoredHeartbeat, model: Model) -> bool:
    checks = (one for one in stored.heartbeat.checks if one.name == "checksums")
    return any(one.model == model.name and one.state != Check.ON for one in checks)


def shape(model: Model) -> Json | None:
    if not (runs := read_runs(model.canary)):
        return None
    latest = runs[-1]
    return {
        "runs": latest.number,
        "age_seconds": latest.age_millis / 1000,
        "dtype": model.canary.dtype or None,
        "layers": len(latest.sketches),
        "loss": latest.loss if latest.loss is not None and math.isfinite(latest.loss) else None,
        **dict.fromkeys(("state", "layer", "reason")),
    }


def with_some_peers(
    own: StoredHeartbeat, others: Sequence[StoredHeartbeat]
) -> list[StoredHeartbeat]:
    """An even sample of those with its weights, and of the rest, whose buffers alone may differ."""

    def weights(stored: StoredHeartbeat) -> set[tuple[str, int]]:
        return {(model.name, model.weights.digest) for model in stored.heartbeat.models}

    held, groups = weights(own), defaultdict(list)
    for one in others:
        if one.worker.id != own.worker.id:
            theirs = weights(one)
            names = {name for name, _ in held} & {name for name, _ in theirs}
            groups[frozenset(names), frozenset(held & theirs)].append(one)
    alike = (group for (names, _), group in groups.items() if names)
    return [own, *(one for group in alike for one in group[:: math.ceil(len(group) / _MAX_PEERS)])]


async def add_verdicts(
    store: Store, worker: Json, among: Sequence[StoredHeartbeat] | None = None
) -> None:
    """Fills in the canaries of a worker's shape, by default against its whole service."""
    models = (worker["heartbeat"] or {}).get("models", ())
    shapes = {(one["name"] or "", one["version"] or ""): one["canary"] for one in models}
    if worker["state"] != "live" or not any(shapes.values()):
        return
    live = among or await store.fleet.heartbeats.live(worker["service"])
    subjects = subjects_of(live, max((one.header.seen for one in live), default=0))
    lists = await store.fleet.parameters.read(digests_to_read(subjects))
    for one, verdict in (await asyncio.to_thread(judge, subjects, lists)).items():
        canary = shapes.get((one.model.name, one.model.version))
        if canary and one.worker.id == worker["id"]:
            canary.update(state=verdict.state, layer=verdict.layer or None, reason=verdict.reason)
