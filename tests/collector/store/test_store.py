import asyncio
import json

import pytest

from tensortap_collector.metrics import Reporter
from tensortap_collector.otlp.batch import Batch, Signal
from tensortap_collector.store import (
    BatchTooLarge,
    Destination,
    Store,
    StoreFull,
    StoreIncompatible,
    StoreUnavailable,
)
from tests.support.batches import anomaly, batch, bulky_span, error, opened, span, trace_id
from tests.support.redis_server import RedisServer, redis_cluster

pytestmark = pytest.mark.anyio


async def test_a_batch_sent_to_two_collectors_at_once_counts_once(server):
    sent = batch(error(), error())
    async with opened(server.url) as one, opened(server.url) as other:
        assert sorted(await asyncio.gather(one.add(sent), other.add(sent))) == [False, True]
        status = await one.get("status")
        assert (status["stored"]["logs"], status["repeated_batches"]) == (2, 1)
        assert [issue["count"] for issue in await other.all("issues")] == [2]


async def test_data_and_repeat_markers_survive_a_killed_redis():
    sent = batch(error())
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        async with opened(server.url) as api:
            await api.add(sent)
            server.kill()
            assert not await api.store.ready()
            with pytest.raises(StoreUnavailable):
                await api.add(sent)
            assert (await api.http.get("issues")).status_code == 503

            server.start()
            assert await api.store.ready()
            assert not await api.add(sent)
            assert [issue["count"] for issue in await api.all("issues")] == [1]


async def test_a_newer_format_is_refused(server):
    server.client.set("tensortap:format", json.dumps({"version": 2, "shards": 1}))
    with pytest.raises(StoreIncompatible, match=r"format 2.*upgrade"):
        await Store.open(server.url)


async def test_a_bad_url_is_refused_without_repeating_its_password():
    with pytest.raises(StoreIncompatible, match="redis://HOST:PORT") as refusal:
        await Store.open("reddis://:secret@127.0.0.1:1")
    assert "secret" not in str(refusal.value)


async def test_an_absent_redis_is_unavailable(tmp_path):
    with pytest.raises(StoreUnavailable):
        await Store.open(f"unix://{tmp_path}/none")


async def test_a_batch_that_can_never_fit_is_refused_for_good(server):
    async with opened(server.url, max_bytes=100_000) as api:
        with pytest.raises(BatchTooLarge):
            await api.send(bulky_span(60_000))


async def test_a_batch_of_many_traces_is_fully_indexed(server):
    async with opened(server.url) as api:
        await api.send(*(span(trace=n) for n in range(1, 9_001)))
        for n in (1, 4_500, 9_000):
            assert await api.get(f"traces/{trace_id(n).hex()}")
        assert (await api.get("status"))["index_errors"] == 0


async def test_a_damaged_index_is_counted_and_logged_and_loses_nothing_else(server, caplog):
    async with opened(server.url) as api:
        await api.send(error())
        (key,) = server.client.keys("*:issues:touched")
        server.client.set(key, "damaged")
        assert await api.send(error(), worker="w2")
        assert len(await api.all("logs")) == len(await api.all("workers")) == 2
        assert (await api.get("status"))["index_errors"] == 1
        assert b"tensortap_store_index_errors_total 1.0" in await Reporter(api.store).text()
    assert "WRONGTYPE" in caplog.text


async def test_an_issues_workers_count_once_in_any_order_and_are_estimated_beyond_2048(server):
    async def send(numbers):
        data = b"".join(batch(error(), worker=f"w{n}").data for n in numbers)
        await api.add(Batch.decode(Signal.LOGS, data))
        (issue,) = await api.all("issues")
        return issue["workers"]

    async with opened(server.url) as api:
        assert await send(range(0, 900, 3)) == 300
        assert await send(range(900)) == 900
        for start in range(0, 4000, 1000):
            estimate = await send(range(start, start + 1000))
        assert estimate == pytest.approx(4000, rel=0.08)


async def test_a_redis_at_its_maxmemory_pushes_back_and_still_exports_and_answers(server):
    async with opened(server.url, Destination(name="d")) as api:
        await api.send(error())
        server.client.config_set("maxmemory", 1)
        with pytest.raises(StoreFull):
            await api.send(error())
        assert not await api.store.ready()
        await api.store.trim()
        assert len(await api.all("issues")) == 1
    async with opened(server.url, Destination(name="new")) as api:
        for queue in api.store.export_queues("new"):
            await queue.acknowledge(await queue.read(wait=0))
        assert (await api.get("status"))["destinations"][1]["exported"] == 1


async def test_a_cluster_spreads_batches_evenly_and_answers_as_one():
    with redis_cluster() as masters:
        async with opened(masters[1].url, Destination(name="d")) as api:
            sent = [batch(anomaly("h.3"), worker=f"w{n % 5}") for n in range(99)]
            sent += [batch(anomaly("h.3.mlp")), batch(error())]
            assert all([await api.add(each) for each in sent])
            assert not any([await api.add(each) for each in sent])
            await api.store.trim()
            assert await api.store.ready()

            (issue,) = [found for found in await api.all("issues") if found["kind"] == "tensor"]
            assert (issue["title"], issue["count"], issue["workers"]) == ("nan in h.3.mlp", 100, 5)
            assert len((await api.get(f"issues/{issue['id']}"))["samples"]) == 6
            assert len((await api.get(f"traces/{trace_id(1).hex()}"))["resourceSpans"]) == 100
            assert [len(await api.all(name)) for name in ("logs", "workers", "models")] == [1, 5, 1]

            exported = []
            queues = api.store.export_queues("d")
            # Together, since Redis ends a blocked read only ten times a second.
            await asyncio.gather(*(queue.read(count=1000, wait=0.001) for queue in queues))
            for queue in queues:
                taken = await queue.reclaim(idle=0, count=1000)
                await queue.hold(taken)
                await queue.acknowledge(taken)
                exported += [each.data() for each in taken]
            assert sorted(exported) == sorted(each.data for each in sent)
            status = await api.get("status")
            assert (status["storage"]["shards"], status["destinations"][0]["backlog"]) == (16, 0)
        assert sorted(len(master.client.keys("*:state")) for master in masters) == [5, 5, 6]


async def test_a_cancellation_ends_a_loop_over_the_store_at_any_moment(server):
    async with opened(server.url) as api:
        for turns in range(60):
            cancelled = asyncio.Event()

            async def poll(cancelled=cancelled):
                while not cancelled.is_set():
                    await api.store.fleet.settings.all()

            task = asyncio.create_task(poll())
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            cancelled.set()
            await asyncio.wait([task])
            assert task.cancelled(), turns
