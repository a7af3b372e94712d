import asyncio
import itertools

import pytest

from tensortap_collector.otlp.batch import Signal
from tensortap_collector.store import Destination, Retention, Store, StoreFull
from tensortap_proto.attributes import FINGERPRINT
from tests.support.batches import (
    anomaly,
    batch,
    bulky_span,
    error,
    exception,
    log,
    opened,
    span,
    tensor,
    trace_id,
    window,
)
from tests.support.redis_load import mixed_load

pytestmark = pytest.mark.anyio

TRACES = frozenset({Signal.TRACES})
JAEGER = Destination(name="jaeger", signals=TRACES)
WORDS = ["".join(letters) for letters in itertools.product("ghijklmnop", repeat=3)]


async def fill(api, size=5_000, **options):
    """Returns how many batches got in."""
    for sent in range(1_000):
        try:
            await api.send(bulky_span(size, **options))
        except StoreFull:
            return sent
    pytest.fail("the store never pushed back")


async def trim_later(api):
    await asyncio.sleep(0.01)
    await api.store.trim()


async def has_trace(api, number):
    return (await api.http.get(f"traces/{trace_id(number).hex()}")).is_success


@pytest.mark.parametrize(
    "records",
    [
        lambda n: [span(trace=n * 1000 + k + 1) for k in range(50)],
        lambda n: [bulky_span(17_000, trace=n + 1)],
        lambda n: [error(WORDS[n]), log(trace=n + 1)],
        lambda n: [window(tensor("h.0", max=1.0)), anomaly("x", block=WORDS[n % 20])],
    ],
    ids=["one-span traces", "large batches", "distinct errors", "tensors"],
)
async def test_what_redis_really_spends_stays_within_the_budget(server, records):
    async with opened(server.url, max_bytes=400_000) as api:
        for n in range(250):
            await api.send(*records(n), worker=f"worker-{n}")
        status = await api.get("status")
    assert status["held"] != status["stored"]
    assert 100_000 < server.spent() < 400_000


async def test_the_oldest_batches_make_room_and_the_newest_stay(server):
    async with opened(server.url, max_bytes=200_000) as api:
        for n in range(1, 101):
            await api.send(bulky_span(trace=n))
        kept = [await has_trace(api, n) for n in range(1, 101)]
        assert kept == sorted(kept)
        assert 20 < sum(kept) == (await api.get("status"))["held"]["spans"] < 40


async def test_issues_outlive_their_batches_and_repeat_markers_do_not(server):
    sent = batch(span(events=[exception()]))
    async with opened(server.url, max_age=0.001) as api:
        await api.add(sent)
        await trim_later(api)
        assert not await has_trace(api, 1)
        (issue,) = await api.all("issues")
        assert (await api.get(f"issues/{issue['id']}"))["samples"][0]["message"] == "boom"
        assert await api.add(sent)


async def test_expiry_gives_back_every_key_and_byte(server):
    async with opened(server.url, max_age=0.001, max_issue_age=0.001) as api:
        for n in range(150):
            await api.send(anomaly("h.3"), window(tensor("h.0")), worker=f"w{n}")
            await api.send(error(WORDS[n], trace=n + 1), worker=f"w{n}", resource={"hw.id": "g"})
        await trim_later(api)
        assert (await api.get("status"))["storage"]["bytes"] == 0
    left = {key.decode().split("}:")[-1] for key in server.client.scan_iter()}
    streams = {f"{kind}:{s}" for kind in ("batches", "catalog") for s in ("traces", "logs")}
    assert left == {"tensortap:format", "state", *streams}


async def test_past_the_issue_limit_the_longest_silent_go_and_are_counted(server):
    async with opened(server.url, max_issues=2) as api:
        for message in ("old but active", "silent", "new", "old but active"):
            await api.send(error(message))
            await asyncio.sleep(0.002)
        await api.store.trim()
        assert {issue["title"] for issue in await api.all("issues")} == {"old but active", "new"}
        assert (await api.get("status"))["issues_evicted"] == 1


