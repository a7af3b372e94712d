"""A worker's step times, as the API shows them."""

from tensortap_collector.analyze.late_rank import waiting_share
from tensortap_collector.analyze.step_times import Summary, merge
from tensortap_collector.query.params import Json
from tensortap_collector.store import Store
from tensortap_collector.store.heartbeats import latest
from tensortap_proto.fleet_pb2 import StepTimes
from tensortap_proto.step_times import Key, Load, Sums, encode


async def add_to(store: Store, worker: Json) -> None:
    """Give each model of a worker's answer its `step_times`. Of an ended worker, less is kept."""
    if not worker["heartbeat"]:
        return
    heartbeats, service, chosen = store.fleet.heartbeats, worker["service"], worker["id"]
    found = await heartbeats.live(service, layers=True, only=chosen)
    if not found:
        found = await heartbeats.details(latest(await heartbeats.headers(service, chosen)).values())
    sent = found[0].heartbeat.models if found else ()
    for shown, model in zip(worker["heartbeat"]["models"], sent, strict=False):
        if (shown["name"] or "", shown["version"] or "") == (model.name, model.version):
            shown["step_times"] = _shape(model.step_times)


def _shape(times: StepTimes) -> Json | None:
    if not (times.recent or times.past):
        return None
    waiting = waiting_share(times.recent)
    return {
        "hardware": times.hardware or None,
        "waiting_share": None if waiting is None else round(waiting, 3),
        "recent": _buckets(merge([times], lambda one: one.recent)),
        "all": _buckets(merge([times])),
    }


def _buckets(summary: Summary) -> list[Json]:
    return [_bucket(key, sums) for (_, key), sums in sorted(summary.items())]


def _bucket(key: Key, sums: Sums) -> Json:
    bucket = encode(key, sums)
    return {
        "phase": key.phase or None,
        **{part: round(getattr(bucket, part), 1) or None for part in Load._fields},
        "load": "unknown" if not any(key.ranges) else "shape" if key.from_shape else "given",
        "clock": "device" if key.on_device else "host",
        "steps": sums.steps,
        "graph_steps": sums.graph_steps,
        "eager_steps": sums.eager_steps,
        "typical_seconds": round(sums.typical_seconds, 7),
        "mean_seconds": round(sums.seconds / sums.steps, 7),
    }
