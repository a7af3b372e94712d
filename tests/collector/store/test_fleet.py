"""What heartbeats leave in the store, and its bounds."""

import asyncio
import json
import random

import pytest
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tensortap_collector.analyze.resource import origin_of
from tensortap_collector.store import StoreFull, StoreUnavailable
from tensortap_collector.store.heartbeats import State
from tensortap_collector.store.live_settings import MAX_SETTINGS
from tensortap_proto import attributes as names
from tensortap_proto.fleet_pb2 import Configuration, Layer, Setting
from tests.support.batches import log, opened
from tests.support.heartbeats import heartbeat, model

pytestmark = pytest.mark.anyio


async def add(api, *arguments, **fields):
    sent = heartbeat(*arguments, **fields)
    worker = origin_of(Resource.FromString(sent.resource)).worker
    return await api.store.fleet.heartbeats.add(worker, sent, interval=10_000, collector="a")


def layers(count):
    numbers = random.Random(count)
    return [Layer(name=f"h.{n}", rms=[numbers.random() for _ in range(6)]) for n in range(count)]


async def used(api):
    return (await api.get("status"))["storage"]["bytes"]


@pytest.mark.parametrize("shards", [1, 4])
async def test_a_large_fleet_is_listed_whole_and_by_service(server, shards):
    server.client.set("tensortap:format", json.dumps({"version": 1, "shards": shards}))
    async with opened(server.url) as api:
        await add(api, service="llm2")
        for n in range(510):
            await add(api, f"w{n:03}")
        listed = await api.all("workers", service="llm", limit=300)
        assert [worker["id"] for worker in listed] == [f"w{n:03}" for n in range(510)]


@pytest.mark.parametrize("shards", [1, 4])
async def test_every_way_of_reading_a_worker_agrees_whatever_its_name(server, shards):
    server.client.set("tensortap:format", json.dumps({"version": 1, "shards": shards}))
    beating, silent = ["w1", "w10", 'w1", 5', "wö\\\n😀"], ["w", "stock é"]
    async with opened(server.url) as api:
        for worker in beating:
            await add(api, worker, models=[model(version="7")])
        for worker in beating[1:] + silent:
            await api.send(log(), worker=worker)
        fleet = api.store.fleet
        listed = (await fleet.workers(service=None, limit=100, after=None)).items
        assert sorted(seen.worker.id for seen in listed) == sorted(beating + silent)
        for seen in listed:
            alone = await fleet.workers(service="llm", worker=seen.worker.id, limit=9, after=None)
            assert alone.items == [seen]
        assert not (await fleet.workers(service="llm", worker="w2", limit=9, after=None)).items

        everyone = await fleet.everyone()
        assert [seen for seen, _ in everyone] == listed
        versions = {seen.worker.id: [one.version for one in held] for seen, held in everyone}
        assert versions == {one: ["7"] if one in beating else [] for one in beating + silent}


async def test_worker_counts_have_live_workers_of_any_sdk_once(server):
    async with opened(server.url) as api:
        for worker in ("w1", "w2", "dead"):
            await add(api, worker, resource={names.HOST_NAME: "a"}, models=[model(version="7")])
        await add(api, "w1", started_unix_micro=5, resource={names.HOST_NAME: "a"})
        await add(api, "gone", goodbye=True)
        await add(api, "elsewhere", service="other")
        for worker in ("w2", "dead", "gone", "stock"):
            await api.send(log(), worker=worker, resource={names.HOST_NAME: "b"})
        heartbeats = api.store.fleet.heartbeats
        (dead,) = [header for header in await heartbeats.headers() if header.worker == "dead"]
        await heartbeats.mark(dead, State.VANISHED)

        spread = (await api.store.fleet.census("llm")).workers
        assert spread.total == 3
        assert spread.counts["host"] == {"a": 2, "b": 1}
        assert spread.counts["model_version"] == {"7": 1}


async def test_a_worker_heard_since_the_verdict_stays_live(server):
    async with opened(server.url) as api:
        await add(api)
        (header,) = await api.store.fleet.heartbeats.headers()
        await asyncio.sleep(0.005)
        await add(api)
        await api.store.fleet.heartbeats.mark(header, State.VANISHED)
        assert len(await api.store.fleet.heartbeats.live()) == 1