async def test_a_flood_of_one_off_errors_displaces_no_established_issue(server):
    async with opened(server.url, max_issues=10) as api:
        for _ in range(2):
            await api.send(error("established"))
        await asyncio.sleep(0.002)
        await api.send(*(error("flood", attributes={FINGERPRINT: f"f{n // 2}"}) for n in range(80)))
        await api.store.trim()
        page = await api.get("issues")
    assert sorted(issue["title"] for issue in page["issues"]) == ["established", *["flood"] * 9]
    assert page["overflow"] == {"issues": 31, "occurrences": 62}


async def test_only_what_every_destination_has_acknowledged_is_trimmed(server):
    tempo = Destination(name="tempo", signals=TRACES)
    async with opened(server.url, JAEGER, tempo, max_age=0.001) as api:
        (fast,), (slow,) = map(api.store.export_queues, ("jaeger", "tempo"))
        for n in (1, 2, 3):
            await api.send(span(trace=n))
        await fast.acknowledge(await fast.read())
        first, _pending = await slow.read(count=2)
        await slow.acknowledge([first])
        await trim_later(api)
        assert [await has_trace(api, n) for n in (1, 2, 3)] == [False, True, True]


async def test_a_full_store_pushes_back_but_takes_errors_and_recovers_with_export(server):
    async with opened(server.url, JAEGER, max_bytes=200_000) as api:
        first = batch(bulky_span())
        await api.add(first)
        accepted = 1 + await fill(api)
        assert not await api.add(first)
        assert await api.send(bulky_span(events=[exception()]))
        assert await api.store.ready()

        (queue,) = api.store.export_queues("jaeger")
        taken = await queue.read(count=1000)
        assert len(taken) == accepted + 1
        await queue.acknowledge(taken)
        assert await api.send(bulky_span())


async def test_a_stuck_signal_does_not_keep_the_others_from_being_trimmed(server):
    loki = Destination(name="loki", signals=frozenset({Signal.LOGS}))
    async with opened(server.url, loki, max_bytes=200_000) as api:
        await api.send(log())
        for _ in range(100):
            await api.send(bulky_span())
        assert len(await api.all("logs")) == 1


async def test_a_destination_that_opts_to_drop_loses_the_oldest_and_counts_them(server):
    lossy = Destination(name="lossy", signals=TRACES, drop_when_full=True)
    async with opened(server.url, lossy, max_bytes=200_000) as api:
        (queue,) = api.store.export_queues("lossy")
        await api.send(bulky_span())
        in_flight = await queue.read()
        for _ in range(99):
            await api.send(bulky_span())
        await queue.acknowledge(in_flight + await queue.read(count=1000))
        status = await api.get("status")
        (counts,) = status["destinations"]
        assert counts["exported"] == status["held"]["spans"]
        assert (counts["exported"] + counts["dropped"], counts["backlog"]) == (100, 0)


async def test_a_removed_destination_blocks_only_for_its_grace(server):
    async with opened(server.url, JAEGER, max_bytes=200_000) as api:
        accepted = await fill(api)
    async with opened(server.url, max_bytes=200_000) as api:
        await trim_later(api)
        assert await fill(api) == 0
    async with opened(server.url, max_bytes=200_000, destination_grace=0.001) as api:
        await trim_later(api)
        assert await api.send(bulky_span())
        status = await api.get("status")
        assert (status["destinations"], status["abandoned"]) == ([], accepted)


async def test_a_collector_that_does_not_export_waits_for_destinations_and_forgets_none(server):
    async with opened(server.url, JAEGER, max_bytes=200_000) as api:
        accepted = await fill(api)
        retention = Retention(max_bytes=200_000, destination_grace=0.001)
        other = await Store.open(server.url, retention=retention, destinations=None)
        await asyncio.sleep(0.01)
        await other.trim()
        await other.close()
        assert (await api.get("status"))["destinations"][0]["backlog"] == accepted


async def test_the_store_is_unready_only_once_errors_are_refused_too(server):
    async with opened(server.url, JAEGER, max_bytes=200_000) as api:
        await fill(api)
        await api.store.check()
        await fill(api, 500, events=[exception()])
        with pytest.raises(StoreFull, match="not been exported"):
            await api.store.check()
        (queue,) = api.store.export_queues("jaeger")
        await queue.acknowledge(await queue.read(count=1000))
        await api.store.trim()
        await api.store.check()


