"""Which models `/models` shows, from workers' inventories."""

import asyncio
import time

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tensortap_collector.analyze import analyze
from tensortap_proto import attributes as names
from tests.support.batches import SECOND, START, batch, opened, pairs, span, tensor, window

pytestmark = pytest.mark.anyio


def inventory(*models, at=START):
    events = [Span.Event(attributes=pairs({names.MODEL_NAME: name})) for name in models]
    return span(names.INVENTORY_SPAN, at=at, events=events)


async def shown(api, **filters):
    models = await api.all("models", limit=1, **filters)
    return {one["name"]: [place["worker"] for place in one["locations"]] for one in models}


async def test_a_workers_latest_inventory_counts_in_whatever_order_they_come(api):
    await api.send(inventory("a", "b", at=START + 9 * SECOND))
    await api.send(inventory("a"), worker="w2")
    for earlier in range(9):  # enough to reach other shards
        await api.send(inventory("old", at=START + earlier * SECOND), window(tensor("h.0")))
    assert await shown(api) == {"a": ["w1", "w2"], "b": ["w1"]}
    assert await shown(api, model="b") == {"b": ["w1"]}
    assert await shown(api, worker="w2") == {"a": ["w2"]}
    assert await shown(api, service="other") == {}

    await api.send(inventory(at=START + 11 * SECOND), inventory("a", at=START + 10 * SECOND))
    assert await shown(api) == {"a": ["w2"]}


async def test_a_worker_that_stopped_repeating_its_inventory_holds_nothing(api):
    for worker, seconds_ago in (("idle", 200), ("killed", 400)):
        sent = batch(inventory("a"), worker=worker)
        await api.store.add(sent, analyze(sent, time.time_ns() - seconds_ago * SECOND))
    assert await shown(api) == {"a": ["idle"]}


async def test_an_inventory_expires_with_its_worker_and_gives_back_its_bytes(server):
    async with opened(server.url, max_age=0.001) as api:
        await api.send(inventory("a"))
        await api.send(inventory("a", "b", at=START + SECOND))
        await asyncio.sleep(0.01)
        await api.store.trim()
        assert await shown(api) == {}
        assert (await api.get("status"))["storage"]["bytes"] == 0