async def test_layers_give_way_before_workers_and_the_share_is_kept(server):
    async with opened(server.url, max_bytes=2**20) as api:
        outcomes = [await add(api, f"w{n}", models=[model(layers=layers(200))]) for n in range(30)]
        assert (outcomes[0], outcomes[-1]) == (True, False)
        assert len(await api.store.fleet.heartbeats.live(layers=True)) == 30
        refused = await asyncio.gather(
            *(add(api, f"x{n}") for n in range(50)), return_exceptions=True
        )
        assert any(isinstance(outcome, StoreFull) for outcome in refused)
        assert await used(api) <= 0.15 * 2**20
        await add(api, "w29")  # a known worker is always heard


async def test_ended_workers_are_trimmed_and_their_bytes_released(server):
    async with opened(server.url, max_age=0.01) as api:
        await add(api, "stays")
        before = await used(api)
        await add(api, "goes", models=[model(layers=layers(20))])
        await add(api, "goes", goodbye=True)
        await asyncio.sleep(0.03)
        await api.store.fleet.trim()
        assert [worker["id"] for worker in await api.all("workers")] == ["stays"]
        assert await used(api) == before


async def test_the_least_used_parameter_lists_make_room(server):
    async with opened(server.url, max_bytes=2**20) as api:
        fleet, numbers = api.store.fleet, random.Random(1)
        lists = [model(*(numbers.getrandbits(64) for _ in range(200))).weights for _ in range(40)]
        for weights in lists:
            await fleet.parameters.offer(weights, trust_seconds=0)
            await fleet.trim()
        kept = await fleet.parameters.read([lists[0].digest, lists[-1].digest])
        assert kept == {lists[-1].digest: lists[-1].parameters}
        assert await used(api) <= 0.04 * 2**20


async def test_a_short_retention_does_not_trim_settings_between_their_renewals(server):
    async with opened(server.url, max_age=0.01) as api:
        offer = api.store.fleet.configurations.offer
        await offer(Configuration(digest=1, settings={"dtype": "bfloat16"}), trust_seconds=0)
        await asyncio.sleep(0.03)
        await api.store.fleet.trim()
        assert not await offer(Configuration(digest=1), trust_seconds=0), "they are wanted again"


async def test_a_report_that_failed_is_sent_again_as_it_was_and_then_never(server):
    sent = []

    async def fail(payload):
        raise StoreUnavailable

    async def keep(payload):
        sent.append(payload)

    async with opened(server.url) as one, opened(server.url) as other:
        with pytest.raises(StoreUnavailable):
            await one.store.fleet.coordination.report_once("key", b"first", fail)
        await other.store.fleet.coordination.report_once("key", b"second", keep)
        await one.store.fleet.coordination.report_once("key", b"third", keep)
    assert sent == [b"first"]


async def test_one_collector_has_the_lease_and_a_disturbance_restarts_its_watch(server):
    async def check_in(api, name, disturbed=False):
        await asyncio.sleep(0.005)
        return await api.store.fleet.coordination.check_in(name, lapse=60_000, disturbed=disturbed)

    async with opened(server.url) as one, opened(server.url) as other:
        first, second = await check_in(one, "a"), await check_in(other, "b")
        assert (first.leads, second.leads) == (True, False)
        third = await check_in(one, "a", disturbed=True)
        assert third.leads
        assert second.up_since["a"] == first.now
        assert third.up_since == {"a": third.now, "b": second.now}


async def test_live_settings_are_capped_and_leave_nothing_behind(server):
    async with opened(server.url) as api:
        settings = api.store.fleet.settings
        added = [
            await settings.add(Setting(sample_ratio=1), service="s", worker="", seconds=600)
            for _ in range(MAX_SETTINGS + 1)
        ]
        assert added.pop() is None
        assert [one.setting.id for one in await settings.all()] == [one.setting.id for one in added]
        for one in added:
            await settings.remove(one.setting.id)
        assert await used(api) == 0