@pytest.mark.parametrize("stalled", [False, True], ids=["exporting", "stalled"])
async def test_every_kind_of_key_together_stays_within_the_budget(server, stalled):
    budget, peak = 400_000, 0
    async with opened(server.url, Destination(name="d"), max_bytes=budget) as api:
        for n in range(60):
            await mixed_load(api, n)
            for queue in api.store.export_queues("d"):
                taken = [] if stalled and n > 10 else await queue.read(wait=0)
                if taken and n % 2:
                    await queue.park(taken.pop(), "refused")
                await queue.acknowledge(taken)
            if n % 10 == 9:
                peak = max(peak, server.spent())
                await api.store.trim()
                await api.store.fleet.trim()
        estimate = (await api.get("status"))["storage"]["bytes"]
    assert budget / 2 < peak < budget
    assert 0.6 < server.spent() / estimate < 1.02


async def test_batches_of_the_size_that_the_allocator_wastes_most_on_stay_within_the_budget(server):
    async with opened(server.url, JAEGER, max_bytes=4_000_000) as api:
        await fill(api, 65_600, events=[exception()])
    assert 3_500_000 < server.spent() < 4_000_000


async def test_an_issue_that_many_shards_evict_is_counted_once(server):
    server.client.set("tensortap:format", '{"version": 1, "shards": 4}')
    async with opened(server.url, max_issues=1) as api:
        for message in ("old", "new"):
            for _ in range(60):
                await api.send(error(message))
            await asyncio.sleep(0.002)
        await api.store.trim()
        assert (await api.get("issues"))["overflow"] == {"issues": 1, "occurrences": 60}
        assert (await api.get("status"))["issues_evicted"] == 1


async def test_past_the_sketchs_size_evicted_issues_are_estimated(server):
    async with opened(server.url, max_issues=1) as api:
        for start in range(0, 3_000, 1_000):
            keys = range(start, start + 1_000)
            await api.send(*(error(attributes={FINGERPRINT: f"f{n}"}) for n in keys))
        await api.store.trim()
        assert (await api.get("status"))["issues_evicted"] == pytest.approx(3_000, rel=0.08)


async def test_time_without_any_collector_does_not_count_against_a_destination(server):
    async with opened(server.url, JAEGER) as api:
        await api.send(span())
    (state,) = server.client.keys("*:state")
    server.client.hincrby(state, "clock_read", -86_400_000)
    async with opened(server.url) as api:
        await api.store.trim()
        assert (await api.get("status"))["destinations"][0]["backlog"] == 1


async def test_an_issue_that_goes_on_keeps_its_old_parts_and_then_leaves_whole(server):
    def age(keys):
        for key in keys:
            (issue_id,) = server.client.zrange(key, 0, -1)
            server.client.zincrby(key, -31 * 86_400_000, issue_id)

    server.client.set("tensortap:format", '{"version": 1, "shards": 4}')
    async with opened(server.url) as api:
        for _ in range(60):
            await api.send(error())
        age(server.client.keys("*issues:touched")[1:])
        await api.store.trim()
        assert [issue["count"] for issue in await api.all("issues")] == [60]
        age(server.client.keys("*issues:touched"))
        await api.store.trim()
        assert server.client.keys("*:issue:*") == []


async def test_making_room_on_some_shards_never_lowers_a_count(server):
    server.client.set("tensortap:format", '{"version": 1, "shards": 4}')
    async with opened(server.url, max_issues=3) as api:
        for word in WORDS[:12]:
            for _ in range(3):
                await api.send(error(word))
            await api.store.trim()
            counts = {issue["title"]: issue["count"] for issue in await api.all("issues")}
            assert set(counts.values()) == {3}
        assert len(counts) < 12


async def test_the_status_says_how_far_back_batches_are_really_held(server):
    async with opened(server.url, max_bytes=200_000) as api:
        await api.send(bulky_span())
        await asyncio.sleep(0.01)
        before = (await api.get("status"))["retention"]
        for _ in range(60):
            await api.send(bulky_span())
        after = (await api.get("status"))["retention"]
    assert (before["limited_by_bytes"], after["limited_by_bytes"]) == (False, True)
    assert 0 < before["held_seconds"] < before["max_seconds"] == 86_400
    assert 0 < after["held_seconds"] < after["max_seconds"]
