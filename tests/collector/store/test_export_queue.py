import asyncio

import pytest

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store import Destination
from tests.support.batches import batch, log, opened, span

pytestmark = pytest.mark.anyio

JAEGER = Destination(name="jaeger", signals=frozenset({Signal.TRACES}))
LOKI = Destination(name="loki", signals=frozenset({Signal.LOGS}))


async def test_each_destination_gets_the_bytes_of_its_own_signals(server):
    spans, logs = batch(span(), span()), batch(log())
    async with opened(server.url, JAEGER, LOKI) as api:
        (traces_queue,), (logs_queue,) = map(api.store.export_queues, ("jaeger", "loki"))
        waiting = asyncio.create_task(traces_queue.read(wait=5))
        await api.add(logs)
        await api.add(spans)
        (taken,) = await waiting
        assert (taken.data(), taken.items, taken.size) == (spans.data, 2, len(spans.data))
        assert [each.data() for each in await logs_queue.read()] == [logs.data]
        assert await traces_queue.read(wait=0) == []


async def test_a_new_destination_gets_what_is_still_held(server):
    async with opened(server.url, max_age=0.001) as api:
        await api.send(span())
        await asyncio.sleep(0.01)
        await api.store.trim()
        await api.send(span(), span())
    async with opened(server.url, JAEGER) as api:
        assert (await api.get("status"))["destinations"][0]["backlog"] == 2
        assert [each.items for each in await api.store.export_queues("jaeger")[0].read()] == [2]


async def test_a_dead_collectors_batches_are_reclaimed_unless_they_are_held(server):
    async with opened(server.url, JAEGER) as one, opened(server.url, JAEGER) as other:
        (first,), (second,) = (api.store.export_queues("jaeger") for api in (one, other))
        await one.send(span())
        await one.send(span())
        held, left = await first.read()
        assert await second.read(wait=0) == await second.reclaim(idle=600) == []
        (stream,) = server.client.keys("*:batches:traces")
        server.client.xclaim(stream, "jaeger", "collector", 0, [held.id, left.id], idle=700_000)
        await first.hold([held])
        assert await second.reclaim(idle=600) == [left]


async def test_acknowledging_twice_counts_deliveries_and_losses_once(server):
    async with opened(server.url, JAEGER) as api:
        (queue,) = api.store.export_queues("jaeger")
        await api.send(span(), span(), span())
        await api.send(span())
        taken = await queue.read(count=1)
        await queue.acknowledge(taken, lost=1)
        await queue.acknowledge(taken, lost=1)
        (status,) = (await api.get("status"))["destinations"]
        assert (status["exported"], status["lost"], status["backlog"]) == (2, 1, 1)

        await queue.acknowledge(await queue.read(), lost=2**63 - 1)
        (status,) = (await api.get("status"))["destinations"]
        assert (status["exported"], status["lost"], status["backlog"]) == (2, 2, 0)


async def test_export_resumes_after_redis_comes_back_empty(server):
    async with opened(server.url, JAEGER) as api:
        (queue,) = api.store.export_queues("jaeger")
        await api.send(span())
        before = await queue.read()
        server.kill()
        server.start()
        await queue.hold(before)
        await queue.acknowledge(before)
        await api.send(span())
        assert len(await queue.read()) == 1
        await api.store.trim()
        assert server.client.exists("tensortap:format")
