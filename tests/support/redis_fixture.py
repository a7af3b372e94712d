"""Makes and loads tests/data/formats/redis-N.json: a small store with every kind of key.

Run `python -m tests.support.redis_fixture` once for each new format, with the oldest supported
Redis. The file holds each key's DUMP, and what the API answered when it was made.
"""

import asyncio
import base64
import json
from pathlib import Path

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_collector.store import Destination
from tensortap_collector.store.connection import FORMAT_VERSION
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Setting
from tests.support.batches import START, batch, error, exception, opened, pairs, span, trace_id
from tests.support.redis_load import mixed_load
from tests.support.redis_server import RedisServer

FOLDER = Path(__file__).parents[1] / "data" / "formats"
DESTINATION = Destination(name="archive")
CENTURIES = 200 * 365 * 86400
FOR_EVER = {"max_age": CENTURIES, "max_issue_age": CENTURIES}

# The fields of each list that do not depend on the time at which it is read.
_LISTS = {
    "issues": ("id", "title", "kind", "status", "count", "workers", "first_seen", "last_seen"),
    "logs": ("time", "worker", "severity", "message", "trace_id"),
    "tensors": ("time", "name", "max"),
    "parked": ("id", "destination", "signal", "items", "reason", "parked_at"),
    "settings": ("id", "sample_ratio", "expires_at"),
}


def load(fixture, server):
    for key, entry in fixture["keys"].items():
        server.client.restore(key, entry["ttl_ms"], base64.b64decode(entry["dump"]))


async def answers(api):
    found = {}
    for name, fields in _LISTS.items():
        rows = (await api.get(name))[name][:10]
        found[name] = [{field: row[field] for field in fields} for row in rows]
    found["samples"] = [
        [sample["message"] for sample in (await api.get(f"issues/{issue['id']}"))["samples"]]
        for issue in found["issues"]
    ]
    found["request"] = [one["id"] for one in await api.all("issues", request_id="request-1")]
    found["workers"] = [one["id"] for one in await api.all("workers")]
    found["trace"] = await api.get(f"traces/{trace_id(10_002).hex()}")
    status = await api.get("status")
    found["status"] = {name: status[name] for name in ("stored", "held", "issues_evicted")}
    found["series"] = sorted([*key, *row] for key, row in (await api.store.series.read()).items())
    return found


async def _fill(url):
    async with opened(url, DESTINATION, max_issues=1, max_bytes=30_000_000) as api:
        for message in ("evicted", "kept"):
            await api.send(error(message))
            await asyncio.sleep(0.01)
        await api.store.trim()
    async with opened(url, DESTINATION, max_age=0.5) as api:
        for n in (1, 3):
            await mixed_load(api, n)
            await asyncio.sleep(0.55 if n == 1 else 0)  # the claims so far become the old ones
        # More values than a breakdown keeps.
        crowd = [batch(error("crowded"), resource={names.HOST_NAME: f"h{n}"}) for n in range(101)]
        for some in (crowd[:100], crowd[100:]):
            await api.add(Batch.decode(Signal.LOGS, b"".join(each.data for each in some)))
        await api.send(span(events=[exception("once", "KeyError")]))
        loaded = Span.Event(attributes=pairs({names.MODEL_NAME: "gpt2"}))
        await api.send(span(names.INVENTORY_SPAN, events=[loaded]))
        metrics = Signal.METRICS.request_type()
        gauge = metrics.resource_metrics.add().scope_metrics.add().metrics.add(name="queue").gauge
        gauge.data_points.add(time_unix_nano=START, as_int=3)
        await api.add(Batch.decode(Signal.METRICS, metrics.SerializeToString()))

        await api.set_status((await api.all("issues"))[0]["id"], "resolved")
        fleet = api.store.fleet
        await fleet.coordination.check_in("collector:4317", lapse=30_000, disturbed=False)
        await api.store.series.hold_lease("collector", 30)
        ratio = Setting(sample_ratio=0.5)
        await fleet.settings.add(ratio, service="llm", worker="", seconds=CENTURIES)

        queues = {queue.signal: queue for queue in api.store.export_queues(DESTINATION.name)}
        exported, _pending, *refused = await queues[Signal.TRACES].read(count=4)
        await queues[Signal.TRACES].acknowledge([exported])
        for each in refused:
            await queues[Signal.TRACES].park(each, "HTTP 400: refused")
        await api.store.parked.release("retry", batch_id=(await api.all("parked"))[0]["id"])
    async with opened(url, DESTINATION, **FOR_EVER) as api:
        return await answers(api)


def main():
    path = FOLDER / f"redis-{FORMAT_VERSION}.json"
    if path.exists():
        raise SystemExit(f"{path.name} exists, and every later version must open it as it is")
    with RedisServer() as server:
        expected = asyncio.run(_fill(server.url))
        keys = {
            key.decode(): {
                "ttl_ms": max(0, server.client.pttl(key)),
                "dump": base64.b64encode(server.client.dump(key)).decode(),
            }
            for key in sorted(server.client.scan_iter())
        }
    FOLDER.mkdir(exist_ok=True)
    path.write_text(json.dumps({"keys": keys, "answers": expected}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
