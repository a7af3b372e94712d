import asyncio

import pytest

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store import Destination, Parking
from tests.support.batches import batch, bulky_span, log, opened, span

pytestmark = pytest.mark.anyio

JAEGER = Destination(name="jaeger", signals=frozenset({Signal.TRACES}))
LOKI = Destination(name="loki", signals=frozenset({Signal.LOGS}))


async def refuse_all(api, destination="jaeger"):
    return [
        await queue.park(taken, "HTTP 400: no")
        for queue in api.store.export_queues(destination)
        for taken in await queue.read(count=1000, wait=0)
    ]


async def figures(api):
    found = (await api.get("status"))["destinations"][0]
    return {name: n for name, n in found.items() if type(n) is int and n}


async def release(api, action, **body):
    answer = (await api.http.post(f"parked/{action}", json=body)).raise_for_status().json()
    return answer["batches"], answer["items"]


async def test_a_parked_batch_outlives_its_trimming_and_is_retried_with_the_same_bytes(server):
    sent = batch(span(), span())
    async with opened(server.url, JAEGER, max_bytes=200_000) as api:
        (queue,) = api.store.export_queues("jaeger")
        await api.add(sent)
        await refuse_all(api)
        for _ in range(50):
            await api.send(bulky_span(trace=2))
            await queue.acknowledge(await queue.read())
        assert (await api.get("status"))["held"]["spans"] < 50
        assert await queue.reclaim(idle=0) == []

        assert await release(api, "retry", all=True) == (1, 2)
        assert await figures(api) == {"exported": 50, "backlog": 2}
        (retried,) = await queue.reclaim(idle=60)
        assert retried.data() == sent.data
        assert await queue.reclaim(idle=60) == []  # one collector at a time
        assert await queue.reclaim(idle=0) == [retried]  # until that one dies
        await queue.acknowledge([retried])
        await queue.acknowledge([retried])
        assert await figures(api) == {"exported": 52}
    assert not server.client.keys("*:refused:*")


async def test_a_batch_refused_again_is_parked_again_and_counted_once(server):
    async with opened(server.url, JAEGER) as api:
        (queue,) = api.store.export_queues("jaeger")
        await api.send(span())
        (taken,) = await queue.read()
        assert [await queue.park(taken, "one") for _ in "ab"] == [Parking.PARKED, Parking.SETTLED]
        (before,) = await api.all("parked")
        await release(api, "retry", id=before["id"])
        await queue.park(*await queue.reclaim(idle=60), "two")
        (after,) = await api.all("parked")
        assert (after["id"], after["reason"]) == (before["id"], "two")
        assert await figures(api) == {"parked": 1}


async def test_parked_batches_of_all_shards_are_paged_filtered_and_discarded(server):
    server.client.set("tensortap:format", '{"version": 1, "shards": 2}')
    async with opened(server.url, JAEGER, LOKI) as api:
        for _ in range(450):
            await api.send(span())
        await api.send(log())
        await refuse_all(api)
        await refuse_all(api, "loki")
        listed = await api.all("parked", limit=100)
        assert len({one["id"] for one in listed}) == len(listed) == 451
        assert listed == sorted(listed, key=lambda one: one["parked_at"], reverse=True)
        (of_loki,) = await api.all("parked", signal="logs")

        assert await release(api, "discard", id=of_loki["id"], all=False) == (1, 1)
        assert await release(api, "discard", destination="loki") == (0, 0)
        assert await release(api, "discard", destination="jaeger") == (450, 450)
        assert (await api.all("parked"), await figures(api)) == ([], {"lost": 450})


async def test_past_their_share_refused_batches_wait_and_past_their_age_they_are_lost(server):
    async with opened(server.url, JAEGER, max_bytes=200_000, max_age=0.001) as api:
        for _ in range(3):
            await api.send(bulky_span())
        assert await refuse_all(api) == [Parking.PARKED, Parking.PARKED, Parking.WAITING]
        assert await figures(api) == {"parked": 2, "backlog": 1}
        await asyncio.sleep(0.01)
        await api.store.trim()
        assert await figures(api) == {"lost": 2, "backlog": 1}
        (queue,) = (q for q in api.store.export_queues("jaeger") if q.signal == "traces")
        await queue.acknowledge(await queue.reclaim(idle=0))
        await api.store.trim()
        assert (await api.get("status"))["storage"]["bytes"] == 0


async def test_a_forgotten_destination_leaves_nothing_parked(server):
    async with opened(server.url, JAEGER) as api:
        for _ in range(3):
            await api.send(span())
        await refuse_all(api)
        await release(api, "retry", id=(await api.all("parked"))[0]["id"])
        await api.send(span())
    await asyncio.sleep(0.01)
    async with opened(server.url, destination_grace=0.001, max_age=0.001) as api:
        await api.store.trim()
        status = await api.get("status")
    assert (status["destinations"], status["abandoned"], status["storage"]["bytes"]) == ([], 4, 0)


async def test_a_batch_parked_under_a_clock_that_was_ahead_can_be_retried(server):
    async with opened(server.url, JAEGER) as api:
        await api.send(span())
        await refuse_all(api)
        (key,) = server.client.keys("*:parked:*")
        ((member, _),) = server.client.zpopmin(key)
        tomorrow = int.from_bytes(member[:8]) + 86_400_000
        server.client.zadd(key, {tomorrow.to_bytes(8) + member[8:]: 0})
        assert await release(api, "retry", all=True) == (1, 1)


async def test_a_vague_or_wrong_choice_discards_nothing(server):
    async with opened(server.url, JAEGER) as api:
        await api.send(span())
        await refuse_all(api)
        for body, status in [
            ({}, 400),
            ({"all": "yes"}, 400),
            ({"destination": "", "all": True}, 400),
            ({"destination": "loki", "all": True}, 400),
            ({"destinaton": "loki", "all": True}, 400),
            ({"destination": 7}, 400),
            ({"signal": "spans"}, 400),
            ({"id": "xyz"}, 400),
            ({"id": "0" * 16}, 404),
        ]:
            assert (await api.http.post("parked/discard", json=body)).status_code == status, body
        assert await figures(api) == {"parked": 1}
