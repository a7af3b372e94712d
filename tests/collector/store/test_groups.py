"""Small batches that arrive together share a call, and each still has its own outcome."""

import asyncio
import contextlib

import pytest

from tensortap_collector.store import Destination, StoreFull, StoreUnavailable
from tensortap_collector.store.group_commit import MAX_GROUP, GroupCommit
from tensortap_collector.store.shard import Shard
from tensortap_proto import attributes as names
from tensortap_proto.stored_pb2 import Worker
from tests.support.batches import batch, bulky_span, log, opened, span, trace_id
from tests.support.heartbeats import heartbeat

pytestmark = pytest.mark.anyio


def scripts_run(server):
    return server.client.info("commandstats")["cmdstat_evalsha"]["calls"]


async def test_a_group_stores_what_its_batches_would_one_by_one(server):
    def sent_by(n):
        described = {names.REQUEST_ID: f"r{n}", names.MODEL_NAME: f"m{n % 2}"}
        spans = [span(f"op{(n + i) % 3}", trace=n + 1, attributes=described) for i in range(2)]
        logged = log(trace=n + 1, attributes=described)
        return [batch(*records, worker=f"w{n % 4}") for records in (spans, [logged])]

    async def held(api):
        status, (queue, _, _) = await api.store.status(), api.store.export_queues("d")
        return [
            (status.stored, status.bytes // 1000, status.index_errors),
            await api.store.series.read(),
            sorted(each.data() for each in await queue.read(count=99, wait=0)),
            [len((await api.get(name))[name]) for name in ("logs", "workers", "requests")],
            [await api.get(f"traces/{trace_id(n + 1).hex()}") for n in range(40)],
        ]

    sent = [each for n in range(40) for each in sent_by(n)]
    async with opened(server.url, Destination(name="d")) as api:
        assert all([await api.add(each) for each in sent])
        apart = await held(api)
    server.client.flushall()
    async with opened(server.url, Destination(name="d")) as api:
        before = scripts_run(server)
        assert all(await asyncio.gather(*map(api.add, sent)))
        assert scripts_run(server) - before == 4  # two groups of each signal
        assert await held(api) == apart


async def test_repeats_in_a_group_are_dropped_and_the_others_added(server):
    old, new, twice = (batch(span(trace=n)) for n in (1, 2, 3))
    async with opened(server.url) as api:
        await api.add(old)
        assert await asyncio.gather(api.add(old), api.add(new)) == [False, True]
        assert await asyncio.gather(api.add(twice), api.add(twice)) == [True, False]
        status = await api.get("status")
        assert (status["stored"]["spans"], status["repeated_batches"]) == (3, 2)
        (row,) = (await api.store.series.read()).values()
        assert sum(row[:-2]) == 3


async def test_the_batches_beside_a_retry_still_share_a_call(server):
    sent = [batch(span(trace=n + 1)) for n in range(12)]
    async with opened(server.url) as api:
        await asyncio.gather(*map(api.add, sent[::3]))
        before = scripts_run(server)
        assert await asyncio.gather(*map(api.add, sent)) == [False, True, True] * 4
        assert scripts_run(server) - before == 2
        status = await api.get("status")
        assert (status["stored"]["spans"], status["repeated_batches"]) == (12, 4)


async def test_a_group_whose_answer_is_lost_counts_once_in_whatever_groups_it_comes_again(
    server, monkeypatch
):
    sent, call = [batch(span(trace=n + 1)) for n in range(9)], Shard.call

    async def lose_the_answer(shard, script, **arguments):
        await call(shard, script, **arguments)
        raise StoreUnavailable("gone")

    async with opened(server.url) as api:
        with monkeypatch.context() as patch:
            patch.setattr(Shard, "call", lose_the_answer)
            outcomes = await asyncio.gather(*map(api.add, sent[:6]), return_exceptions=True)
        assert list(map(type, outcomes)) == [StoreUnavailable] * 6
        for again in (sent[0::2], sent[1::2]):
            added = await asyncio.gather(*map(api.add, again))
            assert added == [each in sent[6:] for each in again]
        (row,) = (await api.store.series.read()).values()
        assert (await api.get("status"))["stored"]["spans"] == sum(row[:-2]) == 9


async def test_a_twin_of_a_batch_that_does_not_fit_is_no_repeat(server):
    async with opened(server.url, Destination(name="d"), max_bytes=50_000) as api:
        with contextlib.suppress(StoreFull):
            for _ in range(20):
                await api.send(bulky_span(3_000))
        twin = batch(bulky_span(3_000))
        outcomes = await asyncio.gather(api.add(twin), api.add(twin), return_exceptions=True)
        assert list(map(type, outcomes)) == [StoreFull] * 2


async def test_of_a_group_that_does_not_fit_some_are_added_and_the_rest_refused(server):
    async with opened(server.url, Destination(name="d"), max_bytes=50_000) as api:
        sending = (api.send(bulky_span(3_000)) for _ in range(20))
        outcomes = await asyncio.gather(*sending, return_exceptions=True)
        added = outcomes.count(True)
        assert 0 < added == 20 - sum(isinstance(each, StoreFull) for each in outcomes) < 20
        assert (await api.get("status"))["stored"]["spans"] == added


async def test_a_group_that_meets_maxmemory_gives_up_a_part_of_the_window_once(server):
    async with opened(server.url) as api:
        for _ in range(100):
            await api.send(bulky_span(3_000))
        server.client.config_set("maxmemory", 1)
        sending = (api.send(span()) for _ in range(MAX_GROUP))
        outcomes = await asyncio.gather(*sending, return_exceptions=True)
        assert set(map(type, outcomes)) == {StoreFull}
        assert sum((await api.store.status()).held.values()) in range(75, 81)


async def test_heartbeats_share_a_call_and_a_damaged_one_fails_alone(server):
    async with opened(server.url) as api:
        heartbeats = api.store.fleet.heartbeats

        def add(name):
            worker = Worker(service="llm", id=name)
            return heartbeats.add(worker, heartbeat(name), interval=1000, collector="c")

        await add("b")
        server.client.set(*server.client.keys("*:beat:*"), "no hash")
        before = scripts_run(server)
        a, b, c = await asyncio.gather(*map(add, "abc"), return_exceptions=True)
        assert (a, type(b), c, scripts_run(server) - before) == (True, StoreUnavailable, True, 1)
        assert [len(await heartbeats.headers("llm", name)) for name in "ac"] == [1, 1]


async def test_nobody_is_answered_before_the_write_and_a_cancellation_spares_the_others():
    groups, may_finish = [], asyncio.Event()

    async def write(items):
        groups.append(len(items))
        await may_finish.wait()
        return [-item for item in items]

    commit = GroupCommit(write).commit
    first, *others = (asyncio.create_task(commit(n)) for n in range(MAX_GROUP + 2))
    while not groups:
        await asyncio.sleep(0)
    first.cancel()
    assert not any(task.done() for task in others)
    may_finish.set()
    assert await asyncio.gather(*others) == [-n for n in range(1, MAX_GROUP + 2)]
    assert groups == [MAX_GROUP, 2]


async def test_a_failed_write_fails_all_who_wait_and_the_next_starts_afresh():
    async def write(items):
        if "bad" in items:
            raise StoreUnavailable("gone")
        return items

    commit = GroupCommit(write).commit
    outcomes = await asyncio.gather(commit("good"), commit("bad"), return_exceptions=True)
    assert list(map(type, outcomes)) == [StoreUnavailable] * 2
    assert await commit("good") == "good"
